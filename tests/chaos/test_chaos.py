"""Runs that are disturbed at random moments must end with the same model as one that isn't.

`make chaos` sets CHAOS_MOMENTS to 25 for each of the two clusters. CHAOS_SEED picks other moments.
"""

import hashlib
import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from ClusterShell.NodeSet import NodeSet

from blocks.kinds import load_cluster
from blocks.mock.spool import NodeMark, Spool
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401

# Both compare with the same undisturbed run, and share that group's Prefect server.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]
MOMENTS = int(os.environ.get("CHAOS_MOMENTS", "4"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
MOMENTS_A_RUN = 10
RUN = {
    "cluster": "cluster.yaml",
    "stages": ["download", "extract", "tokenize", "train", "convert"],
    "train": {"max_steps": 60, "checkpoint_every": 10},
    "retries": MOMENTS_A_RUN,
}
# The jobs' interpreter. It holds a lock for its piece of work, so that a second holder is caught.
WITNESS = """#!/bin/sh
[ -n "$PF_RECORDS" ] || exec {python} "$@"
piece=$(echo "$PF_RECORDS $PF_ELEMENT $PF_NODE_RANK" | cksum | cut -d' ' -f1)
exec 9> {folder}/$piece.lock
flock -n 9 || echo "$PF_ATTEMPT" >> {folder}/overlaps
echo "$PF_ATTEMPT $PF_ELEMENT $PF_NODE_RANK" >> {folder}/starts
exec {python} "$@"
"""


class Flow:
    def __init__(self, folder, cluster, python):
        self.folder = folder
        folder.mkdir()
        witness = folder / "python"
        witness.write_text(WITNESS.format(python=python, folder=folder))
        witness.chmod(0o755)
        # Sums round differently on another number of threads.
        own = {"python": str(witness), "cpus": 1, "env": {"OMP_NUM_THREADS": 1}}
        (folder / "cluster.yaml").write_text(yaml.safe_dump(cluster | own))
        (folder / "run.yaml").write_text(yaml.safe_dump(RUN))
        self.cluster = load_cluster("cluster.yaml", folder)
        self.start()

    def start(self):
        with (self.folder / "out").open("w") as out, (self.folder / "errors").open("a") as errors:
            argv = [sys.executable, "-m", "flows.pretrain", "run.yaml", "--json"]
            self.process = subprocess.Popen(argv, cwd=self.folder, stdout=out, stderr=errors)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.start()
        return True

    def cut_connection(self):
        """Ends the flow's ProxyCommand."""
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                if child.name() == "socat":
                    child.kill()
                    return True
        return False

    def finish(self):
        """The hash of the model's weights."""
        assert self.process.wait() == 0, (self.folder / "errors").read_text()
        starts = (self.folder / "starts").read_text().splitlines()
        assert len(starts) == len(set(starts))
        assert not (self.folder / "overlaps").exists()
        model = json.loads((self.folder / "out").read_text())["stages"]["convert"]["outputs"]["model_dir"]
        [weights] = Path(model).glob("*.safetensors")
        return hashlib.sha256(weights.read_bytes()).hexdigest()


def fail_mock_node(flow, chance):
    spool = Spool(Path(flow.cluster.workdir, ".mock"))
    nodes = flow.cluster.connect().nodes.list() if spool.root.exists() else []
    if busy := [node.name for node in nodes if node.state == "busy"]:
        spool.mark(chance.choice(busy), NodeMark(state="down"))
    return bool(busy)


def fail_slurm_node(lab, chance):
    if busy := sorted(NodeSet.fromlist(lab.run("squeue", "-h", "-t", "running", "-o", "%N").split())):
        # The oldest failures are mended, so that there are always spares.
        for node in lab.run("sinfo", "-h", "-N", "-p", "gpu", "-t", "down", "-o", "%N").split()[3:]:
            lab.run("scontrol", "update", f"nodename={node}", "state=resume")
        lab.run("scontrol", "update", f"nodename={chance.choice(busy)}", "state=down", "reason=chaos")
    return bool(busy)


@pytest.fixture(scope="module")
def python(request):
    """At full length the jobs import torch themselves, so that their start can be struck too."""
    return sys.executable if "CHAOS_MOMENTS" in os.environ else request.getfixturevalue("preloaded_python")


@pytest.fixture(scope="module")
def calm(tmp_path_factory, _prefect_api, python):
    """An undisturbed run's weights, and how long it took."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", _prefect_api)
        began = time.monotonic()
        weights = Flow(tmp_path_factory.mktemp("calm") / "run", {"kind": "mock"}, python).finish()
        return weights, time.monotonic() - began


def disturb(calm, new_flow, disturbances):
    weights, seconds = calm
    chance, left, number = random.Random(SEED), MOMENTS, 0
    while left:
        flow, planned, number = new_flow(number), min(left, MOMENTS_A_RUN), number + 1
        try:
            while planned and flow.process.poll() is None:
                time.sleep(chance.uniform(0, 0.35 * seconds))
                name = chance.choice(sorted(disturbances))
                if flow.process.poll() is None and disturbances[name](flow, chance):
                    print(f"run {number}: {name}")
                    planned, left = planned - 1, left - 1
            assert flow.finish() == weights
        finally:
            flow.process.kill()


@pytest.mark.timeout(900 + 120 * MOMENTS)
def test_on_the_mock(calm, prefect_server, python, tmp_path):
    disturbances = {"kill the flow": lambda flow, _: flow.kill(), "fail a node": fail_mock_node}
    cluster = {"kind": "mock", "nodes": 16}
    disturb(calm, lambda number: Flow(tmp_path / str(number), cluster, python), disturbances)


@pytest.mark.slurm
@pytest.mark.timeout(900 + 120 * MOMENTS)
def test_on_slurm(calm, prefect_server, slurm, python, tmp_path):  # noqa: F811
    disturbances = {
        "kill the flow": lambda flow, _: flow.kill(),
        "fail a node": lambda _, chance: fail_slurm_node(slurm, chance),
        "cut the connection": lambda flow, _: flow.cut_connection(),
    }
    disturb(calm, lambda number: Flow(tmp_path / str(number), slurm.cluster(), python), disturbances)
