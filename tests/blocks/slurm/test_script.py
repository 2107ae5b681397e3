"""Scripts as text. Pyxis and enroot can be checked no other way here."""

import subprocess
from dataclasses import replace
from importlib.resources import files

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from blocks.job import PYTHON, JobSpec, Resources
from blocks.platforms import job_environment, load_platform, platform_names
from blocks.slurm.settings import SlurmSettings
from blocks.ssh.shell import join
from jobs.contract.errors import Mistake

JOB = JobSpec((PYTHON, "-m", "program"), name="pf-test", folder="/fsx/runs/a", uses_gpus=True)
WORDS = st.lists(st.sampled_from([*"a '\"\\$()`%#!*~=\n\t\r\x01é\u2028", "{{"]), max_size=8).map("".join)


def render(job=JOB, **keys):
    cluster = SlurmSettings(**{"workdir": "/fsx/runs", "gpus_per_node": 8} | keys)
    return cluster.render(replace(job, resources=cluster.overridden_by(Resources())))


def directives(script):
    return [line for line in script.splitlines() if line.startswith("#SBATCH")]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(WORDS, min_size=1, max_size=6))
def test_any_words_reach_a_program_unchanged(words):
    line = join(["printf", "%s\\0", *words])
    assert len(line.splitlines()) == 1
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == words


def test_no_value_adds_a_directive():
    text = "x\n#SBATCH --nodes=99"
    assert directives(render(replace(JOB, command=(text,)), env={"A": text}, python=text)) == directives(
        render()
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"partition": "a\n#SBATCH --nodes=99"}, "partition is"),
        ({"gpu_type": "a\nb"}, "gpu_type is"),
        ({"sbatch_args": ["--comment=a\nb"]}, "sbatch_args is"),
        ({"sbatch_args": ["--requeue"]}, "sbatch_args can't have --requeue"),
        ({"sbatch_args": ["-o", "mine.log"]}, "sbatch_args can't have -o"),
        ({"srun_args": ["touch"]}, "srun_args has 'touch'"),
        ({"env": {"A": "a\0b"}}, "A holds a NUL"),
        ({"container": {"image": "x", "mounts": ["/a,/b"]}}, "can't mount '/a,/b'"),
        ({"container": {"image": "x"}, "workdir": "/a b"}, "can't mount '/a b'"),
        ({"container": {"image": "nemo.sqsh"}}, "absolute path"),
    ],
)
def test_what_slurm_cannot_take_is_refused_by_name(keys, words):
    with pytest.raises(Mistake, match=words):
        render(**keys)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"workdir": "~/runs"}, "absolute path"),
        ({"workdir": "/a\nb"}, "line break"),
        ({"platform": "aws-p55"}, 'Did you mean "aws-p5"'),
        ({"ssh": {"host": "a;b"}}, "only letters"),
        ({"ssh": {"user": "me"}}, "give ssh.host"),
        ({"proxy": "http://me:word@proxy.invalid"}, "secrets"),
    ],
)
def test_bad_settings(keys, words):
    with pytest.raises(ValidationError, match=words):
        render(**keys)


def test_pyxis_on_dgx_cloud():
    example = yaml.safe_load((files("data") / "examples/dgx-cloud.cluster.yaml").read_text())
    script = render(replace(JOB, nodes=4), **example, env={"NCCL_PROTO": "Simple", "UCX_TLS": None})
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert {"#SBATCH --nodes=4", "#SBATCH --gpus-per-node=8", "#SBATCH --no-requeue"} <= set(
        directives(script)
    )
    for words in (
        "'--container-image=nvcr.io#nvidia/pytorch:25.06-py3'",
        "--container-mounts=/cm/shared:/cm/shared,/lustre/fs0/scratch/me/runs:/lustre/fs0/scratch/me/runs ",
        "--no-container-mount-home",
        "\nexport MELLANOX_VISIBLE_DEVICES=all\n",
        "  NCCL_TOPO_FILE=/cm/shared/etc/ndv4-topo.xml\n",
        "  NCCL_PROTO=Simple\n",
        "  -u UCX_TLS\n",
    ):
        assert words in script
    assert "UCX_TLS=" not in script


def test_a_cpu_job_gets_neither_gpus_nor_the_platforms_mounts():
    container = {"image": "/fsx/nemo.sqsh", "mounts": ["/data:/in:ro"]}
    script = render(replace(JOB, uses_gpus=False), container=container, platform="gcp")
    assert "--container-image=/fsx/nemo.sqsh --container-mounts=/fsx/runs:/fsx/runs,/data:/in:ro " in script
    assert "--gpus" not in script
    assert "\nexport NVIDIA_VISIBLE_DEVICES=void\n" in script
    assert "XDG_CACHE_HOME=/fsx/runs/.cache" in script


def test_a_users_exclusions_add_to_the_flows():
    script = render(replace(JOB, excluded=("gpu-01",)), sbatch_args=["--exclude=gpu-07", "-x", "gpu-09"])
    assert [line for line in directives(script) if "gpu-0" in line] == [
        "#SBATCH --exclude=gpu-01,gpu-07,gpu-09"
    ]


def test_on_the_login_node_enroot_starts_the_image():
    job = replace(JOB, needs_internet=True, uses_gpus=False)
    script = render(job, container={"image": "/fsx/nemo.sqsh"}, internet="login")
    assert "enroot start --mount /fsx/runs:/fsx/runs --env PF_ELEMENT --env PF_NODE /fsx/nemo.sqsh" in script
    assert not directives(script)
    with pytest.raises(Mistake, match=r"enroot import docker://nvcr\.io#nvidia/nemo"):
        render(job, container={"image": "nvcr.io/nvidia/nemo"}, internet="login")


@pytest.mark.parametrize("name", platform_names())
def test_the_user_wins_over_the_job_and_the_job_over_the_platform(name):
    cluster = SlurmSettings(workdir="/w", platform=name)
    first, second, third, *_ = profile = job_environment(cluster, JOB)
    job = replace(JOB, env={first: "job", second: "job"})
    merged = job_environment(cluster.model_copy(update={"env": {second: "user", third: None}}), job)
    assert merged == profile | {first: "job", second: "user", third: None}


def test_aws_uses_the_plugins_topology_file_unless_the_user_names_one():
    assert "p4d-24xl-topo.xml" in render(platform="aws-p4d")
    assert "p4d-24xl-topo.xml" not in render(platform="aws-p4d", env={"NCCL_TOPO_FILE": None})


@pytest.mark.parametrize("name", platform_names())
def test_a_platform_renders_and_knows_the_fix_for_sockets(name):
    script = render(platform=name, container={"image": "/fsx/a.sqsh"})
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    assert load_platform(name).network_fix
    if name.startswith(("aws", "gcp")):
        assert job_environment(SlurmSettings(workdir="/w", platform=name), JOB)["NCCL_NET_PLUGIN"] is None


def test_the_local_disk_is_mounted_for_training_alone():
    keys = {"container": {"image": "/fsx/a.sqsh"}, "local_disk": "/mnt/nvme"}
    assert "/mnt/nvme:/mnt/nvme" in render(replace(JOB, training=True), **keys)
    assert "/mnt/nvme" not in render(**keys)
