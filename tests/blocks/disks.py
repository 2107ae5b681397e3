"""Each way of reaching files, with its real shell as a local process and no cluster."""

import hashlib
import os
import random
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import websocket

from blocks.kubernetes.helper import Helper, PodFiles
from blocks.kubernetes.pod_spec import script
from blocks.kubernetes.settings import KubernetesSettings
from blocks.ssh.files import SshFiles
from blocks.ssh.shell import Shell
from blocks.ssh.streams import ProcessStream
from tests.conftest import unavailable

ODD_NAMES = [
    "-rf",
    "$(touch x)",
    "new\nline\n",
    "back\\n",
    "é 名",
    ".hidden",
    "*",
    " 'q' ",
    "%s\x01\x7f",
    "a <==\nb",
]
BUSYBOX = Path(__file__).parents[2] / ".tools/kubernetes/deb/bin/busybox"


class CountingStream(ProcessStream):
    """Counts a round trip whenever it is read after a write."""

    def __init__(self, command, trips):
        super().__init__(command)
        self.trips, self.asked = trips, False

    def sendall(self, data):
        self.asked = True
        super().sendall(data)

    def recv(self, size):
        self.trips += [size] * self.asked
        self.asked = False
        return super().recv(size)


def over_ssh(stack, trips, wrapper=()):
    """`wrapper` goes in front of the shell's command."""
    shell = Shell("here", lambda: CountingStream([*wrapper, "bash", "--norc"], trips))
    stack.callback(shell.close)
    return SshFiles(shell)


def kubernetes_settings(workdir, **keys):
    volumes = [{"host_path": str(workdir), "mount": str(workdir)}]
    return KubernetesSettings(workdir=str(workdir), container={"image": "x"}, volumes=volumes, **keys)


def in_a_pod(stack, trips, folder, wrapper=()):
    served = script("files.sh").replace("/dev/shm/", f"{folder}/")
    stream = CountingStream([*wrapper, "sh", "-c", served], trips)
    stack.callback(stream.close)
    settings = kubernetes_settings(folder)
    helper = Helper(settings, api=None)
    helper._session = SimpleNamespace(
        send_binary=lambda frame: stream.sendall(frame[1:]),
        recv_data=lambda: (websocket.ABNF.OPCODE_BINARY, b"\1" + stream.recv(1 << 16)),
        shutdown=stream.close,
    )
    return PodFiles(settings, helper)


def only_busybox(folder):
    """A wrapper under which every tool is BusyBox's."""
    if not shutil.which(BUSYBOX):
        unavailable("Needs BusyBox: run .ci/install-kubernetes as root.")
    subprocess.run([BUSYBOX, "--install", "-s", folder], check=True)
    return ["env", f"PATH={folder}"]


def check_bulk_operations(files, folder):
    noise = random.Random(0).randbytes(70_000)
    texts = [b"", b"\n", b"-n %s \\n '\0", b"no end", f"\n==> {folder}/top <==\n".encode(), noise]
    contents = {f"{folder}/{a}/{b}": texts[n % 6] for a in ODD_NAMES[:4] for n, b in enumerate(ODD_NAMES)}
    contents[f"{folder}/top"] = b"top"
    missing = [f"{folder}/{name}/none\n" for name in ODD_NAMES] + [f"{folder}/top/below"]
    paths = [missing[0], *contents, *missing]
    assert files.stat_many(paths) == files.read_many(paths) == files.walk(folder) == {}
    assert files.stat_many([]) == files.read_many([]) == {}

    files.write_many(dict.fromkeys(contents, b"old"))
    files.write_many(contents)
    assert {path: Path(path).read_bytes() for path in contents} == contents
    assert files.read_many(paths) == contents
    assert files.stat_many([folder, *paths]) == {path: files.stat(path) for path in [folder, *contents]}
    assert files.read_many([f"{folder}//top"]) == {f"{folder}//top": b"top"}
    on_disk = {str(path.relative_to(folder)): files.stat(str(path)) for path in Path(folder).rglob("*")}
    assert files.walk(folder) == files.walk(f"{folder}/") == on_disk
    folders = [folder, f"{folder}/top", missing[0], *(f"{folder}/{name}/" for name in ODD_NAMES[:4])]
    listed = files.list_many(folders)
    assert listed == {each: files.list(each) for each in folders}
    assert [len(entries) for entries in listed.values()] == [5, 0, 0, *[len(ODD_NAMES)] * 4]
    assert len(on_disk) == len(contents) + 4
    assert files.tail_many(paths, 5) == {path: content[-5:] for path, content in contents.items()}
    large = max(contents, key=lambda path: len(contents[path]))
    assert files.sha256(large, 9, 66_000) == hashlib.sha256(noise[9:66_009]).hexdigest()
    usage = files.usage([*folders[3:], missing[0]])
    assert list(usage) == folders[3:]
    assert all(each.bytes >= len(noise) and each.owner for each in usage.values())

    files.remove_many([*missing, *(f"{folder}/{name}" for name in ODD_NAMES)])
    assert os.listdir(folder) == ["top"]
