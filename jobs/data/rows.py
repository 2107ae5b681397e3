"""What every format's reader gives, and how a record's text and subset are found."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any, NamedTuple

from jobs.contract.data import USUAL_URL_FIELD, ReadingSettings

WHOLE_RECORD = "*"
"""As a `text_field`, it takes all the text that a record holds."""
_ABSENT = object()
_MOST_IN_A_SMALL_BATCH = 2048


class Problem(str):
    """Why a record is bad, in place of its text. It continues a sentence that names the file and line."""


class Addressed(str):
    """A document's subset, with its page's address. Readers give these only if there is a `url_field`."""

    url = ""


class DocumentBatch(NamedTuple):
    texts: list[bytes]
    """Valid UTF-8, and never empty."""
    subsets: list[str]
    origins: list[int]
    """Where each was read, as `jobs.contract.origins` numbers that. A format's reader leaves it empty."""

    def only(self, kept: list[bool]) -> "DocumentBatch":
        return DocumentBatch._make(list(compress(each, kept)) for each in self)


def small_batches(batch: DocumentBatch, most_bytes: int) -> Iterator[DocumentBatch]:
    """Its parts, for work that is quickest within the cache. A larger document comes alone."""
    first = size = 0
    for place, text in enumerate(batch.texts):
        if place > first and (size + len(text) > most_bytes or place - first == _MOST_IN_A_SMALL_BATCH):
            yield DocumentBatch._make(each[first:place] for each in batch)
            first, size = place, 0
        size += len(text)
    yield DocumentBatch._make(each[first:] for each in batch)


Row = tuple[int, Any, str]
"""A record's line or row from 1, its text (or what stands in that place, or a `Problem`), and its subset.

Good records may also come many at once, as a `DocumentBatch` under the last one's number.
"""


def takes_records(settings: ReadingSettings) -> bool:
    return settings.format != "text" or settings.text_field == WHOLE_RECORD


def row_of(number: int, record: dict[str, Any], settings: ReadingSettings) -> Row:
    text = record if takes_records(settings) else field_of(record, settings.text_field, _ABSENT)
    if text is _ABSENT:
        return number, missing_field(settings.text_field, _names(record)), ""
    return number, text, labels_of(record, settings)


def labels_of(record: dict[str, Any], settings: ReadingSettings) -> str:
    subset = subset_of(record, settings.subset_field)
    if not settings.url_field:
        return subset
    urls = (field_of(record, name) for name in url_fields(settings.url_field))
    return addressed(subset, next((url for url in urls if type(url) is str), ""))


def addressed(subset: str, url: str) -> Addressed:
    (labels := Addressed(subset)).url = url
    return labels


def url_fields(named: str) -> list[str]:
    """The usual name also stands for the places where datatrove, Dolma and RedPajama keep the address."""
    return [named, "URL", "metadata.url", "meta.url"] if named == USUAL_URL_FIELD else [named] * bool(named)


def field_of(record: Any, name: str, default: Any = None) -> Any:
    """Dots lead into nested records, unless a field has the whole name."""
    if name in record:
        return record[name]
    for part in name.split("."):
        if record is None:
            break
        if type(record) is not dict or part not in record:
            return default
        record = record[part]
    return record


def subset_of(record: dict[str, Any], field: str) -> str:
    name = field_of(record, field)
    if type(name) is not str:
        return str(name) if type(name) is int else ""
    return name if name.isascii() else name.encode(errors="replace").decode()


def columns_for(names: Iterable[str], fields: Iterable[str]) -> list[str]:
    """Return the names of the table's columns that hold these fields."""
    wanted = {name for field in fields for name in (field, field.partition(".")[0])}
    return [name for name in names if name in wanted]


def _names(record: dict[str, Any]) -> list[str]:
    return [
        name
        for key, value in record.items()
        for name in ([f"{key}.{inner}" for inner in value] if type(value) is dict and value else [key])
    ]


def missing_field(field: str, present: Iterable[str]) -> Problem:
    names = ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(present)[:20]) or "none"
    hint = (
        ". For chats, set data.format to chat"
        if re.search('"(messages|completion|conversations|instruction)"', names)
        else ""
    )
    return Problem(f'there is no field "{field}" (data.text_field). The fields there are: {names}{hint}')


def most_bytes(settings: ReadingSettings) -> int:
    return int(settings.max_document_mb * 1e6)


def too_long(settings: ReadingSettings, advice: str = "") -> Problem:
    return Problem(
        f"the document is larger than data.max_document_mb ({settings.max_document_mb:g} MB){advice}"
    )


def decode(content: bytes) -> str:
    try:
        return content.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        return Problem(f"byte {error.start + 1:,} is not UTF-8. Save the file as UTF-8")
