import bz2
import gzip
import io
import json
import lzma
import random
import struct
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from jobs.contract.errors import Mistake
from tests.data.support import TEXTS, jsonl, read, save

CLEAN = jsonl()
RAW = jsonl(ensure_ascii=False)
TABLE = pa.table({"id": range(4), "text": TEXTS, "meta": [{"pile_set_name": "Pile-CC"}] * 4})


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def long_window(content):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, hash_log=10, chain_log=10)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = compressor.compress(content) + compressor.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 1 << 31
    return packed


def parquet(table=TABLE):
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=3)
    return buffer.getvalue()


def arrow(new):
    with new(buffer := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE)
    return buffer.getvalue()


SAME = {
    "clean.jsonl": CLEAN,
    "raw.jsonl": RAW,
    "bom.jsonl": b"\xef\xbb\xbf" + RAW,
    "bom-on-each-line.jsonl": b"".join(b"\xef\xbb\xbf" + line + b"\n" for line in CLEAN.splitlines()),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n \n" + CLEAN.replace(b"\n", b"\n\r\n\t\n"),
    "no-final-newline.jsonl": CLEAN.rstrip(),
    "nan.jsonl": CLEAN.replace(b'"meta"', b'"score": NaN, "meta"'),
    **{f"{name}.jsonl": RAW.decode().encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "utf-16.jsonl.gz": gzip.compress(RAW.decode().encode("utf-16")),
    "UPPER.JSONL.ZST": zstandard.compress(CLEAN),
    "not-packed.jsonl.zst": CLEAN,
    "packed.jsonl": zstandard.compress(CLEAN),
    "records.txt": CLEAN,
    "no-ending": gzip.compress(CLEAN),
    "frames.zst": b"".join(zstandard.compress(CLEAN[at : at + 50]) for at in range(0, len(CLEAN), 50)),
    "skippable.zst": struct.pack("<II", 0x184D2A50, 3) + b"abc" + zstandard.compress(CLEAN),
    "checksum.zst": zstandard.ZstdCompressor(write_checksum=True).compress(CLEAN),
    "long.zst": long_window(CLEAN),
    "members.gz": gzip.compress(CLEAN[:70]) + gzip.compress(CLEAN[70:]),
    "a.bz2": bz2.compress(CLEAN),
    "a.xz": lzma.compress(CLEAN),
    "kaggle.zip": zipped(**{"00.jsonl": CLEAN, "README.md": "Hello", "__MACOSX/._00.jsonl": b"\0\5"}),
    "nested.zip": zipped(
        **{"b.jsonl.zst": zstandard.compress(jsonl(TEXTS[1:])), "a.jsonl": jsonl(TEXTS[:1])}
    ),
    "a.parquet": parquet(),
    "parquet.jsonl": parquet(),
    "parquet.zip": zipped(**{"a.parquet": parquet()}),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_gives_the_same_documents_however_it_was_saved(tmp_path, name):
    path = save(tmp_path / name, SAME[name])
    texts, irregular = read(path)
    assert texts == TEXTS
    assert irregular.model_dump(exclude_defaults=True) == {}
    assert read(path, exclude_subsets=["Pile-CC"])[1].excluded == {"Pile-CC": 4}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_plain_text_is_divided_as_asked(tmp_path, encoding, newline):
    path = save(tmp_path / "a.txt", "\none é\n two\n\n\nthree\n".replace("\n", newline).encode(encoding))
    assert read(path)[0] == ["one é\n two\n\n\nthree"]
    assert read(path, text_documents="paragraph")[0] == ["one é\n two", "three"]
    assert read(path, text_documents="line")[0] == ["one é", " two", "three"]


def test_empty_texts_are_skipped_and_surrogates_replaced(tmp_path):
    content = jsonl(["", None, "a\ud800b", "pair 🙂"]) + b'{"text": "raw \xed\xb0\x80"}\n'
    texts, irregular = read(save(tmp_path / "a.jsonl", content))
    assert texts == ["a\ufffdb", "pair 🙂", "raw \ufffd"]
    assert (irregular.empty, irregular.repaired, irregular.bad) == (2, 2, 0)
    texts, irregular = read(
        save(tmp_path / "a.parquet", parquet(pa.table({"body": ["a", None, ""]}))), text_field="body"
    )
    assert (texts, irregular.empty) == (["a"], 2)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "cut', "JSON is broken at column 10"),
        (b'{"content": "a", "id": 1}', 'no field "text".*"content", "id"'),
        (b'{"text": 12}', "of type int"),
        (b'"text"', "not a JSON object"),
        (b'{"text": "caf\xe9"}', "byte 14 is not UTF-8"),
        (b"[" * 5000, "nested too deeply"),
        (b'{"text": "' + b"a" * 3_000_000 + b'"}', r"larger than data.max_document_mb \(2 MB\)"),
    ],
    ids=["broken", "field", "type", "string", "latin-1", "deep", "large"],
)
def test_a_bad_record_stops_with_its_line_unless_allowed(tmp_path, line, problem):
    path = save(tmp_path / "a.jsonl", CLEAN + b"\n" + line + b"\n" + CLEAN + line)
    with pytest.raises(Mistake, match=f"a.jsonl, line 6: .*{problem}"):
        read(path, max_document_mb=2)
    with pytest.raises(Mistake, match="line 11"):
        read(path, max_document_mb=2, max_bad_records=1)
    texts, irregular = read(path, max_document_mb=2, max_bad_records=2)
    assert (texts, irregular.bad) == (TEXTS * 2, 2)


