"""Settings, overrides, keys, lifecycle scripts and the packaged templates."""

import io
import os
import random
import socket
import subprocess
import sys
import tarfile
from importlib.resources import files

import pytest
from pydantic import ValidationError

from blocks.kinds import load_cluster
from blocks.provision import local
from blocks.provision.aws import lifecycle
from blocks.provision.local import public_key
from blocks.provision.shapes import merged
from jobs.contract.errors import Mistake, TransientError
from tasks.provision.stage import check_teardown, provision

CLOUD = files("data") / "cloud"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("parallelcluster", ["AWS::EC2::NatGateway", "PERSISTENT_2", "PlacementGroup", "pyxis.conf"]),
        ("hyperpod", ["AWS::IAM::Role", "AWS::S3::Bucket", "ml.g5.48xlarge", "fsx_mountname", "base-config"]),
        ("azure", ["REPLICAS_x8a100=2"]),
        ("gcp", ["schedmd-slurm-gcp-v6-controller", "a2-ultragpu-8g"]),
    ],
)
def test_an_example_is_shown_with_no_tool_key_credentials_or_network(lab, monkeypatch, name, expected):
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(variable)
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setenv("HOME", str(lab / "nobody"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A dry run used the network."))

    planned = provision(
        load_cluster(str(files("data") / f"examples/{name}.cluster.yaml")), lab.report, dry=True
    )

    assert planned.ssh.host
    assert [word for word in expected if word not in "".join(lab.report.shown.values())] == []
    assert not (lab / "state").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("hyperpod", {"zone": ""}, "give the zone"),
        ("hyperpod", {"subnet": "subnet-1"}, "together"),
        ("hyperpod", {"file_system": "fs-1"}, "can't reach file_system"),
        ("hyperpod", {"storage_gib": 2000}, "multiple of 2400"),
        ("hyperpod", {"instance_type": "p5.48xlarge"}, "start with ml"),
        ("hyperpod", {"name": "My Cluster"}, "lower-case letters"),
        ("hyperpod", {"tags": {"pretrain-flows:cluster": "x"}}, "are ours"),
        ("parallelcluster", {"ami": "ami-1", "parent_ami": "ami-2"}, "not both"),
        ("parallelcluster", {"capacity_block": True}, "capacity_reservation"),
        ("hyperpod", {"idle_teardown": "1h"}, "doesn't scale a Slurm cluster to zero"),
        ("nephele", {"idle_teardown": "1h"}, "doesn't scale a Slurm cluster to zero"),
        ("gcp-toolkit", {"idle_teardown": "1h", "blueprint": "mine.yaml"}, "your own blueprint decides"),
        ("parallelcluster", {"idle_teardown": "2m"}, "10m or more"),
    ],
)
def test_settings_that_cant_work_are_refused(lab, kind, settings, named):
    with pytest.raises(ValidationError, match=named):
        lab.cluster(kind, **settings)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("parallelcluster", ["MinCount: 0", "MaxCount: 4", "ScaledownIdletime: 30"]),
        ("gcp-toolkit", ["node_count_static: 0", "node_count_dynamic_max: 4", "suspend_time: 1800"]),
    ],
)
def test_idle_nodes_are_released_by_the_clouds_own_scaling(lab, kind, expected):
    cluster = lab.cluster(kind, nodes=4, idle_teardown="30m").model_copy(update={"node_hour_price": 50})
    provision(cluster, lab.report, dry=True)
    assert [word for word in expected if word not in "".join(lab.report.shown.values())] == []
    notes = " ".join(lab.report.notes)
    assert "$4,800 a day" in notes
    assert "may have no capacity" in notes


def test_a_teardown_that_would_take_the_workdir_is_refused(lab):
    cluster = lab.cluster("parallelcluster").model_copy(update={"workdir": "/home/ubuntu/runs"})
    with pytest.raises(Mistake, match="/home/ubuntu/runs is on the cluster's own machines"):
        check_teardown(cluster, delete_storage=False)


def test_overrides_merge_by_key_and_by_name():
    base = {"a": {"b": 1, "c": 2}, "queues": [{"Name": "x", "n": 1, "m": 1}], "plain": [1, 2]}
    overrides = {"a": {"c": None}, "queues": [{"Name": "y"}, {"Name": "x", "n": 2}], "plain": [3]}
    expected = {"a": {"b": 1}, "queues": [{"Name": "x", "n": 2, "m": 1}, {"Name": "y"}], "plain": [3]}
    assert merged(base, overrides) == expected


