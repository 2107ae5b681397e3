"""A real Slurm and sshd stand behind the SSM proxy command, and moto is the account."""

import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from paramiko import RSAKey

from blocks.connecting import connected
from blocks.provision.local import public_key
from blocks.slurm.settings import SlurmSettings
from flows.cluster_lifecycle import SETTINGS
from jobs.contract.errors import Mistake
from tasks.provision import readiness
from tasks.provision.stage import locate, prepare_image, provision, teardown
from tasks.runs.opening import open_run
from tasks.runtime.stage import context_of
from tests.conftest import wait_for
from tests.provision.lab import WITH_MOTO

pytestmark = [*WITH_MOTO, pytest.mark.slurm]


@pytest.fixture
def fsx(slurm, tmp_path):
    """The folder that the cluster, in its own mount namespace, sees as /fsx."""
    folder, point = tmp_path / "fsx", Path("/fsx")
    folder.mkdir()
    with ExitStack() as stack:
        if not point.exists():
            point.mkdir()
            stack.callback(point.rmdir)
        slurm.run("mount", "--bind", folder, point)
        stack.callback(slurm.run, "umount", "--lazy", point)
        yield folder


@pytest.fixture
def hyperpod(slurm, lab, fsx):
    """A cluster file's keys, which say nothing of where the login node is."""
    tunnel = slurm.ssh["proxy_command"].replace("%h:%p", f"{slurm.ssh['host']}:{slurm.ssh['port']}")
    (lab / "tunnel").write_text(f"exec {tunnel}")
    section = lab.cluster("hyperpod").provision.model_dump(exclude_defaults=True) | {"kind": "hyperpod"}
    ssh = {key: slurm.ssh[key] for key in ("user", "key_file", "config_file")}
    return slurm.cluster(ssh=ssh, provision=section, workdir="/fsx/runs")


@pytest.mark.thorough
def test_pretrain_goes_from_an_empty_account_to_a_model_and_teardown_leaves_nothing(
    aws, lab, hyperpod, fsx, cli, prefect_server, preloaded_python
):
    (lab / "cluster.yaml").write_text(yaml.safe_dump(hyperpod | {"python": preloaded_python}))
    run = {
        "cluster": "cluster.yaml",
        "data": {"source": "synthetic"},
        "validation": {"nodes": 2},
        "train": {"nodes": 1, "max_steps": 2},
        "teardown": True,
    }
    (lab / "run.yaml").write_text(yaml.safe_dump(run))
    assert aws.contents() == {}

    done = cli("pretrain", "run.yaml", "--json")

    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)["stages"]
    assert [stages[name]["status"] for name in ("provision", "validate", "train", "export")] == ["done"] * 4
    assert (fsx / Path(stages["export"]["outputs"]["onnx"]).relative_to("/fsx")).exists()
    assert lab.calls("aws AWS-StartSSHSession sagemaker-cluster:unit_login-")
    assert public_key(hyperpod["ssh"]["key_file"]) in (lab / "node-home/.ssh/authorized_keys").read_text()
    assert aws.contents() == {"stacks": 2, "vpcs": 1, "subnets": 2, "buckets": 1, "file systems": 1}

    assert cli("teardown", "--cluster", "cluster.yaml", "--delete-storage", "--yes").returncode == 0
    assert aws.contents() == {}


def _teardown_with_input(lab, stdin):
    command = [sys.executable, "-m", "flows.cli", "teardown", "--cluster", lab / "cluster.yaml"]
    return subprocess.run(command, stdin=stdin, capture_output=True, text=True)


def _teardown_answering(lab, answer):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "w") as typing, open(terminal) as stdin:
        print(answer, file=typing, flush=True)
        return _teardown_with_input(lab, stdin)


