"""What holds for files, however they are reached."""

import errno
import os
import random
import subprocess
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from blocks.cluster import Unreachable
from blocks.local_files import LocalFiles
from blocks.shell_files import ShellFiles
from jobs.contract.errors import Mistake
from tests.blocks import disks
from tests.conftest import unavailable

REMOTE = ["ssh", "pod", "busybox pod"]
# Stands in for a disk that fails: the C library's calls fail on any path that names an error.
FAILING_DISK = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
static int fails(const char *path) {
  const char *mark = path ? strstr(path, "/errno-") : 0;
  if (mark) errno = atoi(mark + 7);
  return mark != 0;
}
#define FAIL(name, path, result) long name(char *a, char *b, long c, long d, long e) { \
  long (*real)() = dlsym(RTLD_NEXT, #name); return fails(path) ? result : real(a, b, c, d, e); }
FAIL(open, a, -1) FAIL(open64, a, -1) FAIL(stat, a, -1) FAIL(stat64, a, -1) FAIL(lstat, a, -1)
FAIL(statfs, a, -1) FAIL(mkdir, a, -1) FAIL(chdir, a, -1) FAIL(opendir, a, 0)
int link(const char *a, const char *b) {
  int (*real)() = dlsym(RTLD_NEXT, "link");
  return strstr(b, "/bucket/") ? errno = ENOSYS, -1 : real(a, b);
}
int linkat(int a, const char *b, int c, const char *d, int e) {
  int (*real)() = dlsym(RTLD_NEXT, "linkat");
  return strstr(d, "/bucket/") ? errno = ENOSYS, -1 : real(a, b, c, d, e);
}
FAIL(openat, b, -1) FAIL(statx, b, -1) FAIL(fstatat, b, -1) FAIL(unlinkat, b, -1)
"""
READS = {
    "stat": lambda files, path: files.stat(path),
    "stat_many": lambda files, path: files.stat_many(["/none", path, "/none"]),
    "list": lambda files, path: files.list(path),
    "list_many": lambda files, path: files.list_many(["/none", path]),
    "walk": lambda files, path: files.walk(path),
    "read": lambda files, path: files.read(path),
    "read_many": lambda files, path: files.read_many(["/none", path, "/none"]),
    "remove": lambda files, path: files.remove(path),
    "remove_many": lambda files, path: files.remove_many([path]),
    "free_bytes": lambda files, path: files.free_bytes(path),
}
WRITES = {
    "write": lambda files, path: files.write(path, b"x"),
    "create": lambda files, path: files.create(path, b"x"),
    "write_many": lambda files, path: files.write_many({path: b"x"}),
}


@pytest.fixture
def trips():
    return []


@pytest.fixture
def reach(tmp_path, tmp_path_factory, trips):
    def reached(way, wrapper=()):
        if way == "busybox pod":
            wrapper = [*wrapper, *disks.only_busybox(tmp_path_factory.mktemp("bin"))]
        if way == "ssh":
            return disks.over_ssh(stack, trips, wrapper)
        return LocalFiles() if way == "local" else disks.in_a_pod(stack, trips, tmp_path, wrapper)

    with ExitStack() as stack:
        yield reached


@pytest.fixture(scope="module")
def failing_disk(tmp_path_factory):
    library = tmp_path_factory.mktemp("failing") / "failing.so"
    command = ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", library]
    try:
        subprocess.run(command, input=FAILING_DISK, text=True, check=True)
    except FileNotFoundError:
        unavailable("Needs a C compiler.")
    return ["env", f"LD_PRELOAD={library}"]


@pytest.mark.parametrize("way", ["local", *REMOTE])
def test_any_name_and_any_bytes(reach, way, tmp_path):
    disks.check_bulk_operations(reach(way), f"{tmp_path}/a b")


@pytest.mark.parametrize("way", ["local", *REMOTE])
def test_a_walk_follows_links_and_ends_in_a_loop(reach, way, tmp_path):
    files, top = reach(way), tmp_path / "in/top"
    files.write_many({f"{top}/real/file": b"1", f"{tmp_path}/out/a": b"22", f"{tmp_path}/far/b": b"333"})
    links = {
        "real/self": ".",
        "real/up": "../..",
        "out": "../../out",
        "out/far": "../far",
        "alias": "real/file",
    }
    for name, target in (links | {"out/far/back": top, "dangling": "none", "circle": "circle"}).items():
        (top / name).symlink_to(target)
    found = files.walk(str(top))
    sizes = {name: info.size for name, info in found.items() if not info.is_folder}
    assert sizes == {"real/file": 1, "alias": 1, "out/a": 2, "out/far/b": 3}
    folders = {"real", "real/self", "real/up", "real/up/top", "out", "out/far", "out/far/back"}
    assert found.keys() - sizes.keys() == folders
    assert files.list(str(top)) == {name: info for name, info in found.items() if "/" not in name}
    assert files.walk(f"{top}/out")["far/b"].size == 3
    assert files.walk(f"{top}/alias") == {}

    files.remove_many([f"{top}/out"])
    assert files.read(f"{tmp_path}/out/a") == b"22"


@pytest.mark.parametrize("way", REMOTE)
def test_more_names_than_a_command_takes_cost_one_round_trip(reach, way, tmp_path, trips):
    # With a stack this small, a command's arguments may take only 128 KiB.
    files, folder = reach(way, ["prlimit", "--stack=524288"]), f"{tmp_path}{('/' + 'x' * 250) * 4}"
    contents = {f"{folder}/{number}": b"%d" % number for number in range(150)}
    files.write_many(contents)
    assert files.read_many(list(contents)) == contents
    assert len(files.stat_many(list(contents))) == len(files.list(folder)) == len(files.walk(folder)) == 150
    files.remove_many(list(contents))
    assert (os.listdir(folder), len(trips)) == ([], 6)


@pytest.mark.parametrize("way", ["local", *REMOTE])
def test_a_folder_in_a_files_place_is_the_users_error(reach, way, tmp_path):
    files, folder = reach(way), tmp_path / "in/folder"
    folder.mkdir(parents=True)
    for operation in (WRITES["write"], WRITES["write_many"], READS["read"], READS["read_many"]):
        with pytest.raises(Mistake, match="Is a directory"):
            operation(files, str(folder))
    assert list(folder.parent.rglob("*")) == [folder]


@pytest.mark.parametrize("way", ["local", "ssh", "pod"])
def test_a_disk_without_hard_links_is_refused_by_name(reach, way, failing_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", Mock(side_effect=OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))))
    with pytest.raises(Mistake, match=r"makes no hard links.*FUSE"):
        reach(way, failing_disk).create(f"{tmp_path}/bucket/entry", b"x")
    assert os.listdir(tmp_path / "bucket") == []


def test_a_script_whose_end_was_lost_removes_nothing(tmp_path):
    (tmp_path / "a").mkdir()

    def run(script):
        subprocess.run(["sh", "-c", script[: script.index(b"/a/b") + 2]], capture_output=True)
        raise Unreachable("cut")

    with pytest.raises(Unreachable):
        ShellFiles(run).remove(f"{tmp_path}/a/b")
    assert (tmp_path / "a").exists()


@pytest.mark.parametrize("way", ["local", "ssh", "pod"])
@pytest.mark.parametrize(
    ("names", "operations", "kind", "cause"),
    [
        ("ESTALE EIO ETIMEDOUT ENODEV ENOTCONN ESHUTDOWN", READS | WRITES, Unreachable, "connection"),
        ("EACCES", READS | WRITES, Mistake, "denied"),
        ("EROFS", WRITES, Mistake, "error"),
        ("ENOSPC EDQUOT", WRITES, Mistake, "disk_full"),
    ],
    ids=["away", "forbidden", "read-only", "full"],
)
def test_a_disk_that_fails(reach, way, failing_disk, tmp_path, monkeypatch, names, operations, kind, cause):
    def failing(real):
        def call(path, *more, **options):
            if number := str(path).partition("/errno-")[2].partition("/")[0]:
                raise OSError(int(number), os.strerror(int(number)))
            return real(path, *more, **options)

        return call

    for name in ("stat", "lstat", "listdir", "mkdir"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    monkeypatch.setattr("blocks.local_files.open", failing(open), raising=False)
    files = reach(way, failing_disk)
    for name in names.split():
        for operation in operations.values():
            with pytest.raises(kind) as raised:
                operation(files, f"{tmp_path}/errno-{getattr(errno, name)}/file")
            assert raised.value.cause == cause


@pytest.mark.parametrize("size", [0, 999, 1000, 2500])
def test_a_file_that_goes_over_ssh_in_pieces_arrives_whole(reach, tmp_path, monkeypatch, size):
    monkeypatch.setattr("blocks.ssh.files._PIECE_BYTES", 1000)
    files, content, folder = reach("ssh"), random.Random(size).randbytes(size), tmp_path / "new"
    files.write(f"{folder}/secret", content, private=True)
    assert (files.create(f"{folder}/claim", content), files.create(f"{folder}/claim", b"x" * 1500)) == (
        True,
        False,
    )
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        "secret": content,
        "claim": content,
    }
    assert (folder / "secret").stat().st_mode & 0o777 == 0o600
