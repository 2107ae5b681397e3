import json
import random
import subprocess
import sys

import pytest

from jobs.contract import filters
from jobs.contract.curate_settings import CurateSettings
from jobs.contract.curation import BenchmarkRequest
from jobs.contract.errors import Mistake
from jobs.contract.filters import Document, build_filters, register_filter
from jobs.data.curation.benchmarks import index_benchmarks
from tasks.runtime.job_code import code_archive
from tests.data.curation.support import PROSE, Curated, index
from tests.data.support import save

WORDS = PROSE.replace(",", "").replace(".", "").split()
LINES = [" ".join(WORDS[at : at + 8]) for at in range(0, len(WORDS), 8)]
BROKEN = {
    "": PROSE,
    "too few words": " ".join(WORDS[:49]),
    "too many words": "word " * 100_001,
    "mean word length": " ".join(word * 3 for word in WORDS),
    "hash symbols": PROSE + " #tag" * 12,
    "ellipses": PROSE + " so... on" * 14,
    "bullet lines": "\n".join(f"  • {line}" for line in LINES),
    "lines that end in an ellipsis": "… \n".join(LINES[:5]) + "\n".join(LINES[4:]),
    "words without letters": PROSE + "".join(f" {number}" for number in range(100, 120)),
    "stop words": " ".join(word + "s" for word in WORDS),
    "repeated paragraphs": PROSE + "\n\nRead more" * 3,
    "repeated lines": PROSE + "\nRead more" * 3,
    "top 2-gram": PROSE + " ".join(f" wonderful offers {word}" for word in WORDS[:9]),
    "repeated 5-grams": PROSE + " " + " ".join(WORDS[20:45]),
}


def gopher(texts, which="gopher"):
    return build_filters([which], {})(list(map(Document, texts)))


def test_each_of_gophers_rules_removes_its_own_text_in_any_company():
    expected = [rule and f"gopher: {rule}" for rule in BROKEN]
    texts = [text.encode() for text in BROKEN.values()]
    assert gopher(texts) == expected
    assert [gopher([text])[0] for text in texts] == expected
    assert gopher(texts[-4:], "gopher_quality") == [""] * 4
    assert gopher(texts[:2], "gopher_repetition") == [""] * 2


def test_a_verdict_never_depends_on_the_neighbours():
    chance, marks = random.Random(0), [*" \n\n.,-'#(…•’日é", "...", " the ", " of ", PROSE]  # noqa: RUF001
    texts = ["".join(chance.choices(marks, k=chance.choice([1, 2, 5, 30]))).encode() for _ in range(150)]
    for which in ("gopher_quality", "gopher_repetition"):
        assert gopher(texts, which) == [gopher([text], which)[0] for text in texts]


def test_a_filter_that_registers_itself_can_be_named_and_is_applied(tmp_path, monkeypatch):
    monkeypatch.setattr(filters, "_registry", list(filters._registry))
    with pytest.raises(ValueError, match="is not one of fineweb, gopher, "):
        CurateSettings(filters=["no_shouting"])

    @register_filter("no_shouting")
    def no_shouting(name, files):
        return lambda documents: ["shouting" if each.text.isupper() else "" for each in documents]

    found = Curated(tmp_path, ["quiet", "LOUD"], filters=["no_shouting"])
    assert (found.dropped, found.scanned[0]["rules"]) == ([[1]], {"filtered": {"shouting": 1}})


def test_filters_are_found_in_the_jobs_archive_without_numpy(tmp_path):
    program = (
        "import sys; sys.modules['numpy'] = None; sys.path.insert(0, sys.argv[1]);"
        "from jobs.contract import curate_settings as module;"
        "print(module.__file__, module.CurateSettings(filters='gopher,length:1-').filters)"
    )
    archive = save(tmp_path / "jobs.zip", code_archive())
    shown = subprocess.check_output([sys.executable, "-c", program, archive], text=True)
    assert shown == f"{archive}/jobs/contract/curate_settings.py ['gopher', 'length:1-']\n"


