import random
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash

from benchmarks import curation_jobs
from benchmarks.planted_pairs import planted
from jobs.contract.curate_settings import CurateSettings
from jobs.data.curation import scan, signing
from jobs.data.curation.words import folded, words
from tests.data import interrupted
from tests.data.curation.support import PROGRAMS, PROSE, Curated, launch
from tests.data.support import jsonl, save

NEAR = PROSE.replace("another.", "the other.")


def test_the_first_copy_is_kept_across_shards_whatever_the_case_or_spacing(tmp_path):
    loud = "\u00a0" + PROSE.upper().replace(" ", " \r\n\t")
    shards = (["Straße É", PROSE, loud], [], [NEAR, "other", "STRASSE\u3000é", PROSE])
    for ranges in (0, 1, 3):
        found = Curated(tmp_path / f"it's [{ranges}]", *shards, ranges=ranges)
        assert (found.dropped, found.exact, found.near) == ([[2], [], [0, 2, 3]], 3, 1)
    [near] = [each for each in found.confirmed[2]["examples"] if each["reason"] == "near"]
    assert (near["original"], near["text"]) == ((0, 1), NEAR[:160])
    assert Curated(tmp_path / "exact", *shards, dedup="exact").dropped == [[2], [], [2, 3]]
    assert Curated(tmp_path / "none", *shards, dedup="none").dropped == [[], [], []]


@pytest.mark.parametrize(("low", "high", "least", "most"), [(0.9, 0.93, 990, 1000), (0.4, 0.5, 0, 1)])
def test_planted_pairs_are_told_by_their_similarity(tmp_path, low, high, least, most):
    chance = random.Random(0)
    firsts, seconds = zip(*(planted(chance, low, high, (14, 30, 100, 250)) for _ in range(1000)), strict=True)
    found = Curated(tmp_path, firsts, seconds)
    assert found.dropped[0] == []
    assert least <= len(found.dropped[1]) <= most


def test_short_texts_are_not_matched(tmp_path):
    texts = [f"{start} {number}" for start in ("", "item", "a b c d", "a b c d e") for number in range(500)]
    assert Curated(tmp_path, [*texts, "a + b", "a - b", "!", "?", "🙂", "🙃", "ab", "a b", " "]).dropped == [
        []
    ]


@pytest.mark.parametrize(
    "letters", [range(0x4E00, 0x4F00), range(0x3041, 0x3097), range(0x0E01, 0x0E2F)], ids=str
)
def test_scripts_without_spaces_are_matched_only_where_they_are_alike(tmp_path, letters):
    chance = random.Random(0)
    texts = ["".join(map(chr, chance.choices(letters, k=chance.choice([6, 20, 900])))) for _ in range(300)]
    edited = [text[:400] + chr(letters[0]) + text[400:] for text in texts if len(text) == 900]
    assert Curated(tmp_path, texts, edited).dropped == [[], list(range(len(edited)))]


def test_words_hash_alike_exactly_where_they_are_alike():
    chance = random.Random(0)
    spelt = ["".join(chance.choices("aé\x01", k=chance.choice([1, 7, 8, 9, 17, 40]))) for _ in range(3000)]
    spelt += ["a" * 8 + "b" * 8 + "c" * 8, "a" * 8 + "c" * 8 + "b" * 8]
    hashes = words(folded([" ".join(spelt[:1000]).encode(), "\n".join(spelt[1000:]).encode()]))
    assert hashes.counts.tolist() == [1000, 2002]
    assert (
        len(set(spelt))
        == len(set(hashes.values.tolist()))
        == len(set(zip(spelt, hashes.values, strict=True)))
    )


def test_stored_signatures_keep_their_meaning(tmp_path):
    """If this changes, so must `tasks.data.curation.VERSION`."""
    Curated(tmp_path, [PROSE, "Five words are just enough", "日本語のテキストです"])
    assert (
        xxhash.xxh3_64_hexdigest((tmp_path / "signatures/00000.signatures").read_bytes())
        == "a46698065a96b825"
    )


def test_a_long_text_of_few_ngrams_is_signed_like_a_short_one(tmp_path):
    assert Curated(tmp_path, ["la di da " * 3, "la di da " * 600_000, "la di " * 9]).dropped == [[1]]


def test_a_long_document_is_signed_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_BATCH_BYTES", 5000)
    monkeypatch.setattr(signing, "_PIECE_BYTES", 5000)
    one, other = planted(random.Random(0), 0.95, 0.99, (9000,))
    found = Curated(tmp_path, ["short", one, "shifted " + other, one, one[:20_000]])
    assert (found.dropped, found.exact) == ([[2, 3]], 1)


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_kill_at_any_step_gives_the_same_result_as_none(tmp_path, program):
    requests, settings = {}, CurateSettings(filters="length:9-")

    def keeping(module, request, count):
        requests[module] = request
        return launch(module, request, count)

    files = [save(tmp_path / "a.jsonl", jsonl([PROSE, "short", NEAR, PROSE]))]
    curation_jobs.join(
        keeping, files, tmp_path, settings, curation_jobs.scan(keeping, files, tmp_path, settings), ranges=1
    )
    request = requests[program]
    whole = {path.name: path.read_bytes() for path in Path(request.folder).iterdir()}
    save(
        tmp_path / "settings.json",
        request.model_copy(update={"folder": "FOLDER/out"}).model_dump_json().encode(),
    )
    argv = [sys.executable, "-P", interrupted.__file__, f"jobs.data.curation.{program}", "kill"]
    subprocess.run(argv, cwd=tmp_path, capture_output=True, check=True)
    tries = list(tmp_path.glob("[0-9]*"))
    assert len(tries) >= 6
    for folder in tries:
        if not (folder / "records/0.json").exists():
            launch(program, request.model_copy(update={"folder": str(folder / "out")}), 1)
        assert {path.name: path.read_bytes() for path in (folder / "out").iterdir()} == whole
