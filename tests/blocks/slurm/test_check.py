import json
import os

import pytest

from tasks.check.cluster import check_cluster

SUBJECTS = ["connection", "Slurm", "partition", "resources", "free space", "shared folder", "interpreter"]


@pytest.mark.slow
def test_the_mock_passes(cli):
    checked = cli("check", "--cluster", "mock")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert "ok    interpreter" in checked.stdout


@pytest.mark.slurm
def test_a_sound_cluster_passes_and_is_left_clean(slurm, cli, tmp_path):
    workdir = slurm.cluster()["workdir"]
    file = slurm.cluster_file(tmp_path / "cluster.yaml", workdir=workdir, gpus_per_node=8)
    checked = cli("check", "--cluster", file, "--json")
    findings = json.loads(checked.stdout)["findings"]
    assert [(finding["subject"], finding["ok"]) for finding in findings] == [
        (s, True) for s in (*SUBJECTS, "controller")
    ]
    assert checked.returncode == 0
    assert os.listdir(workdir) == [".code"]

    failed = cli("check", "--cluster", slurm.cluster_file(file, partition="gpus"))
    assert failed.returncode == 1
    assert 'Fix: Did you mean "gpu"?' in failed.stdout


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("keys", "subject", "fix"),
    [
        ({"gpus_per_node": 16}, "partition", "Lower gpus_per_node to 8"),
        ({"constraint": "nope"}, "resources", "Correct `constraint`"),
        ({"container": {"image": "ubuntu"}}, "Pyxis", "set container.runtime to apptainer"),
        ({"container": {"image": "/no.sif", "runtime": "apptainer"}}, "image", "Correct container.image"),
        ({"container": {"image": "/etc", "runtime": "apptainer"}}, "container", "container.runtime"),
        ({"workdir": "/proc/nope"}, "workdir", "a folder that you can write to"),
        ({"python": "/no/python"}, "interpreter", "Set `python`"),
        ({"python": "/usr/bin/python3"}, "interpreter", "/usr/bin/python3 -m pip install"),
    ],
)
def test_each_failure_has_its_fix(slurm, keys, subject, fix):
    (failure,) = (finding for finding in check_cluster(slurm.settings(**keys), 300) if not finding.ok)
    assert failure.subject == subject
    assert fix in failure.fix


@pytest.mark.slurm
def test_a_connection_that_fails_ends_the_check(slurm):
    (failure,) = check_cluster(slurm.settings(ssh=slurm.ssh | {"known_hosts": os.devnull}), 300)
    assert (failure.subject, failure.ok) == ("connection", False)
    assert "accept_new_host_key" in failure.fix
