"""Reading a job's logs from where the last read ended, in flat memory."""

import re
from collections.abc import Callable, Iterator, Mapping

from blocks.cluster import FileInfo, Files
from jobs.contract.events import TAG

_CHUNK = 1 << 20
_LONGEST_LINE = 1 << 18
_LINE_END = re.compile(rb"\r\n|\n|\r")


def job_files(listing: Mapping[str, FileInfo], ending: str) -> dict[int, list[str]]:
    """The names of the wrapper's `log` or `exit` files, by element and in rank order."""
    matches = (re.fullmatch(rf"(\d+)(?:\.(\d+))?\.{ending}", name) for name in listing)
    found: dict[int, list[str]] = {}
    for match in sorted(filter(None, matches), key=lambda m: (int(m[1]), int(m[2] or -1))):
        found.setdefault(int(match[1]), []).append(match[0])
    return found


class LogReader:
    def __init__(self, files: Files, path: str, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self._files = files
        self._unfinished = b""
        self._mid_line = offset > 0

    def new_lines(self, ended: bool = False) -> Iterator[str]:
        """Whole lines only, until the job has `ended`. A progress bar's carriage return ends a line too."""
        while chunk := self._files.read(self.path, self.offset, _CHUNK):
            self.offset += len(chunk)
            *lines, rest = _LINE_END.split(self._unfinished + chunk)
            self._unfinished = rest[:_LONGEST_LINE]
            if self._mid_line and lines:
                self._mid_line, lines = False, lines[1:]
            yield from (line.decode(errors="replace") for line in lines)
            if len(chunk) < _CHUNK:
                break
        if ended and self._unfinished:
            last, self._unfinished = self._unfinished, b""
            yield last.decode(errors="replace")


def read_end(files: Files, path: str, size: int) -> str:
    info = files.stat(path)
    start = max(0, info.size - size) if info else 0
    text = (files.read(path, start, size) or b"").decode(errors="replace") if info else ""
    # The first line would be a part of one, and perhaps a part of a secret.
    return text.partition("\n")[2] if start else text


def last_lines(files: Files, path: str, redact: Callable[[str], str], count: int = 12) -> list[str]:
    """What a person would want to see of a failed job's log. It is redacted before any line is cut."""
    lines = redact(read_end(files, path, 1 << 16)).splitlines()
    return [line[:300] for line in lines if line.strip() and TAG not in line][-count:]
