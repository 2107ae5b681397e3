"""Tell a file's format by its content, and give its records, good or bad, in order."""

import io
import json
import re
from collections.abc import Iterator

from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.data.archives import Member
from jobs.data.json_rows import json_array, json_lines
from jobs.data.lines import as_utf8, read_lines
from jobs.data.rows import Row, addressed, decode, most_bytes, too_long
from jobs.data.tables import COLUMNAR, columnar_rows, delimited_rows, delimiter_of
from jobs.data.unsupported import (
    HEAD_BYTES,
    NAMED_TEXT,
    PACKING,
    binary_file_error,
    refuse_known_formats,
    refuse_unless_text,
)
from jobs.data.warc import read_pages

_NAMED_RECORDS = re.compile(r"[.](jsonl?|ndjson|parquet|arrow)" + PACKING, re.IGNORECASE)
_WARC = re.compile(rb"WARC/\d\.\d+\r?\n")
_JSON_RECORD = re.compile(rb'\s*\{\s*"')
_JSON_ARRAY = re.compile(
    rb"""\s* \[ [\s\[]* (
        \{ \s* ["}]                                                     # of objects
        | " ([^"\\\n] | \\.)* ( " \s* (, \s* ["\[{\d] | \] [\s\],]* $) | \Z )  # of strings
        | \d+ \s* , [-+\d\s.,eE\[\]]* \Z                                # of numbers
        | \] \s* \Z
    )""",
    re.MULTILINE | re.VERBOSE,
)


def read_rows(member: Member, settings: ReadingSettings, cores: int) -> tuple[str, Iterator[Row]]:
    """What the rows' numbers count, and the rows."""
    head = member.stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    refuse_known_formats(head, member.label)
    if head.startswith(COLUMNAR):
        return "row", columnar_rows(member, settings)
    if _WARC.match(head) and settings.format == "text":
        return "record", _page_rows(member, settings)
    stream = as_utf8(member.stream, encoding_of(head, member.label))
    head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    if _JSON_RECORD.match(head):
        return "line", json_lines(stream, settings, cores)
    refuse_known_formats(head, member.label)
    if _JSON_ARRAY.match(head):
        return "element", json_array(stream, settings)
    refuse_unless_text(head, member.label)
    if delimiter := delimiter_of(head, member.label, settings):
        return "row", delimited_rows(stream, delimiter, settings, member.label)
    if _holds_records(head[:4096], member.label):
        return "line", json_lines(stream, settings, cores)
    if settings.format != "text":
        raise Mistake(
            f"{member.label} is plain text, and data.format is {settings.format}. "
            "Give JSONL, Parquet or Arrow."
        )
    return "line", _text_rows(stream, settings)


def encoding_of(head: bytes, label: str) -> str:
    """Name the file's encoding, and refuse a wide one with no byte order mark unless it begins as text.

    Without the mark, UTF-16 and UTF-32 show only in their NUL bytes, which a file of token ids has too.
    """
    encoding = json.detect_encoding(head)
    if encoding.endswith(("-le", "-be")):
        text = head.decode(encoding, "replace").encode()
        if label.endswith(".bin") or not re.match(rb"[\t\n\r -~]{2}", text):
            raise binary_file_error(label)
    return encoding


def _holds_records(head: bytes, label: str) -> bool:
    """JSONL under a heading or a broken line must not pass for one long document."""
    if _NAMED_RECORDS.search(label):
        return True
    return not NAMED_TEXT.search(label) and bool(re.search(rb'\n\{"\w+": ?["{\d]', head))


def _text_rows(stream: io.BufferedReader, settings: ReadingSettings) -> Iterator[Row]:
    """A document is its lines, joined by line feeds, without the blank lines around it."""
    limit, unit = most_bytes(settings), settings.text_documents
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
            yield first, too_long(settings, f". It is a whole {unit}: see data.text_documents"), ""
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


def _page_rows(member: Member, settings: ReadingSettings) -> Iterator[Row]:
    for number, page, url in read_pages(member, most_bytes(settings)):
        labels = addressed("", url) if settings.url_field else ""
        yield number, too_long(settings) if page is None else decode(page), labels
