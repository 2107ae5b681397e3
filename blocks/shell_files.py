"""File operations as shell scripts, so that any number of files costs one round trip.

The scripts use only what dash, bash, GNU's tools and BusyBox all have.
"""

import posixpath
import re
import stat
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from shlex import quote

from blocks.cluster import FileInfo, Usage
from blocks.disk_errors import ABSENT, disk_error, error_number
from blocks.sharing import sharing_command
from jobs.contract.atomic import NO_HARD_LINKS, no_hard_links
from jobs.contract.errors import Mistake

EVERYTHING = 1 << 60
"""As a number of bytes."""
_MOST_ARGUMENTS = 500
_MOST_ARGUMENT_BYTES = 60_000
"""Under half of the least that Linux allows a command."""
_STAT = "stat -L -c {}%d:%i/%s/%Y/%y/%f/%n//"
_LINK = "L"
_ENTRY = re.compile(r"(L?)(\d+:\d+)/(\d+)/(-?\d+)/[^/.]*(\.\d+)?[^/]*/([0-9a-f]+)/(.*?)//\n", re.DOTALL)
_COMPLAINT = re.compile(r"^(?=(?:base64|dd|find|head|ln|mkdir|mktemp|mv|rm|stat|sync|tail): )", re.MULTILINE)
_UNFIT_TOOL = re.compile(r"not found$|(unrecognized|invalid|illegal) option", re.IGNORECASE | re.MULTILINE)
_NOT_LITERAL = re.compile(rb"[^ -~]|[%\\']|^-")
_FUNCTIONS = """
export LC_ALL=C
failed=0
try() { "$@" || { [ $? = 1 ] || exit 2; failed=1; }; }
no_folder() { [ ! -d "$1" ] || { echo "stat: $1: Is a directory" >&2; false; }; }
show() { for word; do case $word in /*) no_folder "$word" || exit ;; esac; done; "$@"; }
measure() { echo $(du -sk "$1" 2>/dev/null | head -n 1 | cut -f 1) $(stat -c '%u %U' "$1" 2>/dev/null); }
put() {
  no_folder "$1" || return
  { printf "$3" >"$2"; } 2>/dev/null || printf "$3" | dd of="$2" bs=65536 status=none
}
"""
"""`try` goes on after a missing file. `show` looks for folders, on which BusyBox reports an I/O error.
`put` starts no process, except for dd to name why it failed."""


@dataclass(frozen=True)
class RawResult:
    output: bytes
    code: int
    errors: str


@dataclass(frozen=True)
class _Entry:
    info: FileInfo
    inode: str
    is_link: bool


