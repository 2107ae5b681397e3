"""Records in tables: Parquet, Arrow, CSV and TSV."""

import csv
import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import IO, Any

from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.data.archives import CHUNK, Damaged, Member
from jobs.data.chat.preferences import ANSWERS, PROMPT_FIELDS
from jobs.data.chat.records import CHAT_FIELDS, COLUMN_PAIRS, without_padding
from jobs.data.lines import read_lines, with_line_feeds
from jobs.data.rows import (
    Problem,
    Row,
    columns_for,
    decode,
    labels_of,
    missing_field,
    most_bytes,
    row_of,
    takes_records,
    too_long,
    url_fields,
)
from jobs.data.unsupported import HEAD_BYTES, NAMED_TEXT, PACKING

_ARROW_STREAM = b"\xff\xff\xff\xff"
COLUMNAR = (b"PAR1", b"ARROW1", _ARROW_STREAM)
_ROWS_AT_ONCE = 128
_NAMED_TABLE = re.compile(r"[.](csv|tsv)" + PACKING, re.IGNORECASE)
_COLUMN_NAME = re.compile(r"[^\W\d][\w-]*([ .][\w-]+){0,2}")
_SEPARATOR_LINE = re.compile(rb'"?sep=([,;\t|])"?\r?\n')
"""Excel's way to name the delimiter."""
_ROW_ENDS_IN_CR = re.compile(rb"[^\r\n]+\r[^\r\n]")
"""As Excel for Mac saves a table, with line feeds only inside its cells."""
_DELIMITERS = ",\t;|"
_ROWS = 20


def columnar_rows(member: Member, settings: ReadingSettings) -> Iterator[Row]:
    import pyarrow as pa

    number = 0
    try:
        for batch in _batches(member, settings):
            for text, subset in _texts(batch, settings, member.label):
                if type(text) is bytes:
                    text = decode(text) if len(text) <= most_bytes(settings) else too_long(settings)
                yield (number := number + 1), text, subset
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise Damaged(f"the file is cut short or damaged ({error})") from error


def _texts(batch: Any, settings: ReadingSettings, label: str) -> Iterator[tuple[Any, str]]:
    import pyarrow as pa

    if takes_records(settings):
        records = batch.to_pylist(maps_as_pydicts="lossy")
        return (row_of(0, without_padding(record), settings)[1:] for record in records)
    table = pa.Table.from_batches([batch])
    for _ in range(settings.text_field.count(".") * (settings.text_field not in table.column_names)):
        table = table.flatten()
    if settings.text_field not in table.column_names:
        raise Mistake(f"{label}: {missing_field(settings.text_field, table.flatten().column_names)}.")
    column = table.column(settings.text_field)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        # Nothing has checked that the strings are UTF-8.
        column = column.cast(pa.large_binary())
    holding = columns_for(batch.schema.names, _label_fields(settings))
    records = batch.select(holding).to_pylist() if holding else [{}] * len(batch)
    return zip(column.to_pylist(), (labels_of(each, settings) for each in records), strict=True)


def _label_fields(settings: ReadingSettings) -> list[str]:
    return [settings.subset_field, *url_fields(settings.url_field)]


def _batches(member: Member, settings: ReadingSettings) -> Iterator[Any]:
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
            if not takes_records(settings) and columns_for(names, [settings.text_field]):
                names = columns_for(names, [settings.text_field, *_label_fields(settings)])
            yield from table.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)
            return
        if head.startswith(_ARROW_STREAM):
            batches = pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            yield from (batch.slice(at, _ROWS_AT_ONCE) for at in range(0, len(batch), _ROWS_AT_ONCE))


def delimiter_of(head: bytes, label: str, settings: ReadingSettings) -> str:
    """Return the delimiter of a CSV or TSV file, or nothing if the file is not a table.

    A table is known by Excel's `sep=` line, its ending, its header row or a column of numbers.
    """
    if declared := _SEPARATOR_LINE.match(head):
        return declared[1].decode()
    if not (named := _NAMED_TABLE.search(label)):
        return next((each for each in _DELIMITERS if _is_table(head, label, each, settings.text_field)), "")
    usual = "\t" if named[1].lower() == "tsv" else ","
    # Other columns' names may hold any punctuation, so the column that the user asks for decides.
    for delimiter in "" if takes_records(settings) else usual + _DELIMITERS:
        header = next(iter(_first_rows(head, delimiter)), [])
        if not _missing_column(_column_names(header, settings), settings):
            return delimiter
    try:
        # The commas and quotes in documents would mislead it, so it sees the header alone.
        return (
            csv.Sniffer()
            .sniff(head.decode(errors="replace").partition("\n")[0][:1024], _DELIMITERS)
            .delimiter
        )
    except csv.Error:
        return usual


