"""The files that a user's paths, folders and globs stand for on the cluster.

All of them are looked at together, a level of folders at a time, since each look is a round trip.
"""

import fnmatch
import posixpath
import re
from collections.abc import Iterator, Sequence

from blocks.cluster import FileInfo, Files
from jobs.contract.shards import SourceFile
from jobs.contract.suggest import did_you_mean

_WILDCARD = re.compile(r"[*?[]")
_BESIDE_DATA = re.compile(r"[._].*|(readme|licen[cs]e)([.]\w+)?|dataset_(info|dict)\.json|state\.json", re.I)
_HALVES = (".bin", ".idx")

_Found = dict[str, dict[str, FileInfo]]
"""By pattern, and then by path."""
_Search = tuple[str, str, tuple[str, ...]]
"""A pattern, a folder, and the pattern's parts that are to match below it."""


def has_wildcard(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def is_data(name: str) -> bool:
    """Whether a file that was found in a folder is taken."""
    return not _BESIDE_DATA.fullmatch(name)


def find_files(files: Files, patterns: Sequence[str], workdir: str) -> dict[str, list[SourceFile]]:
    """Each pattern's files in order of name, without the patterns that match nothing.

    A `.bin` or an `.idx` brings the other, and their prefix brings both.
    """
    found: _Found = {path: {path: info} for path, info in files.stat_many(patterns).items()}
    found |= _glob(files, [pattern for pattern in patterns if pattern not in found])
    indexes = files.stat_many([f"{pattern}.idx" for pattern in patterns if pattern not in found])
    found |= {path.removesuffix(".idx"): {path: info} for path, info in indexes.items()}
    _open_folders(files, found, workdir)
    halves = files.stat_many([path for paths in found.values() for path in _other_halves(paths)])
    for paths in found.values():
        paths.update({path: halves[path] for path in _other_halves(paths) if path in halves})
    # Whole seconds, since SFTP tells no more, and a run may be carried on from another machine.
    return {
        pattern: [
            SourceFile(location=path, size=info.size, version=str(int(info.modified)))
            for path, info in sorted(paths.items())
        ]
        for pattern, paths in found.items()
    }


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


def _other_halves(paths: dict[str, FileInfo]) -> list[str]:
    both = (path[:-4] + ending for path in paths if path.endswith(_HALVES) for ending in _HALVES)
    return [path for path in both if path not in paths]


def _open_folders(files: Files, found: _Found, workdir: str) -> None:
    """Put the data files below each folder in its place."""
    while folders := [(paths, p) for paths in found.values() for p, info in paths.items() if info.is_folder]:
        listed = files.list_many([folder for _, folder in folders])
        for paths, folder in folders:
            paths.pop(folder, None)
            for name, info in listed[folder].items():
                if is_data(name) and (path := posixpath.join(folder, name)) != workdir:
                    paths[path] = info


def _glob(files: Files, patterns: list[str]) -> _Found:
    searches, found = _starts(files, list(filter(has_wildcard, patterns))), _Found()
    while searches:
        listed, deeper = files.list_many([folder for _, folder, _ in searches]), list[_Search]()
        for pattern, folder, parts in searches:
            for name, info, rest in _match(listed[folder], parts):
                if not rest:
                    found.setdefault(pattern, {})[posixpath.join(folder, name)] = info
                elif info.is_folder:
                    deeper.append((pattern, posixpath.join(folder, name), rest))
        searches = deeper
    return found


def _starts(files: Files, patterns: list[str]) -> list[_Search]:
    """A folder's own name may hold brackets, so each begins at the deepest that exists as it is written."""
    ways = [
        (pattern, "/".join(parts[:depth]) or "/", tuple(parts[depth:]))
        for pattern in patterns
        for parts in [pattern.split("/")]
        for depth in range(1, len(parts))
    ]
    existing = files.stat_many(list({folder for _, folder, _ in ways}))
    return list({way[0]: way for way in ways if way[1] in existing}.values())


def _match(
    entries: dict[str, FileInfo], parts: tuple[str, ...]
) -> Iterator[tuple[str, FileInfo, tuple[str, ...]]]:
    """The entries that match the first part, each with what is left to match below it."""
    first, rest = parts[0], parts[1:]
    if first == "**" and rest:
        yield from _match(entries, rest)
    for name, info in entries.items():
        if fnmatch.fnmatchcase(name, first) and (first.startswith(".") or not name.startswith(".")):
            yield name, info, parts if first == "**" and rest else rest
