"""Formats that aren't read. Each is refused by name, since much of it would otherwise pass for text."""

import re
from collections.abc import Collection

from jobs.contract.errors import Mistake

HEAD_BYTES = 1 << 16
"""How much of a file's start decides what it is."""
PACKING = r"([.](zstd?|gz|gzip|bz2|xz|zip))*$"
NAMED_TEXT = re.compile(r"[.](txt|text|md|html?|xml)" + PACKING, re.IGNORECASE)

_UNPACK = "Unpack it, and name its files in data.source."
_REPACK = "Unpack it, or compress it with zstd or gzip instead."
_EXTRACT = "Extract its text to JSONL or Parquet."
_CONVERT = "Convert it to JSONL or Parquet."
_LEAVE_OUT = "Leave it out of data.source."
_SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the data", "Fetch it with `git lfs pull`."),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb"!<arch>\n", "an ar archive", _UNPACK),
    (rb"07070[127][0-9A-Fa-f]{70}", "a cpio archive", _UNPACK),
    (rb"hsqs.{0,28}\0", "a SquashFS image", _UNPACK),
    (rb".{32769}CD001\x01", "an ISO image", _UNPACK),
    (rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", "compressed with LZ4", _REPACK),
    (rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0", "compressed with Snappy", _REPACK),
    (rb"LZIP\x01|\x5d\0\0.\0", "compressed with lzip or LZMA", _REPACK),
    (rb"\x89LZO\0", "compressed with lzop", _REPACK),
    (rb"\x1f\x9d", "compressed with Unix compress", _REPACK),
    (rb"\s*%PDF-\d", "a PDF file", _EXTRACT),
    (rb"%!PS", "a PostScript file", _EXTRACT),
    (rb"\{\\rtf\d", "an RTF file", _EXTRACT),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "a Microsoft Office file", _EXTRACT),
    (rb"filedesc://", "an ARC web archive", _EXTRACT),
    (rb"(<\?xml[^>]*>)?\s*<mediawiki\b", "a MediaWiki dump", _EXTRACT),
    (rb"From \S+ +\w{3} \w{3} +\d+ \d\d:\d\d[^\n]*\n[\w-]+: ", "an mbox mailbox", _EXTRACT),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"ORC.{0,16}[\0-\x08]", "an ORC file", _CONVERT),
    (rb"FEA1.{0,16}\0", "a Feather file of version 1", _CONVERT),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb".{8}DUCK.\0", "a DuckDB database", _CONVERT),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"\x89HDF\r\n\x1a\n", "an HDF5 file", _CONVERT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _CONVERT),
    (rb'.{3}\0{5}\{"', "a safetensors file", _LEAVE_OUT),
    (rb"(?!\0{3}).{3}\0{5}.{4}\n", "a TFRecord file", _CONVERT),
    (rb"MMIDIDX\0\0", "a Megatron index", "Give it the ending .idx, beside its .bin."),
    (rb"GGUF.\0", "a GGUF model", _LEAVE_OUT),
    (rb"\x7fELF", "a program", _LEAVE_OUT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,16}\0|II\*\0|MM\0\*|RIFF.{4}WEBP", "an image", _LEAVE_OUT),
    (rb"ID3[\x02-\x04]|OggS\0|fLaC\0|RIFF.{4}(WAVE|AVI )|\0.{3}ftyp", "sound or video", _LEAVE_OUT),
]
_KNOWN = [(re.compile(start, re.DOTALL), what, fix) for start, what, fix in _SIGNATURES]
_ZIPPED = [
    (r"\[Content_Types\]\.xml", "a Microsoft Office file", _EXTRACT),
    (r"META-INF/manifest\.xml", "an OpenDocument file", _EXTRACT),
    (r"META-INF/container\.xml", "an EPUB book", _EXTRACT),
    (r"META-INF/MANIFEST\.MF", "a Java archive", _LEAVE_OUT),
    (r"[^/]+/byteorder", "a PyTorch file", _CONVERT),
]
"""Formats that are zip files, by a member that each has."""
_NAMED_BROTLI = re.compile(r"[.]br$", re.IGNORECASE)
_WEB_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|title|h1|\?xml|error)", re.IGNORECASE
)
_WARC_RECORD = re.compile(rb"(\A|\n)WARC/1\.[01]\r\nWARC-")
_CONTROLS = bytes([*range(0x07), 0x0B, *range(0x0E, 0x1B), *range(0x1C, 0x20)])
"""Without those that terminals and printers put into text."""


def is_web_page(head: bytes, name: str) -> bool:
    return bool(_WEB_PAGE.match(head)) and not NAMED_TEXT.search(name)


def refuse_known_formats(head: bytes, label: str) -> None:
    for start, what, fix in _KNOWN:
        if start.match(head):
            raise Mistake(f"{label} is {what}. {fix}")


def refuse_zipped_formats(names: Collection[str], label: str) -> None:
    for member, what, fix in _ZIPPED:
        if any(re.fullmatch(member, name) for name in names):
            raise Mistake(f"{label} is {what}. {fix}")


def refuse_unless_text(head: bytes, label: str) -> None:
    """Refuse a file that isn't text, though it has no known signature. `head` is UTF-8 if it is text."""
    if is_web_page(head, label):
        raise Mistake(f"{label} is a web page, probably an error from a download. Fetch the file again.")
    if _WARC_RECORD.search(head):
        raise Mistake(f"{label} is a WARC or WET file that doesn't begin with a record. Fetch it again.")
    if _is_binary(head):
        raise binary_file_error(label)


def binary_file_error(label: str) -> Mistake:
    if _NAMED_BROTLI.search(label):
        return Mistake(f"{label} is compressed with Brotli. {_REPACK}")
    return Mistake(
        f"{label} is not JSON, CSV, Parquet, WARC or text: it has NUL bytes or other control characters. "
        "If it is text, remove them, or if it is UTF-16 with no byte order mark, save it as UTF-8. "
        "If it holds tokens, its .idx is missing."
    )


def _is_binary(head: bytes) -> bool:
    """A tenth of random bytes are control characters. Text may have a stray few."""
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return b"\0" in head[:4096] or controls > max(3, len(head) / 50)
