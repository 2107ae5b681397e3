"""tar, CSV, JSON arrays, raw WARC and nested fields give the documents that clean JSONL does."""

import csv
import gzip
import io
import json
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.contract.shards import Input
from jobs.data import json_rows
from jobs.data.chat.records import read_chat
from jobs.data.documents import Reader
from tests.data.support import jsonl, read, save
from tests.data.test_containers import PACKINGS, PAGES, record, written

TEXTS = [*PAGES, 'Ünï, "quoted"; 日本語 🙂\tand a tab', "=1+1"]


def tarred(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def table(delimiter=",", ending="\r\n", **options):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=ending, **options)
    writer.writerows([("id", "text"), *enumerate(TEXTS)])
    return text.getvalue()


def subsets(path, cores=1, **settings):
    reader = Reader([Input(path=str(path), label=path.name)], ReadingSettings(**settings), cores=cores)
    return [name for batch in reader.batches() for name in batch.subsets]


RECORDS = [{"text": text} for text in TEXTS]
SAVED = {
    "a.csv": table().encode(),
    "excel.csv": table(";").encode("utf-8-sig") + b";\r\n;\r\n",
    "sep.csv": b"sep=|\r\n" + table("|").encode(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).encode(),
    "crlf.csv": table(ending="\n").replace("\n", "\r\n").encode().rstrip(),
    "mac.csv": table(ending="\r", quoting=csv.QUOTE_NONNUMERIC).encode(),
    "unicode.txt": table("\t").encode("utf-16"),
    "a.tsv": table("\t", "\n").encode(),
    "a.json": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False)
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "wide.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"),
    "strings.json": json.dumps(TEXTS, indent=1).encode(),
    "a.tar": tarred(
        {
            "PAR1.txt": TEXTS[0].encode(),
            "./._b": b"\0",
            "README": b"x",
            "b/c.gz": gzip.compress(jsonl(TEXTS[1:])),
        }
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_documents(tmp_path, name):
    for pack in PACKINGS.values():
        texts, irregular = read(save(tmp_path / name, pack(SAVED[name])))
        assert (texts, irregular.bad) == (TEXTS, 0)


def test_a_table_that_was_typed_by_hand(tmp_path):
    content = b'ID, Text\n1, "One, two"\n  \n2, Three\n'
    assert read(save(tmp_path / "a.csv", content))[0] == ["One, two", "Three"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("column", ["price, net", "two\nlines", "user's 'own' name", 'the "best" one'])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_punctuation_in_names_and_texts_is_not_taken_for_the_delimiter(tmp_path, delimiter, column, quoting):
    texts = ["He said, 'no', and; 'yes'; or|'maybe'|", " a space, first", *TEXTS]
    writer = csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([(column, "text"), *enumerate(texts)])
    assert read(save(tmp_path / "a.csv", content.getvalue().encode()))[0] == texts


def test_a_table_of_one_column_is_known_by_its_name(tmp_path):
    assert read(save(tmp_path / "a.csv", b'text\n"One, two"\nThree\n'))[0] == ["One, two", "Three"]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "row 3: it has 3 cells"),
        ("a.csv", b'id,text\n1,a\n2,"cut\nshort', "row 3: the quoting is broken"),
        ("a.csv", b"id,text\n1,a\n2,caf\xe9\n", "row 3: byte 6 is not UTF-8"),
        ("a.csv", b"Report,\n,\nid,text\n1,a\n", "first row must name the columns, with no title"),
        ("a.csv", b"id,text\n1,a\0\n", "it has NUL bytes"),
        ("a.csv", b"id;body\n1;a\n", 'no field "text".*"id", "body"'),
        ("a.txt", "é, some text".encode("utf-16-be"), "UTF-16 with no byte order mark"),
        ("a.txt", "Some text".encode("utf-32") + b"\xff" * 4, "begins as UTF-32, but isn't"),
        ("a.json", b'[{"text": "a"}, {"text": "b"', "element 2: .*cut short"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "element 3: .*cut short"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "element 2: something follows"),
        ("a.json", b'[{"text": "a"}, {"text": "caf\xe9"}]', "element 2: it is not UTF-8"),
        ("a.json", b'[{"text": "a"}, {"text": "' + b"b" * 3_000_000, "element 2: the document is larger"),
        ("a.json", b"[[1, 2], [3]]", "element 1: this is not a JSON object"),
        ("a.jsonl", b'{"doc": {"body": "a"}}', 'no field "text".*"doc.body"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named(tmp_path, name, content, problem):
    with pytest.raises(Mistake, match=problem):
        read(save(tmp_path / name, content), max_document_mb=1)


@pytest.mark.parametrize("width", [2, 4])
def test_token_ids_are_not_taken_for_wide_text(tmp_path, width):
    content = b"".join(token.to_bytes(width, "little") for token in [65, 66, *range(20_000, 21_000)])
    with pytest.raises(Mistake, match=r"its \.idx is missing"):
        read(save(tmp_path / "a.bin", content), max_bad_records=9)


def chats_in(path):
    inputs, settings = [Input(path=str(path), label=path.name)], ReadingSettings(format="chat")
    reader = Reader(inputs, settings, lambda record: json.dumps(read_chat(record).messages))
    chats = [json.loads(text) for batch in reader.batches() for text in batch.texts]
    return [[(message["role"], message["content"]) for message in chat] for chat in chats]


def test_a_spreadsheet_of_chats_has_its_headers_in_any_case(tmp_path):
    path = save(tmp_path / "a.csv", b"ID,Prompt,COMPLETION\n1,2+2?,4\n")
    assert chats_in(path) == [[("user", "2+2?"), ("assistant", "4")]]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"prompt,completion\n2+2?,4\n3+3?,\n", 'row 3: its "completion" is empty'),
        (b"prompt,completion\n ,4\n", 'row 2: its "prompt" is empty'),
        (b"prompt,answer\n2+2?,4\n", 'no column "completion"'),
        (b"Report,\nprompt,completion\n2+2?,4\n", 'no column "prompt".*no title above it'),
    ],
)
def test_a_spreadsheet_of_chats_with_a_gap_is_not_learnt(tmp_path, content, problem):
    with pytest.raises(Mistake, match=problem):
        chats_in(save(tmp_path / "a.csv", content))