@pytest.mark.parametrize("name", ["checksum.zst", "long.zst", "no-ending", "a.xz", "kaggle.zip", "a.parquet"])
def test_an_archive_cut_anywhere_is_noticed(tmp_path, name):
    whole = SAME[name]
    for size in {*range(8, len(whole), len(whole) // 40), *range(len(whole) - 9, len(whole))}:
        with pytest.raises(Mistake, match=rf"{name}, (line|row) \d+: .*cut short"):
            read(save(tmp_path / name, whole[:size]))


@pytest.mark.parametrize("compress", [zstandard.compress, gzip.compress])
def test_what_comes_before_a_cut_is_kept_if_allowed(tmp_path, compress):
    texts = [random.Random(number).randbytes(500).hex() for number in range(3000)]
    whole = compress(jsonl(texts), 1)
    path = save(tmp_path / "a.z", whole[: len(whole) // 2])
    kept, irregular = read(path, max_bad_records=1)
    assert 1300 < len(kept) < 1600
    assert kept == texts[: len(kept)]
    assert irregular.first_bad == f"a.z, line {len(kept) + 1}: the archive is cut short"


def test_long_documents_and_runs_of_one_byte_are_read_whole(tmp_path):
    texts = ["a" * 3_000_000, "short", "b" * ((1 << 20) - 51), "end"]
    assert read(save(tmp_path / "a.zst", zstandard.compress(jsonl(texts))))[0] == texts


@pytest.mark.parametrize("start", [b'{"text": "', b"plain "])
def test_an_endless_document_is_refused_without_being_read(tmp_path, start):
    hundred_gigabytes = zstandard.compress(start) + zstandard.compress(b"a" * 10_000_000) * 10_000
    path = save(tmp_path / "a.zst", hundred_gigabytes)
    tracemalloc.start()
    try:
        with pytest.raises(Mistake, match="line 1: the document is larger"):
            read(path, max_document_mb=20)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("00.jsonl.zst", b"<!DOCTYPE html><html>404</html>", "is a web page"),
        ("00.jsonl.zst", b"version https://git-lfs.github.com/spec/v1\noid", "Git LFS pointer"),
        ("a.json", json.dumps({"text": "a"}, indent=1).encode(), "must be on one line"),
        ("a.bin", bytes([1, 0, 200, 3, 0, 0]), r"its \.idx is missing"),
        ("a.zst", zstandard.compress(b"# Exported today\n" + CLEAN), "line 1: the JSON is broken"),
        ("a.csv", b"id,body\n1,a\n", 'CSV.*no field "text".*"id", "body"'),
        ("a.parquet", parquet(pa.table({"body": ["a"], "id": [1]})), 'no field "text".*"body", "id"'),
    ],
    ids=["page", "lfs", "indented", "binary", "heading", "csv", "column"],
)
def test_what_is_not_data_is_named(tmp_path, name, content, problem):
    with pytest.raises(Mistake, match=problem):
        read(save(tmp_path / name, content))
