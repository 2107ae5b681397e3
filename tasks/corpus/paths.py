"""The files that a user's paths, folders and globs stand for on the cluster."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator

from blocks.cluster import FileInfo, Files
from jobs.contract.errors import Mistake
from jobs.contract.shards import SourceFile
from jobs.contract.suggest import did_you_mean

MISSING = "missing_input"
"""The cause of the error for a file that isn't there."""
_WILDCARD = re.compile(r"[*?[]")
_BESIDE_DATA = re.compile(r"[._].*|(readme|licen[cs]e)([.]\w+)?|dataset_(info|dict)\.json|state\.json", re.I)


def has_wildcard(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def is_data(name: str) -> bool:
    """Whether a file that was found in a folder is taken."""
    return not _BESIDE_DATA.fullmatch(name)


def find_files(files: Files, pattern: str, workdir: str) -> list[SourceFile]:
    """In order of name. A `.bin` or an `.idx` brings the other, and their prefix brings both."""
    if info := files.stat(pattern):
        matches = {pattern: info}
    else:
        matches = dict(_glob(files, pattern)) or _existing(files, [f"{pattern}.idx"])
    found: dict[str, FileInfo] = {}
    for path, info in matches.items():
        found.update(_walk(files, path, workdir) if info.is_folder else [(path, info)])
    if not found:
        problem = f"{pattern} holds no data files." if matches else missing(files, pattern)
        raise Mistake(f"data.source: {problem}", MISSING)
    halves = [
        path[:-4] + ending for path in found if path.endswith((".bin", ".idx")) for ending in (".bin", ".idx")
    ]
    found |= _existing(files, [path for path in halves if path not in found])
    # Whole seconds, since SFTP tells no more, and a run may be carried on from another machine.
    return [
        SourceFile(location=path, size=i.size, version=str(int(i.modified)))
        for path, i in sorted(found.items())
    ]


def missing(files: Files, path: str) -> str:
    """Say that the path leads nowhere, and suggest a spelling for its first part that doesn't exist."""
    folder, name = posixpath.split(path)
    rest = ""
    while folder != posixpath.dirname(folder) and not files.stat(folder):
        rest = f"/{name}{rest}"
        folder, name = posixpath.split(folder)
    suggestion = did_you_mean(name, files.list(folder)) if folder else ""
    suggestion = re.sub('"(.*)"', lambda close: f'"{posixpath.join(folder, close[1])}{rest}"', suggestion)
    return (f"no file matches {path}." if has_wildcard(path) else f"{path} doesn't exist.") + suggestion


def _existing(files: Files, paths: list[str]) -> dict[str, FileInfo]:
    return {path: info for path in paths if (info := files.stat(path))}


def _walk(files: Files, folder: str, workdir: str) -> Iterator[tuple[str, FileInfo]]:
    for name, info in files.list(folder).items():
        if is_data(name) and (path := posixpath.join(folder, name)) != workdir:
            yield from _walk(files, path, workdir) if info.is_folder else [(path, info)]


def _glob(files: Files, pattern: str) -> Iterator[tuple[str, FileInfo]]:
    parts = pattern.split("/")
    # A folder's own name may hold brackets, so begin at the deepest one that exists as it is written.
    for depth in range(len(parts) - 1, 0, -1) if has_wildcard(pattern) else ():
        if files.stat(folder := "/".join(parts[:depth]) or "/"):
            yield from _match(files, folder, parts[depth:])
            return


def _match(files: Files, folder: str, parts: list[str]) -> Iterator[tuple[str, FileInfo]]:
    first, *rest = parts
    if first == "**" and rest:
        yield from _match(files, folder, rest)
    for name, info in files.list(folder).items():
        if not fnmatch.fnmatchcase(name, first) or (name.startswith(".") and not first.startswith(".")):
            continue
        if not rest:
            yield posixpath.join(folder, name), info
        elif info.is_folder:
            yield from _match(files, posixpath.join(folder, name), parts if first == "**" else rest)