def test_length_and_a_users_function_filter_before_duplicates_are_sought(tmp_path):
    files = {"/a/keep.py": "import re\ndef keep(text):\n    return not re.match('[A-Z]+$', text)\n"}
    texts = ["ab", "ééé", "ABCD", "abcd", "abcde", "abcd"]
    found = Curated(tmp_path, texts, filters=["length:3-4", "/a/keep.py:keep"], filter_files=files)
    assert found.dropped == [[0, 2, 4, 5]]
    assert found.scanned[0]["rules"] == {"filtered": {"length:3-4": 2, "keep.py:keep": 1}}


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def keep(text):\n    len(text) > 3", "must return True or False, and gave None"),
        ("def keep(text):\n    return 1 / 0", "failed on the text 'a' in line 2: ZeroDivisionError"),
        ("import absent_module", "can't be loaded in line 1: ModuleNotFoundError"),
    ],
)
def test_a_users_function_that_goes_wrong_is_named(tmp_path, source, problem):
    with pytest.raises(Mistake, match=f"keep.py:keep {problem}"):
        Curated(tmp_path, ["a"], filters=["keep.py:keep"], filter_files={"keep.py": source})
    assert not list(tmp_path.glob("signatures/*"))


@pytest.mark.parametrize("name", ["b.jsonl", "b.txt", "b.csv"])
def test_thirteen_shared_words_contaminate_and_twelve_do_not(tmp_path, name):
    contents = {
        "b.jsonl": json.dumps({"id": 1, "item": {"choices": [PROSE]}}),
        "b.csv": f'id,question\n1,"{PROSE}"',
    }
    benchmarks = index(tmp_path, save(tmp_path / name, contents.get(name, PROSE).encode()))
    twelve, thirteen = " ".join(WORDS[3:15]), " ".join(WORDS[3:16])
    texts = [f"So {twelve} x", f"So: “{thirteen.upper().replace(' ', ' - ')}”!", twelve, WORDS[15], thirteen]
    found = Curated(tmp_path, texts, benchmarks=benchmarks, dedup="none")
    assert (found.dropped, found.scanned[0]["rules"]) == ([[1, 4]], {"contaminated": {name: 2}})


def test_short_fields_and_lettered_quizzes_are_found_and_shorter_items_are_counted(tmp_path):
    question, choices = "Which bird sings at night?", ["the owl", "the lark", "the robin", "the wren"]
    items = [
        {"question": " ".join(WORDS[:8]), "answer": "yes"},
        {"question": question, "choices": choices},
        {"question": "What is two and two?", "answer": "four"},
    ]
    path = save(tmp_path / "b.jsonl", "\n".join(map(json.dumps, items)).encode())
    benchmarks = index(tmp_path, path)
    quiz = "".join(f"\n{letter}) {each}" for letter, each in zip("ABCD", choices, strict=True))
    texts = [
        f"So: {' '.join(WORDS[:8])}? No.",
        " ".join(WORDS[:7]),
        f"3. {question}{quiz}",
        "What is two and two?",
    ]
    assert Curated(tmp_path, texts, benchmarks=benchmarks, dedup="none").dropped == [[0, 2]]
    assert benchmarks.too_short == [1]


def test_a_benchmark_that_could_match_nothing_is_refused(tmp_path):
    with pytest.raises(Mistake, match=r"no text in b\.txt has 8 words"):
        index(tmp_path, save(tmp_path / "b.txt", b"Too short."))


@pytest.mark.slow
def test_a_harness_task_gives_the_records_that_it_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "quiz.jsonl", json.dumps({"question": PROSE, "answer": "yes"}).encode())
    task = {"task": "quiz", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood"}
    task |= {"dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}, "cache_dir": str(tmp_path / "cache")}}
    save(
        tmp_path / "quiz.yaml",
        json.dumps(task | {"doc_to_text": "question", "doc_to_target": "answer"}).encode(),
    )
    request = BenchmarkRequest(
        files=[], tasks=["quiz"], task_dir=str(tmp_path), path=str(tmp_path / "ngrams")
    )
    assert Curated(tmp_path, ["clean", PROSE[:150]], benchmarks=index_benchmarks(request)).dropped == [[1]]
