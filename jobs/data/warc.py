"""Web archives: WARC files of pages as they were served, and Common Crawl's WET files of their text."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from jobs.contract.errors import Mistake
from jobs.data.archives import CHUNK, Damaged, Member

_CUT = "the WARC or WET file is cut short or damaged"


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


def read_pages(member: Member, limit: int) -> Iterator[tuple[int, bytes | None, str]]:
    """Each page's record number from 1, its text and its address. A text of over `limit` bytes is None."""
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    stream = _Rationed(member.stream)
    records, kinds = WARCIterator(stream, no_record_parse=True), set[str]()
    try:
        for number, record in enumerate(records, 1):
            # warcio takes a missing length for "to the end", and one that it can't read for 0.
            if not record.rec_headers.get_header("Content-Length", "").isdecimal():
                raise Damaged(_CUT)
            kinds.add(kind := _kind(record))
            url = record.rec_headers.get_header("WARC-Target-URI", "").strip("<>")
            is_wanted = kind in _WITH_TEXT and record.length <= limit
            if kind in _WITH_TEXT and not is_wanted:
                yield number, None, url
            stream.left = record.length + CHUNK
            content = record.raw_stream.read() if is_wanted else b""
            records.read_to_end()
            if record.raw_stream.tell() < record.length or records.err_count:
                raise Damaged(_CUT)
            stream.left = CHUNK
            if is_wanted:
                yield number, _WITH_TEXT[kind](content, limit), url
    except ArchiveLoadFailed as error:
        raise Damaged(_CUT) from error
    if kinds - {"warcinfo"} and not kinds & _WITH_TEXT.keys():
        raise Mistake(f"{member.label} is a WARC file of metadata, not of pages. Use its WET or WARC files.")


def _kind(record: Any) -> str:
    given = (record.content_type or "text/plain").lower()
    if record.rec_type in ("conversion", "resource") and given.startswith("text/plain"):
        return "text"
    if record.rec_type == "resource" and "html" in given:
        return "html"
    is_response = record.rec_type == "response" and given != "text/dns"
    return "response" if is_response else record.rec_type if record.rec_type == "warcinfo" else "other"


def _response_text(content: bytes, limit: int) -> bytes | None:
    """Empty for an error page, a redirect, and what isn't HTML or text."""
    from warcio.bufferedreaders import BufferedReader, ChunkedDataReader
    from warcio.statusandheaders import StatusAndHeadersParser

    if not content:
        return b""
    headers = StatusAndHeadersParser([], verify=False).parse(body := io.BytesIO(content))
    kind = headers.get_header("Content-Type", "text/html").lower()
    if headers.get_statuscode() != "200" or not ("html" in kind or kind.startswith("text/plain")):
        return b""
    packing = headers.get_header("Content-Encoding", "").lower()
    if packing not in ("", "identity", *BufferedReader.get_supported_decompressors()):
        return b""
    reader = ChunkedDataReader if headers.get_header("Transfer-Encoding") == "chunked" else BufferedReader
    page = reader(body, decomp_type=None if packing in ("", "identity") else packing).read(limit + 1)
    return None if len(page) > limit else _main_text(page, kind)


def _main_text(page: bytes, content_type: str = "text/html") -> bytes:
    """Extract a page's text, without its menus, scripts and footers."""
    try:
        from resiliparse.extract.html2text import extract_plain_text
        from resiliparse.parse.encoding import bytes_to_str, detect_encoding
    except ImportError as error:
        raise Mistake(
            'Raw pages need the extra "warc", which jobs get for files named *.warc or *.warc.gz.'
        ) from error

    charset = content_type.partition("charset=")[2].strip("\"'; ")
    text = bytes_to_str(page, charset or detect_encoding(page, from_html_meta=True) or "utf-8")
    if "html" in content_type:
        text = extract_plain_text(text, main_content=True, alt_texts=False, list_bullets=False)
    return str(text).strip().encode()


_WITH_TEXT: dict[str, Callable[[bytes, int], bytes | None]] = {
    "text": lambda content, limit: content,
    "html": lambda content, limit: _main_text(content),
    "response": _response_text,
}
