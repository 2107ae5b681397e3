"""Pile-format shards of text that doesn't repeat, gathered from the files on this machine."""

import gzip
import hashlib
import random
import string
from collections.abc import Iterator
from pathlib import Path

import orjson
import zstandard

_PLAIN = {".py", ".pyi", ".h", ".rst", ".md", ".txt"}
_GZIPPED = {".gz", ".dz"}
_DOCUMENT_CHARACTERS = 50_000


def _documents(folder: Path) -> Iterator[str]:
    for path in sorted(folder.rglob("*")):
        if path.suffix not in _PLAIN | _GZIPPED or path.is_symlink() or not path.is_file():
            continue
        try:
            content = gzip.decompress(path.read_bytes()) if path.suffix in _GZIPPED else path.read_bytes()
        except (OSError, EOFError):
            continue
        if b"\0" not in content:
            text = content.decode(errors="ignore")
            yield from (
                text[at : at + _DOCUMENT_CHARACTERS] for at in range(0, len(text), _DOCUMENT_CHARACTERS)
            )


def gather(folders: list[Path], megabytes: int) -> list[tuple[str, str]]:
    """Distinct documents, each with the name of its folder, shuffled as the Pile's are."""
    found: dict[bytes, tuple[str, str]] = {}
    size = 0
    for folder in folders:
        for text in _documents(folder):
            content = text.encode()
            if text.strip() and (key := hashlib.sha1(content).digest()) not in found:
                found[key] = (text, folder.name)
                size += len(content)
            if size >= megabytes * 1e6:
                return random.Random(0).sample(list(found.values()), len(found))
    raise SystemExit(f"Only {size / 1e6:.0f} MB of distinct text was found. Name more folders with --text.")


def write_shard(path: Path, documents: list[tuple[str, str]], copies: int = 1) -> None:
    """Each copy after the first has its letters permuted, so that its words are new to a cache."""
    letters = string.ascii_lowercase
    aside = path.with_suffix(".part")
    with zstandard.open(aside, "wb", zstandard.ZstdCompressor(threads=-1)) as shard:
        for copy in range(copies):
            permuted = "".join(random.Random(copy).sample(letters, len(letters))) if copy else letters
            table = bytes.maketrans(letters.encode(), permuted.encode())
            for text, subset in documents:
                record = {"text": text.encode().translate(table).decode(), "meta": {"pile_set_name": subset}}
                shard.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
    aside.replace(path)
