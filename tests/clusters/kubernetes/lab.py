"""A real Kubernetes with real pods on this machine, and namespaces in it for tests."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from blocks.kubernetes.settings import KubernetesSettings
from tests.clusters.kubernetes.images import HOSTFS, write_images
from tests.conftest import free_port

ROOT = Path(__file__).parents[3]
TOOLS = ROOT / ".tools/kubernetes"
NODES = ("n1", "n2", "n3", "n4")


def why_unavailable():
    if os.geteuid() != 0:
        return "a real Kubernetes needs root"
    if not (TOOLS / "installed").exists():
        return "Kubernetes isn't installed: run .ci/install-kubernetes"
    if not Path("/sys/fs/cgroup/memory").is_dir():
        return "the test cluster needs cgroup v1"
    return ""


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(condition, seconds=240):
    """What `condition` returns, once that is true. It is asked sparingly, since asking starts kubectl."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} wasn't true within {seconds} s"
        time.sleep(0.3)
    return result


@contextmanager
def start_lab():
    # Not pytest's folder: the path of a Unix socket must be short.
    state = Path(tempfile.mkdtemp(prefix="k8s-"))
    write_images(TOOLS / "deb/bin/busybox", state / "images.tar")
    port = free_port()
    command = [Path(__file__).with_name("run.sh"), TOOLS, state, str(len(NODES)), str(port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n", f"Kubernetes didn't start: see {state}/log"
        yield Lab(state, port)
    shutil.rmtree(state, ignore_errors=True)


@dataclass(frozen=True)
class Lab:
    """Nodes n1 to n4. Each offers the machine's cores, 8 nvidia.com/gpu and 4 EFA devices, in name only."""

    state: Path
    port: int

    def kubectl(self, *arguments, stdin=None):
        """Run kubectl as the administrator."""
        options = ["--kubeconfig", self.state / "kubeconfig", "--cache-dir", self.state / "cache"]
        command = [TOOLS / "env/bin/kubectl", *options, *arguments]
        done = subprocess.run(command, input=stdin, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextmanager
    def relay(self, port):
        """A second way to the API, whose connections all break at the end of the block."""
        listen = f"TCP-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr,nodelay"
        command = [TOOLS / "deb/usr/bin/socat", listen, f"UNIX-CONNECT:{self.state}/api.sock"]
        with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
            try:
                until(lambda: _listens(port))
                yield
            finally:
                os.killpg(process.pid, signal.SIGKILL)

    @contextmanager
    def namespace(self, folder):
        """A new namespace, whose user has only the shipped roles and whose volume is `folder/volume`."""
        space = Namespace(self, f"test-{uuid.uuid4().hex[:8]}", folder)
        space.volume.mkdir()
        self.kubectl("create", "namespace", space.name)
        space.kubectl("apply", "-f", ROOT / "data/kubernetes/role.yaml")
        for role in ("pretrain-flows-nodes", "pretrain-flows-drain"):
            binding = (f"{role}-{space.name}", f"--clusterrole={role}")
            account = f"--serviceaccount={space.name}:pretrain-flows"
            self.kubectl("create", "clusterrolebinding", *binding, account)
        space.write_kubeconfig(space.kubeconfig)
        until(lambda: "default" in space.kubectl("get", "serviceaccounts"))
        try:
            yield space
        finally:
            # The namespace's own removal is slow, and the next test needs the nodes' GPUs.
            space.kubectl("delete", "jobs,pods", "--all", "--force", "--wait=false")
            self.kubectl("delete", "namespace", space.name, "--wait=false")


@dataclass(frozen=True)
class Namespace:
    lab: Lab
    name: str
    folder: Path

    @property
    def volume(self):
        """Pods see it at the same path."""
        return self.folder / "volume"

    @property
    def kubeconfig(self):
        return self.folder / "kubeconfig"

    def kubectl(self, *arguments, stdin=None):
        return self.lab.kubectl("--namespace", self.name, *arguments, stdin=stdin)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))

    def get(self, kinds, *options):
        return json.loads(self.kubectl("get", kinds, "-o", "json", *options))["items"]

    def leftovers(self):
        found = self.kubectl("get", "pods,jobs,services,configmaps,secrets", "-o", "name").split()
        return [name for name in found if name != "configmap/kube-root-ca.crt"]

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    def write_kubeconfig(self, path, account="pretrain-flows", port=0):
        config = yaml.safe_load((self.lab.state / "kubeconfig").read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{port or self.lab.port}"
        token = self.kubectl("create", "token", account, "--duration=12h").strip()
        config["users"] = [{"name": account, "user": {"token": token}}]
        config["contexts"][0]["context"] |= {"user": account, "namespace": self.name}
        path.write_text(yaml.safe_dump(config))

    def cluster(self, volumes=(), **keys):
        """A cluster file's content. Pods run the tests' own interpreter, and also mount `volumes`."""
        host = dict.fromkeys(("/usr", sys.base_prefix, sys.prefix))
        return {
            "kind": "kubernetes",
            "kubeconfig": str(self.kubeconfig),
            "namespace": self.name,
            "container": {"image": HOSTFS, "pull_policy": "Never"},
            "volumes": [
                {"host_path": str(self.volume), "mount": str(self.volume)},
                *({"host_path": path, "mount": path, "read_only": True} for path in host),
                *volumes,
            ],
            "workdir": str(self.volume / "runs"),
            "python": sys.executable,
        } | keys

    def settings(self, **keys):
        return KubernetesSettings.model_validate(self.cluster(**keys))

    def cluster_file(self, **keys):
        path = self.folder / "cluster.yaml"
        path.write_text(yaml.safe_dump(self.cluster(**keys)))
        return path
