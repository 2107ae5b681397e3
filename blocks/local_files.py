"""The shared disk, where the flow's own machine has it mounted."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blocks.cluster import FileInfo
from jobs.contract.errors import Mistake

_ABSENT = (FileNotFoundError, NotADirectoryError)


class LocalFiles:
    def stat(self, path: str) -> FileInfo | None:
        with _explained("read", path), suppress(*_ABSENT):
            found = os.stat(path)
            return FileInfo(found.st_size, found.st_mtime, stat.S_ISDIR(found.st_mode))
        return None

    def list(self, folder: str) -> dict[str, FileInfo]:
        with _explained("list", folder), suppress(*_ABSENT):
            return {name: info for name in os.listdir(folder) if (info := self.stat(f"{folder}/{name}"))}
        return {}

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        with _explained("read", path), suppress(*_ABSENT), open(path, "rb") as file:
            file.seek(offset)
            return file.read(limit)
        return None

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        with _written_aside(path, content, 0o600 if private else 0o666) as aside:
            os.replace(aside, path)

    def create(self, path: str, content: bytes) -> bool:
        # A link appears with its whole content, and is exclusive on NFS too.
        with _written_aside(path, content, 0o666) as aside, suppress(FileExistsError):
            os.link(aside, path)
            return True
        return False

    def remove(self, path: str) -> None:
        with _explained("remove", path), suppress(*_ABSENT):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)

    def free_bytes(self, path: str) -> int:
        return shutil.disk_usage(next(p for p in (Path(path), *Path(path).parents) if p.exists())).free


@contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Mistake(f"Can't {action} {path}: {error.strerror}.") from error


@contextmanager
def _written_aside(path: str, content: bytes, mode: int) -> Iterator[Path]:
    aside = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
    with _explained("write", path):
        aside.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            yield aside
        finally:
            aside.unlink(missing_ok=True)
