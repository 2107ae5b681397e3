"""Files of the flow's machine that are sent into a job's working folder."""

import os
import posixpath
import re
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from blocks.job import Private
from blocks.secrets import resolve_secret
from jobs.contract.errors import Mistake

_MOST_BYTES, _MOST_FILES = 64 << 20, 2000
_LEFT_OUT = {"__pycache__", ".git", ".venv"}
_DOTENV = re.compile(r"\.env(\.(?!example$|sample$|template$).+)?|\.envrc|\.netrc")
_SHORTEST_SECRET = 8
"""A shorter value, such as a region's name, may be in any file by chance."""


@dataclass(frozen=True)
class Bundle:
    contents: dict[str, bytes]
    """By path in the job's working folder."""
    executables: list[str]

    def inputs(self) -> dict[str, str | bytes]:
        """Return the files as a job's inputs, which its program finds under `work`."""
        listed = {"executables": "".join(f"{name}\n" for name in self.executables)}
        return {**listed, **{f"work/{name}": content for name, content in self.contents.items()}}


def read_bundle(files: list[str], start: str, secrets: Collection[str] = (), workdir: str = "") -> Bundle:
    """A folder is sent without the files that hold the run's `secrets`, `.env` or the `workdir`."""
    hidden = {Path(workdir).resolve()} if workdir else set()
    hidden |= {
        Path(place.removeprefix("file:")).expanduser().resolve()
        for place in secrets
        if place.startswith("file:")
    }
    sources: dict[str, Path] = {}
    size = 0
    try:
        for name, path in (pair for each in files for pair in _files_of(each, start, hidden)):
            if sources.setdefault(name, path) != path:
                raise Mistake(f"files: {sources[name]} and {path} would both be {name} in the job's folder.")
            if (size := size + path.stat().st_size) > _MOST_BYTES or len(sources) > _MOST_FILES:
                raise Mistake(
                    f"files: at most {_MOST_FILES:,} files and {_MOST_BYTES >> 20} MiB are sent, and {path} "
                    "is past that. Put large data on the cluster, and give the command its path."
                )
        contents = {name: _content(path) for name, path in sources.items()}
    except OSError as error:
        raise Mistake(f"files: can't read {error.filename}: {error.strerror}.") from error
    _refuse_secrets(contents, secrets)
    return Bundle(contents, sorted(name for name, path in sources.items() if os.access(path, os.X_OK)))


def _content(path: Path) -> bytes:
    """A file that others can't read stays so, unless it is one that its whole group works on."""
    is_open = path.stat().st_mode & (stat.S_IROTH | stat.S_IWGRP) and not _DOTENV.fullmatch(path.name)
    return path.read_bytes() if is_open else Private(path.read_bytes())


def _refuse_secrets(contents: dict[str, bytes], places: Collection[str]) -> None:
    for place in (each for each in places if not each.startswith("block:")):
        try:
            value = resolve_secret(place).get_secret_value().encode()
        except Mistake:
            continue
        if len(value) >= _SHORTEST_SECRET and (
            name := next((n for n, c in contents.items() if value in c), "")
        ):
            raise Mistake(
                f"files: {name} holds the secret {place}, and would be stored on the cluster. "
                "Leave it out, and let the job read the secret from its variable."
            )


def _files_of(written: str, start: str, hidden: set[Path]) -> Iterator[tuple[str, Path]]:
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
        folders[:] = sorted(n for n in set(folders) - _LEFT_OUT if Path(folder, n).resolve() not in hidden)
        for each in filter(Path.is_file, (Path(folder, each) for each in sorted(names))):
            if not (_DOTENV.fullmatch(each.name) or each.resolve() in hidden):
                yield posixpath.normpath(f"{name}/{each.relative_to(path).as_posix()}"), each
