from concurrent.futures import ThreadPoolExecutor

import pytest

from jobs.contract.atomic import PRIVATE, create_exclusively, output_file, output_folder, write_atomically
from jobs.contract.errors import TransientError
from jobs.contract.placement import SUCCESSOR


def test_a_private_file_replaces_a_public_one_of_the_longest_name(tmp_path):
    path = tmp_path / "new" / ("x" * 255)
    write_atomically(path, b"public")
    write_atomically(path, b"secret", PRIVATE)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"secret", 0o600)
    assert list(path.parent.iterdir()) == [path]


def test_one_of_many_creates_the_file(tmp_path):
    path = tmp_path / "entry"
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: create_exclusively(path, bytes([number])), range(8)))
    assert won.count(True) == 1
    assert path.read_bytes() == bytes([won.index(True)])
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_replaces_the_old_one_and_what_a_kill_left(tmp_path):
    write_atomically(tmp_path / "model/old", b"old")
    write_atomically(tmp_path / ".model.0123abcd.part/half", b"half")
    with output_folder(tmp_path / "model") as folder:
        (folder / "new").write_bytes(b"new")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "model", tmp_path / "model/new"]


@pytest.mark.parametrize("output", [output_file, output_folder])
def test_a_superseded_attempt_publishes_nothing(tmp_path, monkeypatch, output):
    successor = tmp_path / "0002.json"
    monkeypatch.setenv(SUCCESSOR, str(successor))
    with pytest.raises(TransientError, match="newer attempt"), output(tmp_path / "output"):
        successor.touch()
    assert list(tmp_path.iterdir()) == [successor]