def test_the_commands_pin_the_host_spare_a_busy_cluster_and_ask_first(
    aws, lab, slurm, hyperpod, cli, prefect_server, monkeypatch
):
    (lab / "cluster.yaml").write_text(yaml.safe_dump(hyperpod))
    cluster = SlurmSettings(**hyperpod)

    done = cli("provision", "--cluster", "cluster.yaml", "--json")

    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["nodes"], result["partition"]) == (8, "gpu")
    ssh, *options = shlex.split(result["ssh"])
    by_hand = [ssh, "-F", os.devnull, "-oStrictHostKeyChecking=yes", "-oBatchMode=yes", *options, "sinfo"]
    assert "gpu" in subprocess.run(by_hand, capture_output=True, text=True, check=True).stdout

    pins = Path(locate(cluster).ssh.known_hosts)
    pinned = pins.read_text()
    pins.write_text(f"unit ssh-rsa {RSAKey.generate(1024).get_base64()}\n")
    with pytest.raises(Mistake, match="host key of unit has changed"):
        locate(cluster).connect().nodes.list()
    pins.write_text(pinned)

    made = aws.contents()
    slurm.run("sbatch", "--partition=gpu", "--output=/dev/null", "--wrap=sleep 600")
    wait_for(lambda: slurm.run("squeue", "-h", "-t", "running"))
    monkeypatch.setattr(readiness, "FINISHING_SECONDS", 0)
    with pytest.raises(Mistake, match=r"(?s)other jobs are running or waiting: 1 .*HyperPod cluster unit"):
        teardown(cluster, lab.report, delete_storage=False)
    for refused in (_teardown_with_input(lab, subprocess.DEVNULL), _teardown_answering(lab, "y")):
        assert refused.returncode == 1
        assert "HyperPod cluster unit" in refused.stderr
        assert "Nothing was removed" in refused.stderr
    assert aws.contents() == made

    assert _teardown_answering(lab, "unit").returncode == 0
    assert "clusters" not in aws.contents()
    assert aws.contents()["file systems"] == 1


def test_ssh_outwaits_a_session_that_is_slow_to_open(aws, lab, hyperpod, no_slurm):
    reached = provision(SlurmSettings(**hyperpod), lab.report, dry=False)
    (lab / "slow-channel").touch()
    with connected(reached) as connection:
        assert len(connection.nodes.list()) == 8


def test_a_new_cluster_is_used_with_the_nodes_that_came_but_not_with_none(lab, slurm, monkeypatch):
    monkeypatch.setattr(readiness, "STARTUP_SECONDS", 0)
    readiness.await_slurm(slurm.settings(), 9, lab.report)
    assert lab.report.notes == ["Only 8 of 9 nodes have joined Slurm."]
    with pytest.raises(Mistake, match=r"Gave up waiting for Slurm.*no nodes in a partition"):
        readiness.await_slurm(slurm.settings(partition="absent"), 2, lab.report)


def test_an_image_is_built_once_for_each_content(lab, slurm, monkeypatch):
    monkeypatch.setenv("MY_NGC_KEY", "nvapi-hunter2")
    keys = slurm.cluster(env={name: os.environ[name] for name in ("PATH", "LAB")}, ngc_key="env:MY_NGC_KEY")

    def build(**image):
        cluster = SlurmSettings(**keys, build_image={"base": "nvcr.io/nvidia/pytorch:25.06-py3", **image})
        with (
            open_run(SETTINGS, provision(cluster, lab.report, dry=False)) as run,
            context_of(run, "provision").running() as ctx,
        ):
            prepare_image(ctx)
        assert run.cluster.container.image == locate(cluster).container.image
        return Path(run.cluster.container.image)

    (lab / "squashfs").write_text("hsqs and the rest")
    first = build()
    assert first.read_text() == "hsqs and the rest"
    assert build() == first
    [call] = [call for call in lab.calls("docker") if " build " in call]
    assert "--build-arg=BASE=nvcr.io/nvidia/pytorch:25.06-py3" in call
    assert (lab / "password").read_text() == "nvapi-hunter2"
    kept = [path for path in Path(keys["workdir"]).rglob("*") if path.is_file()]
    assert not [path for path in [*kept, lab / "calls"] if b"hunter2" in path.read_bytes()]

    steps = ["RUN pip install 'a b'"]
    (lab / "build-error").write_text("manifest unknown")
    with pytest.raises(Mistake, match=r"(?s)docker build failed.*manifest unknown"):
        build(steps=steps)
    assert build(steps=steps) != first
    assert (lab / "Dockerfile").read_text().endswith("\nRUN pip install 'a b'\n")
