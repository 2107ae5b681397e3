import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from jobs.contract.errors import Mistake


def test_files_are_written_read_listed_and_removed(driver):
    files, folder = driver.files, f"{driver.cluster.workdir}/a b/'$(c)' %j é"
    path, content = f"{folder}/deep/file", random.Random(0).randbytes(1_200_000)
    assert (files.stat(path), files.read(path), files.list(folder)) == (None, None, {})
    assert files.free_bytes(path) > 0

    files.write(path, b"old")
    files.write(path, content)
    assert files.read(path) == content
    assert files.read(path, 70_000, 100_000) == content[70_000:170_000]
    assert files.read(path, len(content) - 3, 100) == content[-3:]
    assert files.read(path, len(content) + 1) == b""
    assert files.stat(path).size == len(content)
    assert {name: info.is_folder for name, info in files.list(folder).items()} == {"deep": True}
    assert list(files.list(f"{folder}/deep")) == ["file"]
    assert files.read(f"{path}/below a file") is None
    with pytest.raises(Mistake, match="below"):
        files.write(f"{path}/below", b"")

    files.write(f"{folder}/secret", b"", private=True)
    assert files.read(f"{folder}/secret") == b""
    assert os.stat(f"{folder}/secret").st_mode & 0o777 == 0o600

    for _ in range(2):
        files.remove(folder)
    assert files.stat(folder) is None


def test_of_rivals_on_their_own_connections_one_creates_the_file(driver):
    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        rival = driver.cluster.connect()
        stack.callback(rival.close)
        for round in range(5):
            path = f"{driver.cluster.workdir}/new{round}/folder/entry"
            disks = [driver.files, rival.files] * 3
            won = [pool.submit(disk.create, path, b"%d" % n) for n, disk in enumerate(disks)]
            won = [future.result() for future in won]
            assert won.count(True) == 1
            assert driver.files.read(path) == b"%d" % won.index(True)
            assert list(driver.files.list(os.path.dirname(path))) == ["entry"]
