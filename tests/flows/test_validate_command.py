import json
import os
import subprocess
import sys

import pytest
import yaml

from blocks.mock.hardware import install_tools
from tests.conftest import wait_for

pytestmark = pytest.mark.slow


def test_after_kill_9_the_same_command_attaches_and_exits_with_2(cli, prefect_server, tmp_path):
    path = install_tools(tmp_path / "tools")["PATH"]
    dcgmi, starts = tmp_path / "tools/dcgmi", tmp_path / "starts"
    gate = f"echo $PF_NODE >> {starts}; until [ -e {tmp_path}/go ]; do sleep 0.2; done\n"
    dcgmi.write_text(dcgmi.read_text().replace("has()", gate + "has()", 1))
    cluster = {"kind": "mock", "env": {"PATH": path}, "faults": [{"node": "node-03", "kind": "slow_link"}]}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    arguments = ["--cluster=cluster.yaml", "--nodes=5", "--nodelist=node-[00-04]", "--drain", "--json"]

    flow = subprocess.Popen(
        [sys.executable, "-m", "flows.validate", *arguments], cwd=tmp_path, env=os.environ
    )
    try:
        wait_for(starts.exists, 300)
    finally:
        flow.kill()
        flow.wait()
        (tmp_path / "go").touch()
    done = cli("validate", *arguments)

    assert done.returncode == 2, done.stderr
    found = json.loads(done.stdout)
    assert (found["status"], found["simulated"], found["drained"]) == ("fail", True, ["node-03"])
    assert [node["verdict"] for node in found["nodes"].values()].count("healthy") == 4
    assert found["rounds"] == found["pairs"][-1]["round"] <= 3
    assert sorted(starts.read_text().split()) == list(found["nodes"])


def test_a_validation_that_could_test_nothing_exits_with_1(cli, prefect_server, tmp_path):
    faults = [{"node": f"node-0{number}", "kind": "dcgm_down"} for number in range(2)]
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump({"kind": "mock", "nodes": 2, "faults": faults}))
    done = cli("validate", "--cluster", "cluster.yaml", "--dcgm")
    assert done.returncode == 1
    assert "cluster-wide" in done.stderr
    assert "Traceback" not in done.stderr
    assert "error: 0 of 2 nodes healthy; untested: node-[00-01] (simulated)" in done.stdout


def test_a_dry_run_shows_the_jobs_and_changes_nothing(cli, tmp_path):
    cluster = {"kind": "slurm", "workdir": "/fsx/runs", "gpus_per_node": 8, "platform": "oci"}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    options = [
        "--partition",
        "x8a100",
        "--nodelist",
        "x-[0-3]",
        "--set",
        "validation.dcgm_image=/fsx/dcgm.sqsh",
    ]
    done = cli("validate", "--cluster", "cluster.yaml", "--dry-run", *options)
    assert done.returncode == 0, done.stderr
    for words in (
        "x8a100",
        "--exclusive",
        "/fsx/dcgm.sqsh",
        "dcgm=3",
        "--mpi=pmix",
        f"-e {10 * 2**30}",
        "=Ring",
    ):
        assert words in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["cluster.yaml"]


def test_a_wrong_setting_is_named(cli):
    done = cli("validate", "--cluster", "mock", "--set", "dcgm_level=2", "--json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "error")
    assert 'Did you mean "validation.dcgm_level"' in done.stderr
