"""Files of the flow's machine that are sent into a job's working folder."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jobs.contract.errors import Mistake

_MOST_BYTES, _MOST_FILES = 64 << 20, 2000
_LEFT_OUT = {"__pycache__", ".git", ".venv"}


@dataclass(frozen=True)
class Bundle:
    contents: dict[str, bytes]
    """By path in the job's working folder."""
    executables: list[str]

    def inputs(self) -> dict[str, str | bytes]:
        """Return the files as a job's inputs, which its program finds under `work`."""
        listed = {"executables": "".join(f"{name}\n" for name in self.executables)}
        return {**listed, **{f"work/{name}": content for name, content in self.contents.items()}}


def read_bundle(files: list[str], start: str) -> Bundle:
    sources: dict[str, Path] = {}
    size = 0
    try:
        for name, path in (pair for each in files for pair in _files_of(each, start)):
            if sources.setdefault(name, path) != path:
                raise Mistake(f"files: {sources[name]} and {path} would both be {name} in the job's folder.")
            if (size := size + path.stat().st_size) > _MOST_BYTES or len(sources) > _MOST_FILES:
                raise Mistake(
                    f"files: at most {_MOST_FILES:,} files and {_MOST_BYTES >> 20} MiB are sent, and {path} "
                    "is past that. Put large data on the cluster, and give the command its path."
                )
        contents = {name: path.read_bytes() for name, path in sources.items()}
    except OSError as error:
        raise Mistake(f"files: can't read {error.filename}: {error.strerror}.") from error
    return Bundle(contents, sorted(name for name, path in sources.items() if os.access(path, os.X_OK)))


def _files_of(written: str, start: str) -> Iterator[tuple[str, Path]]:
    """Each keeps its relative path. One from outside the starting folder keeps only its name."""
    path, name = Path(start, Path(written).expanduser()), posixpath.normpath(written)
    if name.startswith(("/", "~")) or name.split("/")[0] == "..":
        name = path.resolve().name
    if not path.is_dir():
        if path.exists() and not path.is_file():
            raise Mistake(f"files: {path} is neither a file nor a folder.")
        yield name, path
        return
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        for each in filter(Path.is_file, (Path(folder, each) for each in sorted(names))):
            yield posixpath.normpath(f"{name}/{each.relative_to(path).as_posix()}"), each
