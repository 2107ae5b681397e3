"""The lines of a text file as UTF-8, however it was saved, with a bound on their length."""

import codecs
import io
import re
from collections.abc import Iterator

from jobs.data.archives import CHUNK, Chunks, Damaged, as_stream

_ENCODINGS = [
    (rb"\xff\xfe\0\0|\0\0\xfe\xff", "utf-32"),
    (rb"\xff\xfe|\xfe\xff", "utf-16"),
    (rb"([\t\n\r -~]\0){2}", "utf-16-le"),
    (rb"(\0[\t\n\r -~]){2}", "utf-16-be"),
]


def as_utf8(stream: io.BufferedReader) -> io.BufferedReader:
    """The same text with no byte order mark, and with a line feed at the end of each line."""
    head = stream.peek(4)[:4]
    if head.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    elif encoding := next((name for start, name in _ENCODINGS if re.match(start, head)), None):
        stream = as_stream(_transcoded(stream, encoding))
    head = stream.peek(CHUNK)
    if b"\n" not in head and b"\r" in head[:-1]:
        return with_line_feeds(stream)
    return stream


def _transcoded(stream: io.BufferedReader, encoding: str) -> Chunks:
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    while chunk := stream.read1(CHUNK):
        if text := decoder.decode(chunk):
            yield text.encode("utf-8", "surrogatepass")
    if decoder.getstate()[0]:
        # Half a character is left over. As a byte that UTF-8 never has, it spoils only the last line.
        yield b"\xff"


def with_line_feeds(stream: io.BufferedReader) -> io.BufferedReader:
    """For text whose lines end in carriage returns."""
    return as_stream(chunk.replace(b"\r", b"\n") for chunk in iter(lambda: stream.read1(CHUNK), b""))


def read_lines(stream: io.BufferedReader, limit: int) -> Iterator[bytes | None]:
    """A line of more than `limit` bytes comes as None, as soon as it is that long."""
    while line := stream.readline(CHUNK):
        if len(line) < CHUNK or line.endswith(b"\n"):
            yield line if len(line) <= limit else None
            continue
        pieces, size = [line], len(line)
        while size <= limit and not line.endswith(b"\n") and (line := stream.readline(CHUNK)):
            pieces.append(line)
            size += len(line)
        whole = b"".join(pieces) if size <= limit else None
        pieces.clear()
        yield whole
        while line and not line.endswith(b"\n"):
            line = stream.readline(CHUNK)


def read_blocks(stream: io.BufferedReader, limit: int) -> Iterator[bytes]:
    """Whole lines, about a MiB at a time. An empty block stands for a line that grew past `limit` bytes."""
    lines: list[bytes | memoryview] = []
    begun: list[bytes | memoryview] = []
    whole = open_size = 0
    try:
        while chunk := stream.read1(CHUNK):
            if open_size > limit:
                if b"\n" not in chunk:
                    continue
                chunk, open_size = chunk.partition(b"\n")[2], 0
            if end := chunk.rfind(b"\n") + 1:
                lines += [*begun, memoryview(chunk)[:end]]
                begun, whole, open_size = [], whole + open_size + end, 0
            begun.append(chunk[end:])
            open_size += len(chunk) - end
            if whole >= CHUNK // 2 or (whole and open_size > limit):
                block, lines, whole = b"".join(lines), [], 0
                yield block
            if open_size > limit:
                begun = []
                yield b""
    except Damaged:
        yield from filter(None, [b"".join(lines)])
        raise
    yield from filter(None, [b"".join(lines + begun)])
