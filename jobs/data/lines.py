"""The lines of a text file as UTF-8, however it was saved, with a bound on their length."""

import codecs
import io
from collections.abc import Iterator

from jobs.data.archives import CHUNK, Chunks, Damaged, as_stream


def as_utf8(stream: io.BufferedReader, encoding: str) -> io.BufferedReader:
    """Stream the same text as UTF-8, with no byte order mark and with a line feed at the end of each line."""
    if encoding == "utf-8-sig":
        stream.read(len(codecs.BOM_UTF8))
    elif encoding != "utf-8":
        stream = as_stream(_transcoded(stream, encoding))
    head = stream.peek(CHUNK)
    if b"\n" not in head and b"\r" in head[:-1]:
        return with_line_feeds(stream)
    return stream


def _transcoded(stream: io.BufferedReader, encoding: str) -> Chunks:
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    while chunk := stream.read1(CHUNK):
        try:
            text = decoder.decode(chunk)
        except UnicodeDecodeError as error:
            raise Damaged(f"the file begins as {encoding.upper()}, but isn't ({error.reason})") from error
        if text:
            yield text.encode("utf-8", "surrogatepass")
    if decoder.getstate()[0]:
        # The file ends in half a character. A byte that UTF-8 never has makes only the last line bad.
        yield b"\xff"


def with_line_feeds(stream: io.BufferedReader) -> io.BufferedReader:
    """Turn the carriage returns that end a text's lines into line feeds."""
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
