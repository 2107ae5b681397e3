"""Records in JSON: one a line, or all in one array."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson

from jobs.contract.data import ReadingSettings
from jobs.data.archives import CHUNK, Damaged
from jobs.data.lines import read_blocks, read_lines
from jobs.data.rows import DocumentBatch, Problem, Row, decode, most_bytes, row_of, takes_records, too_long
from jobs.data.threads import in_order

_CORES_FOR_PYARROW = 3
"""It takes more CPU time than orjson, which keeps up with fewer cores by itself."""
_WORTH_PYARROW = range(CHUNK // 2, 16 * CHUNK)
"""Sizes of a block. A small file isn't worth the import, and a huge document the copies."""
_TOO_DEEP = "the JSON is nested too deeply, or holds a number that is too long"
_SPACE = re.compile(r"[ \t\r\n\x1a]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


class _Block(NamedTuple):
    content: bytes
    lines: int
    documents: DocumentBatch | None


def json_lines(stream: io.BufferedReader, settings: ReadingSettings, cores: int) -> Iterator[Row]:
    if cores < _CORES_FOR_PYARROW or settings.url_field:
        return _line_by_line(read_lines(stream, most_bytes(settings)), 0, settings)
    return _block_by_block(stream, settings, cores)


def _block_by_block(stream: io.BufferedReader, settings: ReadingSettings, cores: int) -> Iterator[Row]:
    before = 0
    for is_too_long, some in itertools.groupby(read_blocks(stream, most_bytes(settings)), lambda b: not b):
        if is_too_long:
            yield from ((before := before + 1, too_long(settings), "") for _ in some)
            continue
        for block in in_order(partial(_parse_block, settings), some, cores):
            if block.documents:
                yield before + block.lines, block.documents, ""
            else:
                yield from _line_by_line(io.BytesIO(block.content), before, settings)
            before += block.lines


def _parse_block(settings: ReadingSettings, content: bytes) -> _Block:
    lines = int(np.count_nonzero(np.frombuffer(content, np.uint8)[:-1] == ord("\n"))) + 1
    suits = len(content) in _WORTH_PYARROW and len(content) <= most_bytes(settings)
    documents = _parse_at_once(content, settings) if suits and not takes_records(settings) else None
    return _Block(content, lines, documents if documents and len(documents.texts) == lines else None)


def _parse_at_once(content: bytes, settings: ReadingSettings) -> DocumentBatch | None:
    """pyarrow lets go of the GIL, so many cores can parse. None if any record is out of the ordinary."""
    import pyarrow as pa
    import pyarrow.json

    paths = [name.split(".") for name in (settings.text_field, settings.subset_field)]
    # A field whose own name has a dot comes before a nested one.
    literal = [pa.field(".".join(path), pa.null()) for path in paths if len(path) > 1]
    schema = pa.schema([*_nested(paths), *literal])
    whole = pa.py_buffer(np.array([0, len(content)], np.int32))
    try:
        pa.Array.from_buffers(pa.string(), 1, [None, whole, pa.py_buffer(content)]).validate(full=True)
        table = pyarrow.json.read_json(
            pa.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
            pa.system_memory_pool(),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    texts, subsets = (_values(table, path) for path in paths)
    names = {name: name.decode() for name in set(subsets)}
    return DocumentBatch(texts, list(map(names.__getitem__, subsets)), []) if all(texts) else None


def _nested(paths: list[list[str]]) -> list[Any]:
    import pyarrow as pa

    inner = {first: [p[1:] for p in paths if p[0] == first and p[1:]] for first, *_ in paths}
    return [pa.field(name, pa.struct(_nested(rest)) if rest else pa.string()) for name, rest in inner.items()]


def _values(table: Any, path: list[str]) -> list[bytes]:
    """Empty where a record has none. From the buffers: `to_pylist` is slow, and `to_numpy` loads pandas."""
    values: list[bytes] = []
    for column in table.column(path[0]).chunks:
        for name in path[1:]:
            column = column.field(name)
        if column.type != "string":
            return [b""] * table.num_rows
        _, offsets, data = column.buffers()
        ends, content = np.frombuffer(offsets, np.int32)[: len(column) + 1].tolist(), memoryview(data or b"")
        values += [bytes(content[start:stop]) for start, stop in itertools.pairwise(ends)]
    return values


def _line_by_line(lines: Iterable[bytes | None], before: int, settings: ReadingSettings) -> Iterator[Row]:
    limit = most_bytes(settings)
    for number, line in enumerate(lines, before + 1):
        if line is None or len(line) > limit:
            yield number, too_long(settings), ""
            continue
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            if not line.strip(b" \t\r\n\x1a\xef\xbb\xbf"):
                continue
            record = _parse_leniently(line)
        yield _row(number, record, settings)


def _row(number: int, record: Any, settings: ReadingSettings) -> Row:
    if type(record) is dict:
        return row_of(number, record, settings)
    return number, record if type(record) is Problem else Problem("this is not a JSON object"), ""


def _parse_leniently(line: bytes) -> Any:
    """orjson refuses some of what Python writes (lone surrogates, NaN), and the BOMs that `cat` leaves."""
    text = decode(line)
    if type(text) is Problem:
        return text
    try:
        return json.loads(text.lstrip("\ufeff").rstrip())
    except json.JSONDecodeError as error:
        advice = "; each record must be on one line" if text.strip() == "{" else ""
        return Problem(
            f"the JSON is broken at column {error.pos + 1} ({error.msg.removesuffix(' at')}){advice}"
        )
    except (ValueError, RecursionError):
        return Problem(_TOO_DEEP)


def json_array(stream: io.BufferedReader, settings: ReadingSettings) -> Iterator[Row]:
    """Yield the elements of a JSON array, which are records or the texts themselves."""
    for number, element in enumerate(_Array(stream, settings).elements(), 1):
        yield (number, element, "") if type(element) is str else _row(number, element, settings)


class _Array:
    """Holds little more than an element at a time. Streaming parsers put no bound on one."""

    def __init__(self, stream: io.BufferedReader, settings: ReadingSettings) -> None:
        self._stream, self._settings = stream, settings
        self._decoder, self._parser = (
            codecs.getincrementaldecoder("utf-8")("surrogateescape"),
            json.JSONDecoder(),
        )
        self._text, self._at = "", 0

    def elements(self) -> Iterator[Any]:
        self._take("[")
        if self._peek() == "]":
            self._take("]")
        else:
            yield self._element()
            while self._take(",]") == ",":
                yield self._element()
        if self._peek():
            raise Damaged("something follows the end of the JSON array")

    def _element(self) -> Any:
        self._peek()
        while True:
            try:
                element, end = self._parser.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # Only a string, or what lies at the very end, may be whole once more has been read.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut and len(self._text) - self._at > most_bytes(self._settings):
                    raise Damaged(too_long(self._settings)) from error
                if not (is_cut and self._read_more()):
                    raise Damaged(
                        f"the JSON is broken or cut short ({error.msg.removesuffix(' at')})"
                    ) from error
            except (ValueError, RecursionError) as error:
                raise Damaged(_TOO_DEEP) from error
        start, self._at = self._at, end
        if end - start > most_bytes(self._settings):
            return too_long(self._settings)
        if not self._text.isascii() and _UNDECODED.search(self._text, start, end):
            return Problem("it is not UTF-8. Save the file as UTF-8")
        return element

    def _take(self, expected: str) -> str:
        if not (mark := self._peek()) or mark not in expected:
            raise Damaged(f"the JSON array is broken or cut short: {' or '.join(expected)} is missing")
        self._at += 1
        return mark

    def _peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        """Twice as much each time, so that a long element isn't parsed again and again."""
        rest = self._text[self._at :]
        content = self._stream.read(max(CHUNK, len(rest)))
        self._text, self._at = rest + self._decoder.decode(content, final=not content), 0
        return bool(content)