@pytest.mark.parametrize("role", ["Assistant", " assistant ", "ASSISTANT:", "assistant.", "\uff41ssistant"])
def test_a_role_is_known_however_it_is_typed(tmp_path, role):
    roles = ["System", "User", "Observation", "Narrator", role]
    record = {"messages": [{"role": each, "content": "A"} for each in roles]}
    [chat] = chats_in(save(tmp_path / "a.jsonl", json.dumps(record).encode()))
    assert chat == [(each, "A") for each in ("system", "user", "tool", "Narrator", "assistant")]


def test_a_tar_archive_that_is_cut_anywhere_is_a_bad_record(tmp_path):
    whole = tarred({"a.txt": b"one " * 200, "b.txt": b"two"})
    for size in [*range(300, 2560, 97), 512, 1536, 2048, 2560]:
        with pytest.raises(Mistake, match=r"cut short|damaged"):
            read(save(tmp_path / "a.tar", whole[:size]))


def test_an_array_larger_than_a_read_is_whole(tmp_path):
    texts = ["é" * 700_001, *map(str, range(100_000)), "🙂" * 600_000]
    content = json.dumps([{"text": text} for text in texts], ensure_ascii=False).encode()
    assert read(save(tmp_path / "a.json", content))[0] == texts


def test_nested_fields_and_a_chosen_subset_field(tmp_path):
    records = [
        {"doc": {"body": text}, "meta": {"set": name}} for text, name in zip(PAGES, "abb", strict=True)
    ]
    files = {
        "a.jsonl": "\n".join(map(json.dumps, records)).encode(),
        "a.json": json.dumps(records).encode(),
        "a.parquet": written(lambda file: pq.write_table(pa.Table.from_pylist(records), file)),
        "a.csv": b"doc.body,meta.set\n"
        + "".join(f'"{t}",{n}\n' for t, n in zip(PAGES, "abb", strict=True)).encode(),
    }
    for name, content in files.items():
        path, fields = save(tmp_path / name, content), {"text_field": "doc.body", "subset_field": "meta.set"}
        assert (read(path, **fields)[0], subsets(path, **fields)) == (PAGES, list("abb"))
        assert read(path, **fields, exclude_subsets="a")[0] == PAGES[1:]


def test_a_raw_warc_file_gives_the_main_text_of_its_pages(tmp_path):
    def response(body, *headers, status="200 OK"):
        head = "\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode()
        return record("response", head + body, "application/http; msgtype=response")

    page = (
        "<html><body><nav><a href='/'>Home</a></nav><script>x()</script><main><p>{}</p></main></body></html>"
    )
    packed = gzip.compress(page.format(PAGES[2]).encode())
    content = [
        record("warcinfo", b"a: b"),
        record("request", b"GET / HTTP/1.1\r\n\r\n", "application/http; msgtype=request"),
        response(
            page.format("Un café &amp; un thé.").encode("latin-1"),
            "Content-Type: text/html; charset=ISO-8859-1",
        ),
        response(b"<html>Not found</html>", "Content-Type: text/html", status="404 Not Found"),
        response(b"\x89PNG", "Content-Type: image/png"),
        response(
            b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed),
            "Transfer-Encoding: chunked",
            "Content-Encoding: gzip",
        ),
        record("metadata", b"a: b", "application/warc-fields"),
    ]
    texts, irregular = read(save(tmp_path / "a.warc.gz", b"".join(map(gzip.compress, content))))
    assert (texts, irregular.empty) == (["Un café & un thé.", PAGES[2]], 2)


