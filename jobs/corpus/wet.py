"""Common Crawl's WET files: WARC files whose records hold the text of pages."""

import io
from collections.abc import Iterator
from typing import Any

from jobs.contract.errors import Mistake
from jobs.corpus.archives import CHUNK, Damaged, Member

_CUT = "the WET file is cut short or damaged"


class _Rationed:
    """warcio would read a header line that never ends into memory."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self.left = CHUNK

    def read(self, size: int) -> bytes:
        if self.left < 0:
            raise Damaged(_CUT)
        content = self._stream.read1(size)
        self.left -= len(content)
        return content


def read_pages(member: Member, limit: int) -> Iterator[tuple[int, bytes | None]]:
    """Each page's record number from 1, and its text, which is None if it has more than `limit` bytes."""
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    stream = _Rationed(member.stream)
    records = WARCIterator(stream, no_record_parse=True)
    try:
        for number, record in enumerate(records, 1):
            # warcio takes a missing length for "to the end", and one that it can't read for 0.
            if not record.rec_headers.get_header("Content-Length", "").isdecimal():
                raise Damaged(_CUT)
            _require_text(record, member.label)
            if record.length > limit:
                yield number, None
            stream.left = record.length + CHUNK
            text = record.raw_stream.read() if record.length <= limit else None
            records.read_to_end()
            if record.raw_stream.tell() < record.length or records.err_count:
                raise Damaged(_CUT)
            stream.left = CHUNK
            if text is not None and record.rec_type == "conversion":
                yield number, text
    except ArchiveLoadFailed as error:
        raise Damaged(_CUT) from error


def _require_text(record: Any, label: str) -> None:
    is_text = (record.content_type or "text/plain").lower().startswith("text/plain")
    if record.rec_type != "warcinfo" and not (record.rec_type == "conversion" and is_text):
        raise Mistake(
            f"{label} is a WARC file of raw pages or metadata, not of their text. "
            "Use the crawl's WET files, or extract the text to JSONL."
        )
