"""A cluster's files, whose records are stored with relative paths and read with absolute ones."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from blocks.cluster import Files
from jobs.contract.places import Places


class _MovableFiles:
    def __init__(self, files: Files, places: Places) -> None:
        self._files, self._places = files, places

    def __getattr__(self, name: str) -> Any:
        return getattr(self._files, name)

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        content = self._files.read(path, offset, limit)
        return self._places.loaded(path, content) if content and not offset and limit is None else content

    def read_many(self, paths: Sequence[str]) -> dict[str, bytes]:
        return {path: self._places.loaded(path, each) for path, each in self._files.read_many(paths).items()}

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        self._files.write(path, self._places.stored(path, content), private)

    def write_many(self, contents: Mapping[str, bytes]) -> None:
        self._files.write_many({path: self._places.stored(path, each) for path, each in contents.items()})

    def create(self, path: str, content: bytes) -> bool:
        return self._files.create(path, self._places.stored(path, content))


def movable(files: Files, workdir: str) -> Files:
    return cast(Files, _MovableFiles(files, Places(workdir)))
