"""Settings and manifests, with no cluster."""

import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import SecretStr, ValidationError

from blocks.job import PYTHON, Container, JobSpec, Resources
from blocks.kubernetes.manifests import Manifests
from blocks.kubernetes.settings import KubernetesSettings
from jobs.contract.errors import Mistake

EXAMPLE = yaml.safe_load((Path(__file__).parents[3] / "data/examples/kubernetes.cluster.yaml").read_text())


def cluster(**keys):
    return KubernetesSettings.model_validate(EXAMPLE | keys)


def pod_of(job, **keys):
    return Manifests(cluster(**keys), job).workload()[-1]["spec"]["template"]["spec"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text(max_size=120), min_size=2, max_size=2, unique=True), st.booleans())
def test_any_run_name_gives_valid_and_distinct_names(names, training):
    made = []
    for name in names:
        folder = f"/shared/runs/{name}/0001"
        job = JobSpec(("true",), name=name, folder=folder, nodes=2, elements=(0, 9999), training=training)
        objects = Manifests(cluster(train_as="pytorchjob"), job).workload()
        made += [manifest["metadata"]["name"] for manifest in objects]
        for value in objects[-1]["metadata"]["labels"].values():
            assert re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", value)
    assert len(set(made)) == len(made)
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,61}[a-z0-9]", f"{name}-worker-9999") for name in made)


def test_only_a_job_that_uses_gpus_gets_devices():
    resources = Resources(gpus_per_node=8, cpus=4, memory="64G")
    with_gpus, without = (
        pod_of(JobSpec((PYTHON,), resources=resources, uses_gpus=uses), devices={"rdma/ib": 1})["containers"][
            0
        ]
        for uses in (True, False)
    )
    assert with_gpus["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": "8", "rdma/ib": "1"}
    assert without["resources"] == {"requests": {"cpu": "4", "memory": "64Gi"}, "limits": {"memory": "64Gi"}}
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in without["env"]
    assert "NVIDIA_VISIBLE_DEVICES" not in str(with_gpus["env"])


def test_a_dry_run_reads_no_secret_and_shows_none():
    job = JobSpec(("true",), secrets={"TOKEN": SecretStr("hunter2")})
    text = cluster(ngc_key="file:/nowhere", kubeconfig="/nowhere").render(job)
    assert [manifest["kind"] for manifest in yaml.safe_load_all(text)] == ["Secret", "Secret", "Job"]
    assert "hunter2" not in text
    assert "aHVudGVy" not in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mpi": True, "nodes": 2}, "needs MPI"),
        ({"container": Container()}, "must run on the host"),
        ({"resources": Resources(memory="lots")}, "not a size"),
    ],
)
def test_a_job_that_kubernetes_cant_run_is_refused(options, cause):
    with pytest.raises(Mistake, match=cause):
        pod_of(JobSpec(("true",), **options))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"container": {}}, "container.image is needed"),
        ({"workdir": "/shared-not/runs"}, "must lie under"),
        ({"workdir": "/shared/../runs"}, "must lie under"),
        ({"volumes": [{"claim": "a", "mount": "/shared", "read_only": True}]}, "writable"),
        (
            {"volumes": [{"claim": "a", "mount": "/shared"}, {"claim": "b", "mount": "/shared/"}]},
            "two volumes",
        ),
        ({"volumes": [{"claim": "a", "nfs": "b:/c", "mount": "/shared"}]}, "exactly one"),
        ({"volumes": [{"nfs": "server", "mount": "/shared"}]}, "SERVER:/PATH"),
        ({"volumes": [{"claim": "a", "mount": "shared"}]}, "absolute"),
        ({"namespace": "a/b"}, "namespace"),
        ({"shm_size": "big"}, "not a size"),
    ],
)
def test_a_cluster_file_that_cant_work_is_refused(keys, cause):
    with pytest.raises(ValidationError, match=cause):
        cluster(**keys)


def test_an_nfs_export_may_be_written_as_in_a_manifest():
    for export in ("host:/a/b", {"server": "host", "path": "/a/b"}):
        pod = pod_of(JobSpec(("true",)), volumes=[{"nfs": export, "mount": "/shared"}])
        assert pod["volumes"][0]["nfs"] == {"server": "host", "path": "/a/b"}


@pytest.mark.parametrize("content", [None, "", "just: [", "- a list", "clusters: []"])
def test_a_kubeconfig_that_is_missing_or_broken_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "config").write_text(content)
    with pytest.raises(Mistake, match=re.escape(str(tmp_path / "config"))):
        cluster(kubeconfig="config").relative_to(tmp_path).connect()


def test_an_unquoted_true_is_text():
    read = cluster(
        **yaml.safe_load("{node_selector: {a: true}, annotations: {b: false}, tolerations: [{value: true}]}")
    )
    assert (read.node_selector, read.annotations, read.tolerations[0].value) == (
        {"a": "true"},
        {"b": "false"},
        "true",
    )


def test_kueue_may_admit_part_of_an_array():
    job = JobSpec(("true",), name="x", folder="/shared/x", elements=(0, 1, 2), resources=Resources(queue="q"))
    (array,) = Manifests(cluster(), job).workload()
    assert array["metadata"]["annotations"]["kueue.x-k8s.io/job-min-parallelism"] == "1"
