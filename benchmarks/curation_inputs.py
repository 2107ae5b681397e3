"""What the curation benchmark runs on."""

import random
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import zstandard

from benchmarks.distinct_text import gather, write_shard
from benchmarks.planted_pairs import planted
from jobs.contract.curate_settings import CurateSettings
from jobs.contract.curation import shard_file
from jobs.data.curation.minhash import band_keys, signature_type

_CHARACTERS = 6000
_SIGNATURES_A_SHARD = 250_000


def write_text(folder: Path, text: list[Path], megabytes: int, shards: int, copies: int = 1) -> list[Path]:
    """Pieces of the size of web pages. One in twenty is there again with a word added."""
    whole = gather(text, megabytes * 20 // 21)
    pieces = [
        (each[at : at + _CHARACTERS], name) for each, name in whole for at in range(0, len(each), _CHARACTERS)
    ]
    pieces += [(f"{each} again", name) for each, name in pieces[::20]]
    random.Random(0).shuffle(pieces)
    return _write(folder, [pieces[number::shards] for number in range(shards)], copies)


def pages(folder: Path) -> list[str]:
    """The main text of its HTML files, as a crawl is extracted. Long pages are cut at their lines."""
    from resiliparse.extract.html2text import extract_plain_text

    found = []
    for path in sorted(folder.rglob("*.html")):
        text = extract_plain_text(path.read_text(errors="ignore"), main_content=True, list_bullets=False)
        # The source's own line breaks would leave few lines that end a sentence.
        text = re.sub(r"(?<=[^\n])\n(?=[a-z(])", " ", text)
        found += re.findall(rf"(?s).{{1,{_CHARACTERS}}}(?:\n|\Z)", text)
    return found


def write_pages(folder: Path, html: list[Path], shards: int) -> list[Path]:
    texts = [text for each in html for text in pages(each) if text.strip()]
    random.Random(0).shuffle(texts)
    return _write(folder, [[(text, "") for text in texts[number::shards]] for number in range(shards)])


def write_pairs(folder: Path, low: float, high: float, count: int) -> list[Path]:
    chance = random.Random(1)
    pairs = [planted(chance, low, high, (14, 30, 100, 250, 1000)) for _ in range(count)]
    return _write(folder, [[(text, "") for text in side] for side in zip(*pairs, strict=True)])


def _write(folder: Path, shards: list[list[tuple[str, str]]], copies: int = 1) -> list[Path]:
    paths = [folder / f"{number:05d}.jsonl.zst" for number in range(len(shards))]
    for path, documents in zip(paths, shards, strict=True):
        write_shard(path, documents, copies)
    return paths


def count_documents(files: list[Path]) -> int:
    return sum(zstandard.open(path).read().count(b"\n") for path in files)


def write_signatures(folder: Path, count: int) -> list[dict[str, int]]:
    """Random ones, as scans leave them. Of a later shard's, a tenth are near copies from the one before."""
    from jobs.data.curation.keys import KeyWriter

    folder.mkdir()
    chance, settings, size = np.random.default_rng(0), CurateSettings(), _SIGNATURES_A_SHARD
    kind, before, scanned = signature_type(settings), None, []
    for shard in range(count // size):
        rows = np.frombuffer(bytearray(chance.bytes(size * kind.itemsize)), kind)
        if before is not None:
            copied = before["hashes"][1::10]
            rows["hashes"][::10] = np.where(chance.random(copied.shape) < 0.95, copied, rows["hashes"][::10])
        rows.tofile(shard_file(str(folder), shard, "signatures"))
        Path(shard_file(str(folder), shard, "removed")).touch()
        keys = np.column_stack([rows["digest"][:, 0], band_keys(rows["hashes"], settings.minhash.bands)])
        with open(shard_file(str(folder), shard, "keys"), "wb") as file, closing(KeyWriter(file)) as writer:
            for some in np.array_split(np.arange(size), 100):
                writer.add(keys[some].view(np.int64).ravel(), np.repeat(some, keys.shape[1]))
        scanned.append({"documents": size, "keys": keys.size, "planted": size // 10 * (before is not None)})
        before = rows
    return scanned
