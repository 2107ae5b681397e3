"""A real Slurm with a real sshd, for any test.

Import `slurm` (and `slurm_session`, which it needs) into a conftest.py, or use `start_slurm` for a
cluster that is configured differently. Nodes are `gpu-00`, `gpu-01`, ... with 8 fake GPUs each. The
partitions are `gpu`, `small` (2 nodes, 10 minutes) and `urgent`, which preempts the others.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from blocks.slurm.settings import SlurmSettings
from tests.conftest import unavailable, wait_for

HERE = Path(__file__).parent
PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd", "sshd", "ssh", "socat", "ip")


@dataclass
class Slurm:
    folder: Path
    nodes: list[str]

    def run(self, *command, check=True):
        """The output of a command, such as `scontrol`, that is run on the login node."""
        done = subprocess.run([self.folder / "in", *map(str, command)], capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    @contextmanager
    def reaching(self, port):
        """Lets the nodes, which have a network of their own, reach a test's loopback server."""
        bridge = self.folder / f"port-{port}.sock"
        outer = ["socat", f"UNIX-LISTEN:{bridge},fork,unlink-early", f"TCP:127.0.0.1:{port}"]
        inner = [
            self.folder / "in",
            "socat",
            f"TCP-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr",
            f"UNIX:{bridge}",
        ]
        relays = [subprocess.Popen(argv, start_new_session=True) for argv in (outer, inner)]
        try:
            yield
        finally:
            for relay in relays:
                os.killpg(relay.pid, signal.SIGKILL)
                relay.wait()

    @property
    def ssh(self):
        return {
            "host": "127.0.0.1",
            "port": 2222,
            "user": "root",
            "key_file": f"{self.folder}/ssh/id",
            "known_hosts": f"{self.folder}/ssh/known_hosts",
            "config_file": os.devnull,
            "proxy_command": f"{self.folder}/in socat - TCP:%h:%p,nodelay",
        }

    def cluster(self, **keys):
        """A cluster file's keys: over SSH, with this interpreter and a new `workdir`."""
        workdir = f"{self.folder}/work/{uuid.uuid4().hex[:8]}"
        return {"kind": "slurm", "ssh": self.ssh, "workdir": workdir, "python": sys.executable, **keys}

    def settings(self, **keys):
        return SlurmSettings(**self.cluster(**keys))

    def cluster_file(self, path, **keys):
        path.write_text(yaml.safe_dump(self.cluster(**keys)))
        return path

    def pid(self, daemon):
        return int((self.folder / f"run/{daemon}.pid").read_text())

    def stop_controller(self):
        """`run("/usr/sbin/slurmctld")` starts it again."""
        controller = psutil.Process(self.pid("slurmctld"))
        controller.terminate()
        with suppress(psutil.NoSuchProcess):
            wait_for(lambda: controller.status() == psutil.STATUS_ZOMBIE)

    def wait_until_forgotten(self, job):
        def is_forgotten():
            time.sleep(1)
            return not self.run("squeue", "-h", "-t", "all", "-j", job, check=False)

        wait_for(is_forgotten)

    def reset(self):
        """Cancel every job, and put every node back in service."""
        if self.run("squeue", "-h"):
            self.run("scancel", "--user=root")
            wait_for(lambda: not self.run("squeue", "-h"))
        if out := self.run("sinfo", "-h", "-p", "gpu", "-t", "down,drain", "-o", "%N"):
            self.run("scontrol", "update", f"nodename={out}", "state=resume")
            wait_for(lambda: self.run("sinfo", "-h", "-p", "gpu", "-o", "%t") == "idle")


@contextmanager
def start_slurm(nodes=8, accounting=True, min_job_age=300, conf="", topology=""):
    """`conf` holds more lines for slurm.conf, and `topology` those of topology.conf."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=path)]:
        unavailable(f"Needs {', '.join(missing)}: run .ci/install-slurm as root.")
    if subprocess.run(["unshare", "-nm", "true"], capture_output=True).returncode:
        unavailable("A real Slurm needs root, to make its network namespace.")
    options = {"NODES": nodes, "ACCOUNTING": int(accounting), "MIN_JOB_AGE": min_job_age, "EXTRA_CONF": conf}
    options["TOPOLOGY"] = topology
    # Not under pytest's own folder, which is too deep for a socket's path.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as parent, tempfile.TemporaryFile() as log:
        folder = Path(parent, "lab")
        try:
            env = {"PATH": path} | {name: str(value) for name, value in options.items()}
            started = subprocess.run(["bash", HERE / "up.sh", folder], env=env, stdout=log, stderr=log)
            log.seek(0)
            assert started.returncode == 0, log.read().decode()
            yield Slurm(folder, [f"gpu-{index:02d}" for index in range(nodes)])
        finally:
            subprocess.run(["bash", HERE / "down.sh", folder])


_shared = []


@pytest.fixture(scope="session")
def slurm_session():
    # Each conftest.py that imports this gets a fixture of its own, and they share one cluster.
    if _shared:
        yield _shared[0]
        return
    with start_slurm() as cluster:
        _shared.append(cluster)
        yield cluster
        _shared.clear()


@pytest.fixture
def slurm(slurm_session):
    """The session's cluster of 8 nodes with accounting, left idle and whole after the test."""
    yield slurm_session
    slurm_session.reset()
