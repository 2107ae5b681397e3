"""Readers of JSONL, plain text, Parquet, Arrow and WET. Each gives the records, good or bad, in order."""

import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any

import orjson

from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.corpus.archives import CHUNK, Damaged, Member
from jobs.corpus.foreign import HEAD_BYTES, NAMED_TEXT, PACKING, refuse_known_formats, refuse_unless_text
from jobs.corpus.lines import as_utf8, read_lines
from jobs.corpus.wet import read_pages

SUBSET_FIELD = "pile_set_name"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 128
_NAMED_RECORDS = re.compile(r"[.](jsonl?|ndjson|parquet|arrow)" + PACKING, re.IGNORECASE)
_WARC = re.compile(rb"WARC/\d\.\d+\r?\n")
_JSON_RECORD = re.compile(rb'\s*\{\s*"')


class Problem(str):
    """Why a record is bad, in place of its text. It continues a sentence that names the file and line."""


Row = tuple[int, Any, str]
"""A record's line or row from 1, its text (or what stands in that place, or a `Problem`), and its subset."""


def read_rows(member: Member, settings: ReadingSettings) -> tuple[str, Iterator[Row]]:
    """What the rows' numbers count, and the rows."""
    head = member.stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    # First, since a tar archive begins with its first file's name, whatever that is.
    refuse_known_formats(head, member.label)
    if head.startswith((b"PAR1", b"ARROW1", _ARROW_STREAM)):
        return "row", _table_rows(member, settings)
    if _WARC.match(head) and settings.format == "text":
        return "record", _wet_rows(member, settings)
    stream = as_utf8(member.stream)
    head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    if _JSON_RECORD.match(head):
        return "line", _json_rows(stream, settings)
    refuse_known_formats(head, member.label)
    refuse_unless_text(head, member.label)
    if _holds_records(head[:4096], member.label):
        return "line", _json_rows(stream, settings)
    if settings.format == "chat":
        raise Mistake(f"{member.label} is plain text, and data.format is chat. Give JSONL, Parquet or Arrow.")
    return "line", _text_rows(stream, settings)


def _holds_records(head: bytes, label: str) -> bool:
    """JSONL under a heading or a broken line must not pass for one long document."""
    if _NAMED_RECORDS.search(label):
        return True
    return not NAMED_TEXT.search(label) and bool(re.search(rb'\n\{"\w+": ?["{\d]', head))


def _limit(settings: ReadingSettings) -> int:
    return int(settings.max_document_mb * 1e6)


def _too_long(settings: ReadingSettings, advice: str = "") -> Problem:
    return Problem(
        f"the document is larger than data.max_document_mb ({settings.max_document_mb:g} MB){advice}"
    )


def missing_field(field: str, present: Iterable[str]) -> Problem:
    names = ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(present)[:20]) or "none"
    hint = ". For chats, set data.format to chat" if re.search('"(messages|completion)"', names) else ""
    return Problem(f'there is no field "{field}" (data.text_field). The fields there are: {names}{hint}')


def subset_of(meta: Any) -> str:
    name = meta.get(SUBSET_FIELD) if type(meta) is dict else None
    return name if type(name) is str else ""


def _json_rows(stream: io.BufferedReader, settings: ReadingSettings) -> Iterator[Row]:
    field = settings.text_field
    for number, line in enumerate(read_lines(stream, _limit(settings)), 1):
        if line is None:
            yield number, _too_long(settings), ""
            continue
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            if not line.strip(b" \t\r\n\x1a\xef\xbb\xbf"):
                continue
            record = _parse_leniently(line)
        if type(record) is not dict:
            yield number, record if type(record) is Problem else Problem("this is not a JSON object"), ""
        elif settings.format == "chat":
            yield number, record, subset_of(record.get("meta"))
        elif field in record:
            yield number, record[field], subset_of(record.get("meta"))
        else:
            yield number, missing_field(field, record), ""