ODD_LINES = [
    b"",
    b'{"text": null}',
    b'{"text": ""}',
    b'{"text": 5}',
    b'{"other": "a"}',
    b'{"text": "a", "text": "b"}',
    b'{"text": "a"}{"text": "b"}',
    b'{"text":\n"a"}',
    b'{"text": "\\ud800"}',
    b'{"text": "\\udc00"}',
    b'{"text": "a\\u0000b \\ud83d\\ude42"}',
    b'{"text": "a", "x": "\xff"}',
    b'{"text": "a", "x": NaN}',
    b'{"text": "a\tb"}',
    b'{"text": "a", "meta": null}',
    b'{"text": "a", "meta": "b"}',
    b'{"text": "a", "meta": {"pile_set_name": 5}}',
    b'{"text": "a", "meta": {"pile_set_name": "out"}}',
    b'{"text": "a", "meta.pile_set_name": "out"}',
    b'\xef\xbb\xbf{"text": "a"}',
    b'["a"]',
    b"null",
    b'{"text": "a"}\0',
]


@pytest.mark.parametrize("odd", ODD_LINES)
def test_blocks_that_are_parsed_at_once_give_what_single_lines_do(tmp_path, monkeypatch, odd):
    usual = jsonl(random.Random(0).choices(TEXTS, k=20))
    path = save(tmp_path / "a.zst", zstandard.compress(usual + odd + b"\n" + usual))

    monkeypatch.setattr(json_rows, "_WORTH_PYARROW", range(1 << 30))

    def outcome(cores):
        return read(path, cores, max_bad_records=9, exclude_subsets="out"), subsets(
            path, cores, max_bad_records=9
        )

    assert outcome(4) == outcome(1)


@pytest.mark.parametrize("seed", range(4))
def test_many_cores_meet_long_lines_and_a_cut_where_one_does(tmp_path, seed):
    chance = random.Random(seed)
    content = jsonl(str(n) * chance.choice([9, 9, 200_000, 700_000, 1_600_000]) for n in range(14)).rstrip()
    packed = gzip.compress(content, 1)
    for saved in (content, packed, packed[: chance.randrange(len(packed))]):
        path, limits = save(tmp_path / "a", saved), {"max_bad_records": 99, "max_document_mb": 1.5}
        (many, odd), (one, usual) = (read(path, cores, **limits) for cores in (4, 1))
        # Not the count: a line that is both too long and cut may be found out for one of these or both.
        assert (many, odd.first_bad) == (one, usual.first_bad)


def test_an_ordinary_block_is_parsed_at_once_and_later_lines_keep_their_numbers(tmp_path):
    content = jsonl(TEXTS * 10_000)
    [(number, batch, _), *_] = json_rows.json_lines(
        io.BufferedReader(io.BytesIO(content)), ReadingSettings(), 4
    )
    assert batch.texts == [text.encode() for text in TEXTS * 10_000][:number]
    with pytest.raises(Mistake, match="line 50001"):
        read(save(tmp_path / "a.jsonl", content + b"{\n"), cores=4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"id,text,score (1=bad; 5=good)\n0,a b,1\n1,c,5\n"),
        ("a.csv", b"id,text,source,tags|labels\n0,a b,x,y\n1,c,x,y|z\n"),
        ("a.csv", b"text;price, net, in euros\na b;1,5\nc;2\n"),
        ("a.tsv", b"text\tlabels: 'a', 'b', 'c'\na b\ta\nc\tb\n"),
        ("a.csv", b'id,lang, text\n0,en, "a b"\n1,en, c\n'),
        ("a.csv", "id,text\r\n0,a b\r\n1,c\r\n".encode("utf-16-le")),
        ("a.tsv", "id\ttext\n0\ta b\n1\tc\n".encode("utf-16-be")),
    ],
)
def test_a_table_is_read_whatever_its_other_columns_are_called(tmp_path, name, content):
    assert read(save(tmp_path / name, content))[0] == ["a b", "c"]


def test_a_table_with_no_ending_is_not_taken_for_one_document(tmp_path):
    content = "id,text,tags|labels\n" + "".join(f"{n},row {n},x\n" for n in range(6))
    assert read(save(tmp_path / "reviews", content.encode()))[0] == [f"row {n}" for n in range(6)]