def _is_table(head: bytes, label: str, delimiter: str, text_field: str) -> bool:
    """Whether the rows all have one width, and either stand under column names or have a numeric column."""
    if delimiter.encode() not in head.partition(b"\n")[0]:
        return False
    rows = _first_rows(head, delimiter)
    if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
        return False
    # pandas gives its index no name.
    if text_field in rows[0] or all(map(_COLUMN_NAME.fullmatch, rows[0] if rows[0][0] else rows[0][1:])):
        return True
    numbered = any(all(cell.isdigit() for cell in column) for column in zip(*rows, strict=True))
    return numbered and len(rows) > 4 and not NAMED_TEXT.search(label)


def _first_rows(head: bytes, delimiter: str) -> list[list[str]]:
    text = head.decode(errors="replace").replace("\0", "")
    rows = list(islice(filter(None, csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)), _ROWS))
    # The head's end may have cut the last one.
    return rows if len(head) < HEAD_BYTES else rows[:-1] or rows


def delimited_rows(
    stream: io.BufferedReader, delimiter: str, settings: ReadingSettings, label: str
) -> Iterator[Row]:
    """The first row names the columns. Rows are numbered as a spreadsheet shows them."""
    if told := _SEPARATOR_LINE.match(stream.peek(16)):
        stream.read(told.end())
    if _ROW_ENDS_IN_CR.match(stream.peek(HEAD_BYTES)):
        stream = with_line_feeds(stream)
    csv.field_size_limit(max(most_bytes(settings), csv.field_size_limit()))
    names: list[str] = []
    for number, cells in enumerate(_cells(stream, delimiter, settings), 1):
        if isinstance(cells, Problem):
            yield number, cells, ""
        elif not any(map(str.strip, cells)):
            continue
        elif not names:
            names = _column_names(cells, settings)
            if lack := _missing_column(names, settings):
                raise Mistake(
                    f"{label} is a CSV or TSV file, and {lack}. "
                    "Its first row must name the columns, with no title above it."
                )
        elif len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
            yield number, Problem(f"it has {len(cells)} cells, and the header has {len(names)}"), ""
        else:
            record = dict(zip(names, cells, strict=False))
            if empty := [n for n in _needed_columns(names, settings) if not record.get(n, "").strip()]:
                yield number, Problem(f'its "{empty[0]}" is empty'), ""
            else:
                yield row_of(number, record, settings)


def _needed_columns(names: list[str], settings: ReadingSettings) -> tuple[str, ...]:
    """Those that hold a row's chat, pair or prompt, or else the usual ones."""
    forms: dict[str, list[tuple[str, ...]]] = {
        "text": [()],
        "chat": [("messages",), ("conversations",), *COLUMN_PAIRS],
        "pairs": [ANSWERS],
        "prompts": [(name,) for name in PROMPT_FIELDS],
    }
    usual = COLUMN_PAIRS[0] if settings.format == "chat" else forms[settings.format][0]
    return next((each for each in forms[settings.format] if set(each) <= set(names)), usual)


def _missing_column(names: list[str], settings: ReadingSettings) -> str:
    if settings.format != "text":
        lacking = [name for name in _needed_columns(names, settings) if name not in names]
        return f'there is no column "{lacking[0]}" (data.format is {settings.format})' if lacking else ""
    is_there = takes_records(settings) or settings.text_field in names
    return "" if is_there else missing_field(settings.text_field, names)


def _column_names(header: list[str], settings: ReadingSettings) -> list[str]:
    """A spreadsheet's `Text` serves for `text`, where no column has the very name."""
    names = [name.strip() for name in header]
    fields = (settings.text_field,) if settings.format == "text" else (*CHAT_FIELDS, *ANSWERS, *PROMPT_FIELDS)
    wanted = {field.lower(): field for field in (*fields, settings.subset_field) if field not in names}
    return [wanted.get(name.lower(), name) for name in names]


def _cells(
    stream: io.BufferedReader, delimiter: str, settings: ReadingSettings
) -> Iterator[list[str] | Problem]:
    limit, problems = most_bytes(settings), list[Problem]()
    is_spaced = f"{delimiter} ".encode() in stream.peek(HEAD_BYTES).partition(b"\n")[0]

    def lines() -> Iterator[str]:
        for line in read_lines(stream, limit):
            if line is None:
                raise Damaged(too_long(settings))
            if isinstance(text := decode(line), Problem):
                problems.append(text)
                text = line.decode(errors="replace")
            yield text.replace("\r\n", "\n")

    rows = csv.reader(lines(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in rows:
            yield problems[0] if problems else too_long(settings) if sum(map(len, cells)) > limit else cells
            problems.clear()
    except csv.Error as error:
        # After a stray quote, nothing tells where the next row begins.
        raise Damaged(f"the quoting is broken, or the file is cut short ({error})") from error
