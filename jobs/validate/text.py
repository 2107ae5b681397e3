"""Undo what terminals, editors and launchers do to a tool's output."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

LogVerdict = Literal["pass", "fail", "error"]
BY_SEVERITY: tuple[LogVerdict, ...] = ("pass", "error", "fail")

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIMESTAMP = re.compile(r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]*(?:Z|[+-]\d\d:?\d\d)?\]?:? ")
# srun --label, mpirun --tag-output, and torchrun or kubectl --prefix.
_LABEL = re.compile(r" *(\d+):(?: |$)|\[([\w,@.:-]+)\]<std\w+>: ?|\[(\w+\d|pod/\S+)\][: ]")
# pdsh and clush put "host: " in front, which looks like "Error: " unless a table or comment follows.
_HOST_LABEL = re.compile(r"([\w.-]{1,253}): (?=[|#{]|\+-)")


def labelled_lines(text: str) -> Iterator[tuple[str, str]]:
    """Each line, without its prefixes, and the label of the process that printed it."""
    lines = [_undated(line) for line in _COLOUR.sub("", text).replace("\xa0", " ").splitlines()]
    hosts = {found[1] for line in lines if (found := _HOST_LABEL.match(line))}
    for line in lines:
        host, _, rest = line.partition(": ")
        if label := _LABEL.match(line):
            yield label[1] or label[2] or label[3], _undated(line[label.end() :])
        else:
            yield (host, rest) if host in hosts else ("", line)


def _undated(line: str) -> str:
    stamp = _TIMESTAMP.match(line)
    return line[stamp.end() :] if stamp else line


def json_objects(text: str) -> Iterator[dict[str, Any]]:
    """The JSON objects that start a line, whatever text stands around them."""
    decoder, end = json.JSONDecoder(strict=False), 0
    for start in re.finditer(r"^[ \t]*\{", text, re.MULTILINE):
        if start.end() <= end:
            continue
        try:
            found, end = decoder.raw_decode(text, start.end() - 1)
        except json.JSONDecodeError as error:
            end = error.pos
        except (RecursionError, ValueError):
            return
        else:
            yield found


def shorten(text: str, limit: int = 240) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def last_line(text: str) -> str:
    return shorten(text.strip().rpartition("\n")[2])