def test_an_added_hyperpod_group_is_set_up_like_the_others_and_gets_a_partition(lab):
    group = {"InstanceGroupName": "cpu", "InstanceType": "ml.c5.4xlarge", "InstanceCount": 3}
    provision(lab.cluster("hyperpod", overrides={"InstanceGroups": [group]}), lab.report, dry=True)
    assert '"partition_name": "cpu"' in lab.report.shown["provisioning_parameters.json"]
    assert lab.report.shown["HyperPod cluster unit, paid by the hour"].count("OnCreate: on_create.sh") == 4


def test_a_public_key_comes_from_its_private_key_unless_that_is_locked(lab):
    (lab / "id.pub").write_text("ssh-ed25519 stale")
    line = public_key(str(lab / "id"))
    assert line.startswith("ssh-ed25519 AAAA")
    (lab / "locked").write_text("unreadable without its passphrase")
    with pytest.raises(Mistake, match=r"needs its \.pub beside it"):
        public_key(str(lab / "locked"))
    (lab / "locked.pub").write_text(f"{line} me@laptop\r\n")
    assert public_key(str(lab / "locked")) == line


def test_lifecycle_scripts_saved_on_windows_run_on_linux(lab):
    (lab / "scripts/on_create.sh").write_bytes(b"\xef\xbb\xbf#!/bin/bash\r\ntrue\r\n")
    for name in (".git/config", "utils/blob.bin"):
        (lab / "scripts" / name).parent.mkdir()
        (lab / "scripts" / name).write_bytes(b"\r\n")
    scripts = lifecycle.load(lab.cluster("hyperpod").provision)
    assert scripts == {"on_create.sh": b"#!/bin/bash\ntrue\n", "utils/blob.bin": b"\r\n"}


def test_a_saved_block_does_not_keep_the_scripts_that_fail_on_todays_ami(lab):
    for keys in ({}, {"lifecycle_commit": "7217859f67bc693c52ff175ccc6082c41dbd7a1b"}):
        assert "e1234e98" in lifecycle.source(lab.cluster("hyperpod", lifecycle_scripts="", **keys).provision)


def test_aws_lifecycle_scripts_are_taken_whole_or_not_at_all(lab, monkeypatch):
    settings = lab.cluster("hyperpod", lifecycle_scripts="").provision
    scripts = {name: random.Random(name).randbytes(40_000) for name in ("on_create.sh", "utils/a.sh")}
    members = {
        "0.docs/a": b"",
        **{lifecycle.FOLDER + name: body for name, body in scripts.items()},
        "2.ami/b": b"",
    }
    archive = lab / f"{settings.lifecycle_commit}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for name, body in members.items():
            member = tarfile.TarInfo(f"repo-commit/{name}")
            member.size = len(body)
            tar.addfile(member, io.BytesIO(body))
    monkeypatch.setattr(lifecycle, "ARCHIVE", f"{lab.folder.as_uri()}/{{commit}}.tar.gz")
    loaded = lifecycle.load(settings)
    added = loaded["on_create.sh"].removesuffix(scripts["on_create.sh"])
    assert (loaded.keys(), loaded["utils/a.sh"]) == (scripts.keys(), scripts["utils/a.sh"])
    assert added.decode().strip() == local.template("controller-python.sh").strip()

    whole = archive.read_bytes()
    for size in range(0, 80_000, 4_001):
        archive.write_bytes(whole[:size])
        with pytest.raises(TransientError):
            lifecycle.load(settings)


@pytest.mark.slow
def test_cfn_lint_passes_the_templates_and_bash_the_scripts():
    templates = [str(path) for path in CLOUD.iterdir() if path.name.endswith(".yaml")]
    assert len(templates) == 4
    lint = [sys.executable, "-c", "from cfnlint.runner import main; main()", "--template", *templates]
    done = subprocess.run(lint, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for script in ("parallelcluster-node.sh", "build-image.sh"):
        subprocess.run(["bash", "-n", str(CLOUD / script)], check=True)
