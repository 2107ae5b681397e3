"""No container or binary format passes for text: it is read, or refused by name."""

import gzip
import io
import pickle
import random
import sqlite3
import struct
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import zstandard
from pyarrow import orc
from tensorboard.summary.writer.record_writer import RecordWriter

from jobs.contract.errors import Mistake
from tests.data.support import gpt2_file, read, right_ids, save

WET = Path(__file__).with_name("crawl.warc.wet").read_bytes()
PAGES = [
    "The ferry leaves at six.\nBring a coat.",
    "Moss grows on the north wall.",
    "Two kettles boil faster than one.",
]


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def sqlite():
    database = sqlite3.connect(":memory:")
    database.execute("create table documents (text)")
    return database.serialize()


def record(kind, content, media="text/plain"):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nContent-Type: {media}\r\nContent-Length: {len(content)}\r\n\r\n"
    return head.encode() + content + b"\r\n\r\n"


PACKINGS = {
    "plain": lambda content: content,
    "zip": lambda content: zipped({"inner.txt": content}),
    "zstd": zstandard.compress,
    "gzip in small members": lambda content: b"".join(
        gzip.compress(content[at : at + size]) for at, size in ((0, 3), (3, 100), (103, len(content)))
    ),
}
FOREIGN = [
    ("7z archive", b"7z\xbc\xaf\x27\x1c\0\4"),
    ("RAR archive", b"Rar!\x1a\x07\x01\0"),
    ("ar archive", b"!<arch>\na.txt/          0           0     0     644     2         `\na\n"),
    ("LZ4", pa.compress(b"words " * 9, "lz4", asbytes=True)),
    ("PDF", b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n%%EOF\n"),
    ("RTF", rb"{\rtf1\ansi Words}"),
    ("MediaWiki", b'<mediawiki xml:lang="en">\n<page><title>A</title></page></mediawiki>'),
    ("mbox", b"From a@example.org Mon Jan  1 00:00:00 2024\nSubject: A\n\nWords\n"),
    ("Office", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"),
    ("Avro", b"Obj\x01\x04\x16avro.schema"),
    ("ORC", written(lambda file: orc.write_table(pa.table({"text": PAGES}), file))),
    ("SQLite", sqlite()),
    ("NumPy", written(lambda file: np.save(file, np.arange(9)))),
    ("HDF5", b"\x89HDF\r\n\x1a\n\0\0"),
    ("pickle", pickle.dumps(PAGES)),
    ("safetensors", safetensors.numpy.save({"ids": np.arange(9)})),
    # Its first byte is its length's, which here is that of "{".
    ("TFRecord", written(lambda file: RecordWriter(file).write(b"\n" + b"a" * 122))),
    ("image", b"\x89PNG\r\n\x1a\n"),
    ("WARC file of metadata", record("metadata", b"{}", "application/json")),
    ("doesn't begin with a record", WET[100:]),
    (r"\.idx is missing", struct.pack("<6H", 72, 105, 11, 262, 11, 290) * 50),
    (r"\.idx is missing", random.Random(0).randbytes(3000).replace(b"\0", b"a")),
]


@pytest.mark.parametrize(("name", "content"), FOREIGN, ids=[name for name, _ in FOREIGN])
def test_a_format_is_refused_by_its_content_even_where_bad_records_are_allowed(tmp_path, name, content):
    for pack in PACKINGS.values():
        with pytest.raises(Mistake, match=f"data.txt.* is .*{name}"):
            read(save(tmp_path / "data.txt", pack(content)), max_bad_records=100)


@pytest.mark.parametrize(
    ("name", "member"),
    [
        ("Office", "[Content_Types].xml"),
        ("OpenDocument", "META-INF/manifest.xml"),
        ("EPUB", "META-INF/container.xml"),
    ],
)
def test_a_document_that_is_a_zip_file_is_refused(tmp_path, name, member):
    with pytest.raises(Mistake, match=f"is an? .*{name}"):
        read(save(tmp_path / "data", zipped({member: "<a/>", "text.xml": "<b>Words</b>"})))


def test_a_table_with_no_header_is_refused_unless_it_is_named_as_text(tmp_path):
    table = b"".join(b"%d\tSome words.\n" % number for number in range(9))
    with pytest.raises(Mistake, match="TSV"):
        read(save(tmp_path / "part-0", table))
    assert len(read(save(tmp_path / "verses.txt", table), text_documents="line")[0]) == 9


@pytest.mark.parametrize(
    "text",
    [
        "Roses, red\nViolets, blue\nSugar, sweet",
        "[1] A note.\n[2] Another.",
        "[1, 2] showed this.",
        '["A link"](https://example.org) starts it.',
        "ORC is a format.\nFrom here on, %PDF-1.4 is only quoted.",
        "WARC/1.0 is a standard.",
        "| a | b |\n|---|---|\n| 1 | 2 |",
        "{braces} and a \x1b[1mbold\x1b[0m \x01 word",
    ],
)
def test_text_that_resembles_a_format_stays_text(tmp_path, text):
    assert read(save(tmp_path / "notes", text.encode()))[0] == [text]


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_wet_file_gives_its_pages(tmp_path, packing):
    content = record("warcinfo", b"software: a", "application/warc-fields") + WET + record("conversion", b"")
    texts, irregular = read(save(tmp_path / "crawl", PACKINGS[packing](content)))
    assert (texts, irregular.empty, irregular.bad) == (PAGES, 1, 0)


def test_the_wet_sample_has_31_tokens_of_gpt2(tmp_path):
    texts, _ = read(save(tmp_path / "crawl.warc.wet.gz", gzip.compress(WET)))
    assert sum(map(len, right_ids(gpt2_file().read_text(), texts))) == 31


def test_a_wet_file_that_is_cut_inside_a_record_is_a_bad_record(tmp_path):
    for size in range(WET.rindex(b"WARC/1.0") + 1, len(WET) - 4):
        texts, irregular = read(save(tmp_path / "a.wet", WET[:size]), max_bad_records=1)
        assert (texts, irregular.first_bad) == (
            PAGES[:2],
            "a.wet, record 3: the WARC or WET file is cut short or damaged",
        )


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (WET.replace(b"Length: 29", b"Length: 20"), "record 2: .*damaged"),
        (WET + record("conversion", b"caf\xe9"), "record 4: byte 4 is not UTF-8"),
        (WET + record("conversion", b"a" * 2000), "record 4: the document is larger"),
        (WET + b"WARC/1.0\r\nWARC-Type: " + b"a" * 3_000_000, "record 4: .*damaged"),
    ],
    ids=["length", "latin-1", "large", "endless header"],
)
def test_a_bad_wet_record_is_named(tmp_path, content, problem):
    with pytest.raises(Mistake, match=problem):
        read(save(tmp_path / "a.wet", content), max_document_mb=0.001)


def test_the_pages_after_one_that_is_too_large_are_read(tmp_path):
    path = save(tmp_path / "a.wet", record("conversion", b"a" * 3_000_000) + WET)
    assert read(path, max_document_mb=1, max_bad_records=1)[0] == PAGES