class ShellFiles:
    """The part of `Files` that the back ends with a remote shell share."""

    def __init__(
        self, run: Callable[[bytes], RawResult], workdir: str = "", whole_seconds: bool = False
    ) -> None:
        self.workdir = workdir
        self._run, self._whole_seconds = run, whole_seconds

    def stat(self, path: str) -> FileInfo | None:
        return self.stat_many([path]).get(path)

    def stat_many(self, paths: Sequence[str]) -> dict[str, FileInfo]:
        commands = _for_all(_STAT.format(""), map(_plain, paths))
        found = self._entries(self._script("read", paths, commands))
        return {path: entry.info for path in paths if (entry := found.get(_plain(path)))}

    def list(self, folder: str) -> dict[str, FileInfo]:
        return self.list_many([folder])[folder]

    def list_many(self, folders: Sequence[str]) -> dict[str, dict[str, FileInfo]]:
        listed: dict[str, dict[str, FileInfo]] = {_inside(folder): {} for folder in folders}
        commands = [
            f"{command} -mindepth 1 -maxdepth 1 -exec {_STAT.format('')} {{}} +"
            for command in _for_all("find", listed)
        ]
        for path, entry in self._entries(self._script("list", folders, commands)).items():
            top, _, name = path.rpartition("/")
            listed[f"{top}/"][name] = entry.info
        return {folder: listed[_inside(folder)] for folder in folders}

    def walk(self, folder: str) -> dict[str, FileInfo]:
        """A round trip for each level of links. BusyBox's `find -L` doesn't notice a loop."""
        top, entries = _inside(folder), {}
        ancestors: dict[str, frozenset[str]] = {top: frozenset()}
        tops = [top]
        while tops:
            found = self._below(tops)
            if here := found.pop(top, None):
                ancestors[top] = frozenset([here.inode])
            tops = []
            for path, entry in sorted(found.items()):
                if (above := ancestors.get(path[: path.rindex("/") + 1])) is None or path.endswith("/"):
                    continue
                entries[path.removeprefix(top)] = entry.info
                if entry.info.is_folder and entry.inode not in above:
                    ancestors[f"{path}/"] = above | {entry.inode}
                    tops += [f"{path}/"] if entry.is_link else []
        return entries

    def read_many(self, paths: Sequence[str]) -> dict[str, bytes]:
        return self._contents(f"head -v -c {EVERYTHING}", paths)

    def tail_many(self, paths: Sequence[str], size: int) -> dict[str, bytes]:
        return self._contents(f"tail -v -c {size}", paths)

    def sha256(self, path: str, offset: int, limit: int) -> str:
        command = f"{read_command(path, offset, limit)} | sha256sum"
        return self._script("read", [path], [command]).decode().split()[0]

    def usage(self, paths: Sequence[str]) -> dict[str, Usage]:
        # One du each, since it counts nothing twice among its arguments.
        lines = self._script("measure", paths, [f"measure {quote(_plain(path))}" for path in paths]).decode()
        found = zip(paths, map(str.split, lines.splitlines()), strict=True)
        return {
            path: Usage(int(words[0]) * 1024, words[1] if words[2] == "UNKNOWN" else words[2])
            for path, words in found
            if len(words) >= 3
        }

    def write_many(self, contents: Mapping[str, bytes]) -> None:
        by_path = {_plain(path): content for path, content in contents.items()}
        commands = [_writing({path: by_path[path] for path in batch}) for batch in _batches(sorted(by_path))]
        self._script("write", [*contents], commands, harmless=())

    def remove(self, path: str) -> None:
        self.remove_many([path])

    def remove_many(self, paths: Sequence[str]) -> None:
        # The line that each batch prints keeps a long removal from passing for a dead connection.
        commands = [f"{command}; echo" for command in _for_all("rm -rf", map(_plain, paths))]
        self._script("remove", paths, commands)

    def free_bytes(self, path: str) -> int:
        places = [_plain(path), *map(str, PurePosixPath(path).parents)]
        output = self._script("tell the free space of", [path], _for_all("stat -f -c '%a %S'", places))
        blocks, size = output.split()[:2]
        return int(blocks) * int(size)

    def _below(self, tops: Sequence[str]) -> dict[str, _Entry]:
        """List these folders and all that they hold, without going through links."""
        # Two runs, since BusyBox's `find` drops its second -exec when the first fails on a dangling link.
        commands = [
            f"{command} {test} -exec {_STAT.format(mark)} {{}} +"
            for test, mark in (("-type l", _LINK), ("! -type l", ""))
            for command in _for_all("find", tops)
        ]
        return self._entries(self._script("list", tops, commands))

    def _contents(self, tool: str, paths: Sequence[str]) -> dict[str, bytes]:
        # The tool prints each file's name before it. No file holds this random way of spelling the root.
        root = "/." + "".join("/." if digit < "8" else "/" for digit in uuid.uuid4().hex)
        commands = _for_all(f"show {tool} {root}/dev/null", (root + _plain(path) for path in paths))
        # A command's first name has no line break in front, so that one is of an empty file.
        output = self._script("read", paths, commands).replace(f"==> {root}/dev/null <==\n".encode(), b"")
        wanted = {_plain(path) for path in paths}
        found = dict(_named(part, wanted) for part in output.split(f"\n==> {root}".encode())[1:])
        return {path: found[_plain(path)] for path in paths if _plain(path) in found}

    def _entries(self, output: bytes) -> dict[str, _Entry]:
        entries = {}
        for link, inode, size, seconds, fraction, mode, path in _ENTRY.findall(_decoded(output)):
            modified = int(seconds) + (0.0 if self._whole_seconds else float(fraction or 0))
            info = FileInfo(int(size), modified, stat.S_ISDIR(int(mode, 16)))
            entries[path] = _Entry(info, inode, bool(link))
        return entries

    def _script(
        self, action: str, paths: Sequence[str], commands: Sequence[str], harmless: Sequence[int] = ABSENT
    ) -> bytes:
        if not commands:
            return b""
        answer = self._execute(commands)
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        raise_if_failed(action, paths[0] + more, answer, harmless)
        return answer.output

    def _execute(self, commands: Sequence[str]) -> RawResult:
        # In braces, a script whose end the connection lost doesn't run at all.
        script = "\n".join(["{", _FUNCTIONS, sharing_command(self.workdir), *commands, "exit $failed", "}"])
        return self._run(script.encode(errors="surrogateescape"))


