"""Languages, FineWeb's rules, blocked domains, and the guard against filters that empty a corpus."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from warcio.warcwriter import WARCWriter

from benchmarks import curation_jobs
from jobs.contract.curate_settings import CurateSettings
from jobs.contract.curation import Scanned
from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.contract.filters import Document, build_filters, registration_of
from jobs.contract.languages import LANGUAGES
from jobs.contract.shards import Input
from jobs.data.curation.domains import Blocklist
from jobs.data.curation.fasttext_model import FastTextModel
from jobs.data.curation.filters.language import model_file
from tasks.data.curation_checks import refuse_emptying
from tests.data.curation.support import ENGLISH, GERMAN, Curated, launch
from tests.data.support import save

CHINESE = "\n".join(
    [
        "这座港口小镇醒得很早。渡船六点出发，带着邮件和要过海办事的人。",  # noqa: RUF001
        "渔民们沿着堤岸修补渔网。到了中午，市场上的面包差不多卖完了。",  # noqa: RUF001
        "孩子们放学以后穿过狭窄的小巷跑回家。傍晚船只满载而归，灯一盏一盏地亮起来。",  # noqa: RUF001
    ]
)
FRENCH = "Le petit port se réveille tôt, et le bac part à six heures avec le courrier et les voyageurs."
LINES = [f"{each}." for each in ENGLISH.removesuffix(".").split(". ")]
PAGE = "\n".join(LINES)


def rules(filters, *texts):
    return build_filters(CurateSettings(filters=filters).filters, {})([Document(t.encode()) for t in texts])


def test_the_named_languages_pass_the_rules_for_english_wherever_the_filter_stands():
    texts = ENGLISH, GERMAN, CHINESE, FRENCH, "12 34 56"
    wanted = ["", "", "", "language: fr"]
    assert rules(["language:en,de,zh", "gopher", "fineweb"], *texts)[:4] == wanted
    assert rules(["gopher", "fineweb", "language:en,de,zh"], *texts)[:4] == wanted
    assert rules(["gopher"], GERMAN, CHINESE) == ["gopher: stop words", "gopher: too few words"]
    assert rules(["language:en"], *texts)[4].startswith("language: ")


def test_a_page_is_judged_by_all_of_its_text_and_may_be_in_two_of_the_languages():
    assert rules(["language:de"], ENGLISH + GERMAN * 20, GERMAN + ENGLISH * 20) == ["", "language: en"]
    assert rules(["language:en,de"], ENGLISH * 3 + GERMAN * 2) == [""]


def test_capitals_and_windows_line_ends_change_no_verdict():
    assert rules(["language:en"], ENGLISH.upper()) == [""]
    assert rules(["gopher", "fineweb"], PAGE.replace("\n", "\r\n\r\n")) == [""]


def test_the_known_codes_are_the_models():
    assert FastTextModel(model_file()).scores(b"a").keys() == LANGUAGES


@pytest.mark.parametrize(
    "written",
    [
        "language:en,no,gopher",
        ["language:en", False, "gopher"],
        [{"language": ["en", False]}, "gopher"],
        [{"language": "en,no"}, "gopher"],
    ],
)
def test_languages_are_read_as_yaml_and_the_command_line_give_them(written):
    assert CurateSettings(filters=written).filters == ["language:en,no", "gopher"]


@pytest.mark.parametrize(
    ("filters", "problem"),
    [
        (["language:english"], 'Did you mean "en"'),
        (["language:"], "not the code of a language"),
        (["language:en", "language:de"], "Name all in one"),
    ],
)
def test_a_language_filter_that_could_keep_nothing_is_refused(filters, problem):
    with pytest.raises(ValueError, match=problem):
        CurateSettings(filters=filters)


def test_each_of_finewebs_rules_removes_its_own_text():
    broken = {
        "": PAGE,
        "c4: lorem ipsum": f"{PAGE}\nLorem Ipsum dolor sit.",
        "c4: curly bracket": f"{PAGE}\nif (x) {{ go",
        "c4: too few sentences": "\n".join(LINES[:4]),
        "fineweb: lines without punctuation": PAGE.replace(".", ""),
        "fineweb: short lines": PAGE + "".join(f"\nItem number {n}." for n in range(20)),
        "fineweb: repeated lines": f"{PAGE}\n{LINES[0]}",
        "fineweb: a list": "\n".join(
            f"extraordinarily uncharacteristic item{n}" + "." * (n < 8) for n in range(50)
        ),
    }
    assert rules(["fineweb"], *broken.values(), " \n") == [*broken, "c4: too few sentences"]


def test_lines_that_c4_removes_are_gone_for_later_filters_and_for_tokenizing():
    junk = [
        "Home",
        "Please enable JavaScript to go on.",
        "We use cookies here.",
        f"a b {'x' * 1001}",
        "",
        "{",
    ]
    page = "\r\n".join([*junk, LINES[0] + "[12]", *LINES[1:]])
    document = Document(page.encode())
    assert build_filters(["fineweb", f"length:-{len(PAGE)}"], {})([document]) == [""]
    assert document.text == registration_of("fineweb").clean(page.encode()) == PAGE.encode()


def judge(folder, texts, filters, most=0.95):
    refuse_emptying(most, [Scanned(**each) for each in Curated(folder, texts, filters=filters).scanned])


def test_filters_that_empty_a_corpus_or_a_language_stop_with_examples(tmp_path):
    with pytest.raises(
        Mistake, match=r"(?s)20 of 30 documents lack English stop words.*Hafenstadt.*language:de"
    ):
        judge(tmp_path, [GERMAN] * 20 + [ENGLISH] * 10, ["gopher"])
    with pytest.raises(Mistake, match=r"(?s)remove 30 of 30 documents.*too few words.*港口"):
        judge(tmp_path, [CHINESE] * 30, ["gopher"])
    with pytest.raises(Mistake, match='remove 20 of 20 documents in "zh"'):
        judge(tmp_path, [CHINESE] * 20 + [ENGLISH] * 20, ["language:en,zh", "length:200-"])
    judge(tmp_path, [GERMAN] * 20 + [ENGLISH] * 10, ["language:en,de", "gopher"])
    judge(tmp_path, [CHINESE] * 30, ["gopher"], most=1)


URLS = {
    "https://spam.example/a": True,
    "http://user@WWW.Spam.Example:8080/": True,
    "a.b.spam.example.": True,
    "https://bücher.example/x": True,
    "https://notspam.example/": False,
    "https://spam.example.org/": False,
    "https://good.example/?from=spam.example": False,
    "http://spam.example?u=a@b.org": True,
    "": False,
}


@pytest.mark.parametrize(
    "content",
    [
        b"spam.example\nxn--bcher-kva.example",
        "rank,domain\n1,spam.example\n2,bücher.example".encode(),
        "::1 localhost\n||spam.example^$third-party\ngood.example##.ad\nwww.bücher.example,www.org".encode(),
        "# A list\r\n\r\nSPAM.example \r\nhttps://bücher.example/\r\n".encode("utf-16"),
        "\ufeff0.0.0.0 spam.example # ads\n||bücher.example^\n".encode(),
        gzip.compress('domain,why\n"*.spam.example",ads\nbücher.example,\n'.encode()),
    ],
)
def test_a_list_blocks_its_domains_and_their_subdomains_however_it_is_saved(tmp_path, content):
    blocklist = Blocklist([], [Input(path=str(save(tmp_path / "list", content)), label="list")])
    assert blocklist(list(URLS)) == list(URLS.values())


def test_a_single_page_in_the_list_is_refused_and_not_taken_for_its_domain(tmp_path):
    with pytest.raises(Mistake, match="list, line 2"):
        Blocklist([], [Input(path=str(save(tmp_path / "l", b"a.example\nb.example/page")), label="list")])


def test_addresses_are_read_from_every_format(tmp_path):
    records = [{"text": "blocked", "url": "http://spam.example"}, {"text": "kept", "url": "http://a.example"}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    writer = WARCWriter(archive := io.BytesIO())
    for each in records:
        payload = io.BytesIO(each["text"].encode())
        writer.write_record(
            writer.create_warc_record(each["url"], "conversion", payload, warc_content_type="text/plain")
        )
    nested = ({"text": each["text"], "metadata": {"url": each["url"]}} for each in records)
    files = [
        tmp_path / "a.parquet",
        save(tmp_path / "a.wet.gz", archive.getvalue()),
        save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, nested)).encode()),
        save(tmp_path / "a.csv", b"url,text\nspam.example,blocked\na.example,kept"),
    ]
    more = {"reading": ReadingSettings(url_field="url"), "domains": ["spam.example"]}
    scanned = curation_jobs.scan(launch, files, tmp_path, CurateSettings(), **more)
    assert [[example["text"] for example in each["examples"]] for each in scanned] == [["blocked"]] * 4
