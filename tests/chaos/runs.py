"""A run to disturb, from a flow on this machine or under a controller, and the ways to disturb it."""

import hashlib
import json
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import yaml
from ClusterShell.NodeSet import NodeSet

from blocks.kinds import load_cluster
from blocks.mock.spool import NodeMark, Spool
from jobs.contract.events import parse_event
from tasks.runs.control import cancel_run
from tasks.runs.status import standing
from tests.conftest import wait_for

RUN = {
    "cluster": "cluster.yaml",
    "stages": ["download", "extract", "tokenize", "train", "convert"],
    "train": {"max_steps": 60, "checkpoint_every": 10},
    "retries": 10,
}
# The jobs' interpreter. It holds a lock for its piece of work, so that a second holder is caught.
# While the file `hurry` exists, a job that starts is told that its time limit has come. While `hold`
# does, training waits. Where a job outlives its nodes, one that stands in for a lost one has the same rank.
WITNESS = """#!/bin/sh
[ -n "$PF_RECORDS" ] && [ "$1" != -c ] || exec {python} "$@"
[ ! -e {folder}/hurry ] || PF_DEADLINE=$(date +%s)
! grep -qs '"outlives_nodes": true' "$PF_IN_PLACE" || stand_in=$PF_NODE
piece=$(echo "$PF_RECORDS $PF_ELEMENT $PF_NODE_RANK$stand_in" | cksum | cut -d' ' -f1)
exec 9> {folder}/$piece.lock
flock -n 9 || echo "$PF_ATTEMPT" >> {folder}/overlaps
echo "$PF_ATTEMPT $PF_ELEMENT $PF_NODE_RANK$stand_in" >> {folder}/starts
[ "$2" != jobs.train.engines.torch.pretrain ] || while [ -e {folder}/hold ]; do sleep 0.2; done
exec {python} "$@"
"""


def weights_of(summary):
    [weights] = Path(summary["stages"]["convert"]["outputs"]["model_dir"]).glob("*.safetensors")
    return hashlib.sha256(weights.read_bytes()).hexdigest()


class Witnessed:
    """A run's files. Its jobs start through WITNESS."""

    def __init__(self, folder, cluster, python, **settings):
        self.folder = folder
        folder.mkdir()
        witness = folder / "python"
        witness.write_text(WITNESS.format(python=python, folder=folder))
        witness.chmod(0o755)
        # Sums round differently on another number of threads.
        own = {"python": str(witness), "cpus": 1, "env": {"OMP_NUM_THREADS": 1}}
        (folder / "cluster.yaml").write_text(yaml.safe_dump(cluster | own))
        (folder / "run.yaml").write_text(yaml.safe_dump(RUN | settings))
        self.cluster = load_cluster("cluster.yaml", folder)
        self.dir = Path(self.cluster.workdir, "sample")

    def require_no_job_ran_twice(self):
        starts = (self.folder / "starts").read_text().splitlines()
        assert len(starts) == len(set(starts))
        assert not (self.folder / "overlaps").exists()


class Flow(Witnessed):
    def start(self):
        with (self.folder / "out").open("w") as out, (self.folder / "errors").open("a") as errors:
            argv = [sys.executable, "-m", "flows.pretrain", "run.yaml", "--json"]
            self.process = subprocess.Popen(argv, cwd=self.folder, stdout=out, stderr=errors)

    def is_going(self):
        return self.process.poll() is None

    def stop(self):
        self.process.kill()
        self.process.wait()

    def kill(self):
        self.stop()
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
        self.require_no_job_ran_twice()
        return weights_of(json.loads((self.folder / "out").read_text()))


class Detached(Witnessed):
    connection = None

    def command(self, *words):
        argv = [sys.executable, "-m", "flows.cli", *words]
        done = subprocess.run(argv, cwd=self.folder, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self):
        """Returns the controller's id."""
        started = json.loads(self.command("pretrain", "run.yaml", "--detach", "--json"))
        self.connection = self.connection or self.cluster.connect()
        return started["controller"] and started["controller"]["id"]

    def standing(self):
        return standing(self.connection, str(self.dir))

    def until(self, condition):
        def met():
            assert not list(self.dir.glob("controller/*/ended")), self.said()
            return condition()

        return wait_for(met, 400, self.dir)

    def said(self):
        return "".join(log.read_text() for log in sorted(self.dir.glob("controller/*/*/0.log")))

    def is_going(self):
        return self.standing().controller is not None

    def processes(self):
        """The controller's Python, and the shell that starts it again."""
        found = psutil.process_iter(["cmdline", "status"])
        lines = {each: each.info["cmdline"] or [""] for each in found if each.info["status"] != "zombie"}
        ours = {each: line for each, line in lines.items() if line[-1].startswith(f"{self.dir}/controller/")}
        pythons = [each for each, line in ours.items() if len(line) == 3 and line[1].endswith(".zip")]
        return pythons, [each for each, line in ours.items() if line[:2] == ["sh", "keep.sh"]]

    def kill(self, with_its_job=False):
        pythons, shells = self.processes()
        for process in (shells if with_its_job else []) + pythons:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(pythons)

    def stop(self):
        if self.connection:
            with closing(self.connection):
                cancel_run(self.cluster, self.connection, str(self.dir))

    def require_nothing_left(self):
        wait_for(lambda: self.processes() == ([], []) and not self.connection.scheduler.live_jobs("pf-"), 60)
        assert not [each for name in ("secrets.sh", "secrets.json") for each in self.dir.parent.rglob(name)]

    def finish(self):
        wait_for(lambda: not self.is_going(), 600, "the run's end")
        state = self.standing()
        assert state.status == "done", self.said()
        self.require_no_job_ran_twice()
        self.require_nothing_left()
        return weights_of(state.summary())


def fail_mock_node(flow, chance):
    spool = Spool(Path(flow.cluster.workdir, ".mock"))
    nodes = flow.cluster.connect().nodes.list() if spool.root.exists() else []
    if busy := [node.name for node in nodes if node.state == "busy"]:
        spool.mark(chance.choice(busy), NodeMark(state="down"))
    return bool(busy)


def fail_mock_node_when(flow, chance, is_due):
    """Watches the newest job's rounds for the moment."""
    while flow.is_going():
        if (folders := sorted(flow.dir.glob("train/ledger/*/rounds"))) and is_due(folders[-1]):
            return fail_mock_node(flow, chance)
        time.sleep(0.002)
    return False


def during_a_snapshot(flow, chance):
    """One begins as every second step ends."""

    def is_due(rounds):
        lines = (line for log in rounds.parent.glob("*.log") for line in log.read_text().splitlines()[-1:])
        steps = [event for event in map(parse_event, lines) if event and event["kind"] == "step"]
        return any(each["step"] % 2 == 0 and time.time() - each["time"] < 0.02 for each in steps)

    return fail_mock_node_when(flow, chance, is_due)


def during_a_restart(flow, chance):
    if not during_a_snapshot(flow, chance):
        return False
    time.sleep(chance.uniform(0.1, 1.5))
    return fail_mock_node(flow, chance)


def fail_slurm_node(lab, chance):
    if busy := sorted(NodeSet.fromlist(lab.run("squeue", "-h", "-t", "running", "-o", "%N").split())):
        # The oldest failures are repaired, so that there are always spares.
        for node in lab.run("sinfo", "-h", "-N", "-p", "gpu", "-t", "down", "-o", "%N").split()[3:]:
            lab.run("scontrol", "update", f"nodename={node}", "state=resume")
        lab.run("scontrol", "update", f"nodename={chance.choice(busy)}", "state=down", "reason=chaos")
    return bool(busy)
