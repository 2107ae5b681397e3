"""Ways in, what `check` finds, and nodes."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from blocks.cluster import Unreachable
from blocks.job import State
from jobs.contract.errors import Mistake
from tests.clusters.kubernetes.lab import ROOT, until

pytestmark = [pytest.mark.kubernetes, pytest.mark.slow]


def _claim(name, **spec):
    spec |= {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def _findings(driver):
    return {finding.subject: finding for finding in driver.settings.check(driver.connection)}


def test_a_sound_cluster_passes_check_and_runs_on_a_claim_without_root(kubernetes, drive):
    disk = kubernetes.folder / "disk"
    disk.mkdir()
    disk.chmod(0o777)
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteMany"], "hostPath": {"path": str(disk)}}
    volume = {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": kubernetes.name},
        "spec": spec,
    }
    kubernetes.apply(volume, _claim("shared", volumeName=kubernetes.name))
    kubernetes.kubectl(
        "create", "secret", "docker-registry", "regcred", "--docker-username=a", "--docker-password=b"
    )
    until(lambda: kubernetes.get("pvc")[0]["status"]["phase"] == "Bound")
    driver = drive(
        volumes=[{"claim": "shared", "mount": "/shared"}, {"claim": "shared", "mount": "/again"}],
        workdir="/shared/runs",
        container=kubernetes.cluster()["container"] | {"pull_secret": "regcred"},
        gpus_per_node=8,
        devices={"vpc.amazonaws.com/efa": 4},
        security_context={"runAsUser": 1000},
    )

    assert [finding for finding in _findings(driver).values() if not finding.ok] == []
    job = driver.start("id -u; ls /again")
    assert driver.ended(job)[0].exit_code == 0
    assert (disk / "runs" / Path(job.folder).name / "0.log").read_text() == "1000\nruns\n"
    # What can't be seen mustn't pass for what isn't there.
    (disk / "private").mkdir(mode=0o700)
    for look in (driver.files.stat, driver.files.list, driver.files.read):
        with pytest.raises(Mistake, match="Permission denied"):
            look("/shared/private/record")


def test_check_names_each_thing_that_is_missing_and_how_to_get_it(kubernetes, drive):
    kubernetes.apply(_claim("unbound", storageClassName="none"))
    driver = drive(
        volumes=[{"claim": "unbound", "mount": "/a"}, {"claim": "absent", "mount": "/b"}],
        container={"image": "x", "pull_secret": "regcred"},
        gpus_per_node=8,
        gpu_resource="example.com/gpu",
        devices={"rdma/ib": 1},
        train_as="pytorchjob",
        queue="research",
    )
    kubernetes.kubectl(
        "patch", "role", "pretrain-flows", "--type=json", "-p", '[{"op": "remove", "path": "/rules/7"}]'
    )

    expected = {
        "permissions": "missing: get pods/exec, create pods/exec",
        "GPU operator": "`pretrain-flows setup` installs NVIDIA's gpu-operator",
        "network operator": "`pretrain-flows setup` installs NVIDIA's network-operator",
        "training operator": "kubectl apply --server-side -k",
        "Kueue": "not installed",
        "claim unbound": "is not bound (Pending)",
        "claim absent": "doesn't exist",
        "pull secret": "create secret docker-registry regcred",
    }
    failed = {subject: f"{f.detail} {f.fix}" for subject, f in _findings(driver).items() if not f.ok}
    assert list(failed) == list(expected)
    assert all(expected[subject] in said for subject, said in failed.items()), failed
    with pytest.raises(Mistake, match=r"pods/exec(.|\n)*role\.yaml"):
        drive().files.stat("/")


def test_a_context_chooses_the_user_and_the_namespace(kubernetes, drive):
    config = yaml.safe_load(kubernetes.kubeconfig.read_text())
    config["users"].append({"name": "expired", "user": {"token": "stale"}})
    config["contexts"].append({"name": "old", "context": {"cluster": "lab", "user": "expired"}})
    config["current-context"] = "old"
    kubernetes.kubeconfig.write_text("\ufeff" + yaml.safe_dump(config), newline="\r\n")

    with pytest.raises(Mistake, match="Log in again"):
        drive()
    with pytest.raises(Mistake, match="nope"):
        drive(context="nope")
    assert kubernetes.name in _findings(drive(context="lab", namespace=""))["Kubernetes"].detail


def test_a_flow_in_a_pod_uses_its_service_account(kubernetes, drive):
    inner = kubernetes.cluster(kubeconfig="", namespace="")
    code = (
        "import os; from blocks.kubernetes.settings import KubernetesSettings as S; "
        "s = S.model_validate_json(os.environ['CLUSTER']); c = s.connect(); "
        "c.files.write(s.workdir + '/hello', b'from inside'); c.close()"
    )
    driver = drive(
        service_account="pretrain-flows",
        volumes=[{"host_path": str(ROOT), "mount": str(ROOT), "read_only": True}],
        env={"CLUSTER": json.dumps(inner), "CODE": code},
    )
    job = driver.start(f'{sys.executable} -c "$CODE"', python_path=(str(ROOT),))
    assert (driver.ended(job)[0].exit_code, driver.logs(job)) == (0, {"0.log": ""})
    assert (kubernetes.volume / "runs/hello").read_text() == "from inside"


def test_nodes_follow_selectors_and_taints(kubernetes, drive, impatient):
    kubernetes.kubectl("taint", "node", "n4", "team=vision:NoSchedule")
    try:
        driver, tolerant = drive(), drive(tolerations=[{"key": "team", "value": "vision"}])
        job = driver.start("true", pinned={0: ("n4",)})
        tolerant.running(pinned={0: ("n4",)})
        assert [node.name for node in driver.connection.nodes.list()] == ["n1", "n2", "n3"]
        assert {node.name: (node.state, node.gpus) for node in tolerant.connection.nodes.list()} == {
            **dict.fromkeys(("n1", "n2", "n3"), ("idle", 8)),
            "n4": ("busy", 8),
        }
        status = driver.ended(job)[0]
        assert (status.state, "with the taint team" in status.reason) == (State.CANNOT_START, True)
        chosen = drive(node_selector={"kubernetes.io/hostname": "n2"}).connection.nodes.list()
        assert [node.name for node in chosen] == ["n2"]
    finally:
        kubernetes.kubectl("taint", "node", "n4", "team-")


def test_a_credential_plugin_that_fails_is_named_at_first_and_is_an_outage_later(kubernetes, drive):
    config = yaml.safe_load(kubernetes.kubeconfig.read_text())
    status = {"token": config["users"][0]["user"]["token"], "expirationTimestamp": "2000-01-01T00:00:00Z"}
    version, answer = "client.authentication.k8s.io/v1", kubernetes.folder / "credential"
    config["users"][0]["user"] = {"exec": {"apiVersion": version, "command": "cat", "args": [str(answer)]}}
    kubernetes.kubeconfig.write_text(yaml.safe_dump(config))

    def plugin_gives(**changes):
        answer.write_text(
            json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status | changes})
        )

    connection = drive().connection
    with pytest.raises(Mistake, match="credential plugin may have failed"):
        connection.nodes.list()
    plugin_gives()
    assert len(connection.nodes.list()) == 4
    plugin_gives(token="expired")
    with pytest.raises(Unreachable, match="Log in again"):
        connection.nodes.list()
    answer.unlink()
    for call in (connection.nodes.list, lambda: connection.files.stat(str(kubernetes.volume))):
        with pytest.raises(Unreachable, match="credential plugin may have failed"):
            call()
    plugin_gives()
    assert connection.files.stat(str(kubernetes.volume)).is_folder
