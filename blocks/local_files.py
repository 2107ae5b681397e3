"""The shared disk, where the flow's own machine has it mounted."""

import hashlib
import os
import pwd
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from blocks.cluster import FileInfo, Usage
from blocks.disk_errors import explained, unless_absent
from jobs.contract.atomic import PRIVATE, create_exclusively, write_atomically


class LocalFiles:
    def __init__(self, workdir: str = "") -> None:
        self.workdir = workdir

    def stat(self, path: str) -> FileInfo | None:
        return _info(found) if (found := _stat(path)) else None

    def stat_many(self, paths: Sequence[str]) -> dict[str, FileInfo]:
        return {path: _info(found) for path in paths if (found := _stat(path))}

    def list(self, folder: str) -> dict[str, FileInfo]:
        return {name: _info(found) for name, found in _entries(folder)}

    def list_many(self, folders: Sequence[str]) -> dict[str, dict[str, FileInfo]]:
        return {folder: LocalFiles.list(self, folder) for folder in folders}

    def walk(self, folder: str) -> dict[str, FileInfo]:
        top, entries = _stat(folder), {}
        pending = [("", {(top.st_dev, top.st_ino)})] if top else []
        while pending:
            prefix, ancestors = pending.pop()
            for name, found in _entries(f"{folder}/{prefix}"):
                entries[prefix + name] = info = _info(found)
                if info.is_folder and (inode := (found.st_dev, found.st_ino)) not in ancestors:
                    pending.append((f"{prefix}{name}/", ancestors | {inode}))
        return entries

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        return _read(path, offset, limit)

    def read_many(self, paths: Sequence[str]) -> dict[str, bytes]:
        return {path: content for path in paths if (content := _read(path)) is not None}

    def tail_many(self, paths: Sequence[str], size: int) -> dict[str, bytes]:
        found = LocalFiles.stat_many(self, paths)
        return {path: _read(path, max(0, info.size - size), size) or b"" for path, info in found.items()}

    def sha256(self, path: str, offset: int, limit: int) -> str:
        return hashlib.sha256(_read(path, offset, limit) or b"").hexdigest()

    def usage(self, paths: Sequence[str]) -> dict[str, Usage]:
        return {path: Usage(_blocks(path) * 512, _owner(found)) for path in paths if (found := _stat(path))}

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        with explained("write", path):
            write_atomically(Path(path), content, PRIVATE if private else 0o666)

    def write_many(self, contents: Mapping[str, bytes]) -> None:
        for path, content in contents.items():
            with explained("write", path):
                write_atomically(Path(path), content)

    def create(self, path: str, content: bytes) -> bool:
        with explained("write", path):
            return create_exclusively(Path(path), content)

    def remove(self, path: str) -> None:
        _remove(path)

    def remove_many(self, paths: Sequence[str]) -> None:
        for path in paths:
            _remove(path)

    def free_bytes(self, path: str) -> int:
        existing = next(place for place in (path, *map(str, Path(path).parents)) if _stat(place))
        with explained("tell the free space of", path):
            return shutil.disk_usage(existing).free


def _stat(path: str) -> os.stat_result | None:
    with explained("read", path), unless_absent():
        return os.stat(path)
    return None


def _blocks(top: str) -> int:
    """Count blocks as du does: links aren't followed, and a file with several names counts once."""
    below = (os.path.join(folder, name) for folder, inner, names in os.walk(top) for name in inner + names)
    blocks = {}
    for path in (top, *below):
        with suppress(OSError):
            found = os.lstat(path)
            blocks[found.st_ino] = found.st_blocks
    return sum(blocks.values())


def _owner(found: os.stat_result) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(found.st_uid).pw_name
    return str(found.st_uid)


def _info(found: os.stat_result) -> FileInfo:
    return FileInfo(found.st_size, found.st_mtime, stat.S_ISDIR(found.st_mode))


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with explained("list", folder), unless_absent():
        yield from ((name, found) for name in os.listdir(folder) if (found := _stat(f"{folder}/{name}")))


def _read(path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
    with explained("read", path), unless_absent(), open(path, "rb") as file:
        file.seek(offset)
        return file.read(limit)
    return None


def _remove(path: str) -> None:
    with explained("remove", path), unless_absent():
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path, onerror=_skip_what_a_rival_removed)
        else:
            os.unlink(path)


def _skip_what_a_rival_removed(function: object, path: str, failure: Any) -> None:
    with unless_absent():
        raise failure[1]