def _parse_leniently(line: bytes) -> Any:
    """orjson refuses some of what Python writes (lone surrogates, NaN), and the BOMs that `cat` leaves."""
    text = decode(line)
    if type(text) is Problem:
        return text
    try:
        record = json.loads(text.lstrip("\ufeff").rstrip())
    except json.JSONDecodeError as error:
        advice = "; each record must be on one line" if text.strip() == "{" else ""
        return Problem(
            f"the JSON is broken at column {error.pos + 1} ({error.msg.removesuffix(' at')}){advice}"
        )
    except (ValueError, RecursionError):
        return Problem("the JSON is nested too deeply, or holds a number that is too long")
    if type(record) is dict and (subset := subset_of(record.get("meta"))):
        record["meta"][SUBSET_FIELD] = subset.encode(errors="replace").decode()
    return record


def decode(content: bytes) -> str:
    try:
        return content.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        return Problem(f"byte {error.start + 1:,} is not UTF-8. Save the file as UTF-8")


def _text_rows(stream: io.BufferedReader, settings: ReadingSettings) -> Iterator[Row]:
    """A document is its lines, joined by line feeds, without the blank lines around it."""
    limit, unit = _limit(settings), settings.text_documents
    document, first, spoilt = bytearray(), 0, False
    for number, line in enumerate(read_lines(stream, limit), 1):
        blank = line is not None and not line.strip()
        if unit == "line" or (unit == "paragraph" and blank):
            yield from _finished(document, first)
            spoilt = False
        if spoilt or (blank and not document):
            continue
        first = first if document else number
        if line is None or len(document) + len(line) > limit:
            document.clear()
            spoilt = True
            yield first, _too_long(settings, f". It is a whole {unit}: see data.text_documents"), ""
        else:
            document += line.rstrip(b"\r\n") + b"\n"
    yield from _finished(document, first)


def _finished(document: bytearray, first: int) -> Iterator[Row]:
    if document:
        content = bytes(document).rstrip(b"\n")
        document.clear()
        try:
            yield first, content.decode("utf-8", "surrogatepass"), ""
        except UnicodeDecodeError as error:
            lines_before = content.count(b"\n", 0, error.start)
            yield first + lines_before, decode(content.split(b"\n")[lines_before]), ""


def _wet_rows(member: Member, settings: ReadingSettings) -> Iterator[Row]:
    for number, page in read_pages(member, _limit(settings)):
        yield number, _too_long(settings) if page is None else decode(page), ""


def _table_rows(member: Member, settings: ReadingSettings) -> Iterator[Row]:
    import pyarrow as pa

    field, limit, number = settings.text_field, _limit(settings), 0
    try:
        for batch in _table_batches(member, "" if settings.format == "chat" else field):
            names = batch.schema.names
            if settings.format == "chat":
                for record in batch.to_pylist():
                    yield (number := number + 1), record, subset_of(record.get("meta"))
                continue
            if field not in names:
                raise Mistake(f"{member.label}: {missing_field(field, names)}.")
            column = batch.column(field)
            metas = batch.column("meta").to_pylist() if "meta" in names else [None] * len(batch)
            if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
                # Nothing has checked that the strings are UTF-8.
                column = column.cast(pa.large_binary())
            for text, meta in zip(column.to_pylist(), metas, strict=True):
                number += 1
                if type(text) is bytes:
                    text = decode(text) if len(text) <= limit else _too_long(settings)
                yield number, text, subset_of(meta)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise Damaged(f"the file is cut short or damaged ({error})") from error


def _table_batches(member: Member, field: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    head = member.stream.peek(8)[:8]
    with ExitStack() as stack:
        file: IO[bytes] = member.stream
        if member.unpacked and not head.startswith(_ARROW_STREAM):
            # These formats begin at their end.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(member.stream, file, CHUNK)
        if head.startswith(b"PAR1"):
            table = pq.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
            names = table.schema_arrow.names
            columns = [name for name in names if name in (field, "meta") or field not in names]
            yield from table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            return
        if head.startswith(_ARROW_STREAM):
            batches = pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            yield from (batch.slice(at, _ROWS_AT_ONCE) for at in range(0, len(batch), _ROWS_AT_ONCE))