def raise_if_failed(action: str, subject: str, answer: RawResult, harmless: Sequence[int] = ()) -> None:
    """Exit code 1 is forgiven if the tools have complained, and only of `harmless` errors."""
    if answer.code == 0:
        return
    noise, *complaints = _COMPLAINT.split(answer.errors)
    causes = [cause for cause in map(_cause, complaints) if error_number(cause) not in harmless]
    if answer.code == 1 and complaints and not causes:
        return
    if _UNFIT_TOOL.search(answer.errors):
        said = " ".join(answer.errors.split())[:200]
        raise Mistake(f"Can't {action} {subject} without the tools of GNU or BusyBox: {said}")
    cause = next(iter(causes), _cause(noise) or "it was interrupted")
    raise disk_error(action, subject, error_number(cause), cause)


def raise_if_no_hard_links(path: str, answer: RawResult) -> None:
    """Raise `Mistake` if a script's `ln` failed because the disk has no hard links."""
    if answer.errors.startswith("ln:") and error_number(cause := _cause(answer.errors)) in NO_HARD_LINKS:
        raise no_hard_links(path, cause)


def require_absolute(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise Mistake(f"{path!r} isn't an absolute path on the cluster.")
    return path


def read_command(path: str, offset: int, limit: int) -> str:
    """The command that prints at most `limit` bytes of a file, from `offset` on."""
    part = f"iflag=skip_bytes,count_bytes skip={offset} count={limit}"
    return f"dd if={quote(_plain(path))} bs=1048576 {part} status=none"


def _printf_literal(content: bytes) -> str:
    """Quote bytes for the shell's built-in `printf`, so that no process's arguments show them."""
    return "'" + _NOT_LITERAL.sub(lambda byte: b"\\%03o" % ord(byte[0]), content).decode() + "'"


def _cause(complaint: str) -> str:
    """What follows its last colon. BusyBox prints a name's line breaks as they are."""
    return complaint.strip().rpartition(": ")[2]


def _plain(path: str) -> str:
    """Remove doubled slashes from the path, since one ends a name in the output of `stat`."""
    return re.sub("//+", "/", require_absolute(path))


def _inside(folder: str) -> str:
    """End the folder's path with a slash, which makes `find` go through a link."""
    return _plain(folder).rstrip("/") + "/"


def _decoded(output: bytes) -> str:
    return output.decode(errors="surrogateescape")


def _named(part: bytes, wanted: set[str]) -> tuple[str, bytes]:
    """A file's name and content, from `NAME <==` and what follows it. The name may hold that arrow too."""
    end = part.index(b" <==\n")
    while _decoded(part[:end]) not in wanted:
        end = part.index(b" <==\n", end + 1)
    return _decoded(part[:end]), part[end + len(b" <==\n") :]


def _batches(paths: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for path in paths:
        batch.append(path)
        size += len(path.encode(errors="surrogateescape"))
        if size > _MOST_ARGUMENT_BYTES or len(batch) == _MOST_ARGUMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _words(paths: Iterable[str]) -> str:
    return " ".join(map(quote, paths))


def _for_all(tool: str, paths: Iterable[str]) -> list[str]:
    return [f"try {tool} {_words(batch)}" for batch in _batches(paths)]


def _writing(contents: Mapping[str, bytes]) -> str:
    """Files wait in a hidden folder under their own names, so that one `mv` publishes a folder's worth."""
    hidden = f".{uuid.uuid4().hex}.tmp"
    staged: defaultdict[str, list[str]] = defaultdict(list)
    puts = []
    for path, content in contents.items():
        folder, name = posixpath.split(path)
        staged[folder].append(aside := posixpath.join(folder, hidden, name))
        puts.append(f"put {quote(path)} {quote(aside)} {_printf_literal(content)}")
    folders = _words(posixpath.join(folder, hidden) for folder in staged)
    steps = [
        f"mkdir -p {folders}",
        *puts,
        f"sync {_words(aside for asides in staged.values() for aside in asides)}",
        *(f"mv -f {_words(asides)} {quote(folder)}" for folder, asides in staged.items()),
    ]
    return " &&\n".join(steps) + f" || failed=1\nrm -rf {folders}; echo; [ $failed = 0 ] || exit 1"
