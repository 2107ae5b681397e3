import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zstandard

from blocks.local_files import LocalFiles
from jobs.contract.data import SHOWN, DataSettings
from jobs.contract.errors import Mistake
from jobs.data.indexed import write_indexed
from tasks.data.identity import data_identity
from tests.data.stage_support import DIRECT, Prepared
from tests.data.support import TEXTS, assert_holds, jsonl, right_ids, save, shard, small_tokenizer

CACHED = ["cached"] * 3


def assert_tokens(prepared, texts):
    assert_holds(prepared.corpus.prefixes, right_ids(small_tokenizer(), texts))


@pytest.mark.slow
def test_the_sample_is_prepared_once_for_all_runs(tmp_path):
    first = Prepared(tmp_path)
    corpus = first.corpus
    assert first.statuses == ["done"] * 3
    assert (corpus.vocab_size, len(corpus.prefixes)) == (2048, 2)
    assert first.stages["tokenize"].outputs == {
        key: getattr(corpus, key) for key in ("prefixes", "documents", "tokens")
    }
    archives = sorted(tmp_path.glob("runs/data/downloads/*/*/0?.jsonl.zst"))
    texts = [
        json.loads(line)["text"]
        for path in archives
        for line in zstandard.decompress(path.read_bytes()).splitlines()
    ]
    assert len(set(texts)) == len(texts) == corpus.documents
    assert_holds(corpus.prefixes, right_ids(Path(corpus.tokenizer_dir, "tokenizer.json").read_text(), texts))
    assert [row["pile_set_name"] for row in first.tables["tokens-by-subset"]] == [
        "Python docs",
        "Python source",
    ]
    assert [row["tokens"] for row in first.tables["tokens-by-shard"]] == corpus.shard_tokens
    assert first.stages["tokenize"].headlines == {
        "data": f"{corpus.tokens:,} tokens in {len(texts):,} documents"
    }
    for intermediates in ("downloads", "texts"):
        shutil.rmtree(tmp_path / "runs/data" / intermediates)
    second = Prepared(tmp_path, name="other")
    assert (second.statuses, second.corpus) == (CACHED, corpus)
    assert Prepared(tmp_path, ["export"]).corpus == corpus


@pytest.mark.slow
def test_the_pile_from_a_mirror_stays_finished_and_grows(tmp_path, site, tokenizer_dir):
    site.files = {f"train/{n:02d}.jsonl.zst": shard([f"shard {n}", *TEXTS], f"set {n}") for n in range(4)}
    pile = {
        "source": "pile",
        "mirror": f"{site.url}/train/",
        "tokenizer": str(tokenizer_dir),
        "remove_archives": True,
    }
    with pytest.raises(Mistake, match="Add download, extract to the stages"):
        Prepared(tmp_path, ["tokenize"], shards="0,3", **pile)
    first = Prepared(tmp_path, shards="0,3", **pile)
    assert_tokens(first, ["shard 0", *TEXTS, "shard 3", *TEXTS])
    assert list(tmp_path.glob("runs/data/downloads/**/*.zst")) == []

    site.meddle = lambda request: request.answer(404)
    offline = Prepared(tmp_path, shards="0,3", **pile)
    assert (offline.statuses, offline.corpus) == (CACHED, first.corpus)
    assert data_identity(offline.run) == data_identity(first.run)
    site.requests.clear()
    assert Prepared(tmp_path, ["export"], shards="0,3", **pile).corpus == first.corpus
    assert site.requests == []

    site.meddle = lambda request: False
    shutil.rmtree(tmp_path / "runs/data/texts")
    Path(first.corpus.prefixes[1] + ".bin").unlink()
    mended = Prepared(tmp_path, shards="0,3", **pile)
    assert mended.corpus == first.corpus
    assert [mended.elements(stage) for stage in ("download", "extract", "tokenize")] == [(1,)] * 3

    grown = Prepared(tmp_path, DIRECT, shards="0-1,3", **pile)
    assert (grown.elements("download"), grown.elements("tokenize")) == ((1,), (1,))
    assert_tokens(grown, ["shard 0", *TEXTS, "shard 1", *TEXTS, "shard 3", *TEXTS])
    assert data_identity(grown.run) != data_identity(first.run)


@pytest.mark.slow
def test_a_users_files_are_read_in_place_and_never_removed(tmp_path, tokenizer_dir):
    mine = [
        save(
            tmp_path / "my $(data) [1]/a 'b'.JSONL.ZST", zstandard.compress(jsonl() + jsonl(["x"], "Books3"))
        ),
        save(tmp_path / "my $(data) [1]/b.jsonl", jsonl(["", "two"]) + b"{broken\n"),
        save(tmp_path / "my $(data) [1]/empty.jsonl", b""),
    ]
    data = {
        "source": f"{mine[0].parent}/*",
        "tokenizer": str(tokenizer_dir),
        "exclude_subsets": "Books3,Enron Emails",
    }
    first = Prepared(tmp_path, remove_archives=True, max_bad_records=1, **data)
    assert first.statuses == ["skipped", "done", "done"]
    assert_tokens(first, [*TEXTS, "two"])
    counted = {"empty_documents": 1, "bad_records": 1, "excluded_documents": 1}
    assert counted.items() <= first.stages["tokenize"].outputs.items()
    assert 'No document is in the subset "Enron Emails".' in first.notes
    with pytest.raises(Mistake, match=r'subset "pile-cc"\. Did you mean "Pile-CC"'):
        Prepared(tmp_path, max_bad_records=1, **data | {"exclude_subsets": "pile-cc"})
    assert all(path.exists() for path in mine)
    with pytest.raises(Mistake, match=r"b\.jsonl, line 3"):
        Prepared(tmp_path, **data)

    save(mine[1], jsonl(["mended"]))
    second = Prepared(tmp_path, **data)
    assert second.elements("tokenize") == (1,)
    assert_tokens(second, [*TEXTS, "mended"])

    shutil.rmtree(mine[0].parent)
    shutil.rmtree(tokenizer_dir)
    assert Prepared(tmp_path, **data).corpus == second.corpus
    Path(second.corpus.prefixes[0] + ".idx").unlink()
    shutil.rmtree(tmp_path / "runs/data/texts")
    with pytest.raises(Mistake, match="no file matches"):
        Prepared(tmp_path, **data)


@pytest.mark.slow
def test_a_cut_archive_stops_extraction_with_its_name(tmp_path, tokenizer_dir):
    path = save(tmp_path / "cut.jsonl.zst", shard() + shard()[:-5])
    with pytest.raises(Mistake, match=r"cut\.jsonl\.zst, line 5: the archive is cut short"):
        Prepared(tmp_path, source=str(path), tokenizer=str(tokenizer_dir))
    assert list(tmp_path.glob("runs/data/texts/*/*cut*")) == []
    assert_tokens(
        Prepared(tmp_path, source=str(path), tokenizer=str(tokenizer_dir), max_bad_records=1), TEXTS
    )


@pytest.mark.slow
def test_tokenized_files_are_checked_and_used_as_they_are(tmp_path, tokenizer_dir):
    for name, last in (("good", 7), ("other", 600)):
        with write_indexed(str(tmp_path / name), 50257) as writer:
            writer.add(np.array([1, 2, 0, last, 0]), np.array([3, 2]))
    corpus = Prepared(tmp_path, source=str(tmp_path / "good.bin"), tokenizer=str(tokenizer_dir)).corpus
    assert (corpus.prefixes, corpus.documents, corpus.tokens) == ([str(tmp_path / "good")], 2, 5)
    with pytest.raises(Mistake, match="holds the id 600"):
        Prepared(tmp_path, source=str(tmp_path / "other"), tokenizer=str(tokenizer_dir))


@pytest.mark.slow
def test_a_signed_address_reaches_the_server_and_no_file(tmp_path, site, tokenizer_dir, monkeypatch):
    site.files["a.jsonl.zst"] = shard()
    site.meddle = lambda request: "sig=hunter" not in request.path and request.answer(403)
    data = {"source": f"{site.url}/a.jsonl.zst?sig=${{SIG}}", "tokenizer": str(tokenizer_dir)}
    monkeypatch.setenv("SIGNATURE", "hunter2")
    assert_tokens(Prepared(tmp_path, DIRECT, secrets={"SIG": "env:SIGNATURE"}, **data), TEXTS)
    assert not list(tmp_path.glob("runs/data/texts/*"))
    data["source"] = f"{site.url}/a.jsonl.zst?sig=hunter3"
    assert Prepared(tmp_path, DIRECT, **data).statuses == ["cached", "skipped", "cached"]
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()] == []
    shown = DataSettings(source=["https://me:pw@host/a?sig=1", "a?.jsonl"]).model_dump(context=SHOWN)
    assert shown["source"] == ["https://[secret]@host/a?[secret]", "a?.jsonl"]


@pytest.mark.slow
def test_objects_come_from_s3(tmp_path, tokenizer_dir, s3_endpoint, bucket):
    bucket.put_object(Key="pile/a b.jsonl", Body=jsonl(TEXTS * 2000))
    bucket.put_object(Key="pile/README.md", Body=b"Not data")
    top, data = (
        f"s3://{bucket.name}",
        {"env": {"AWS_ENDPOINT_URL": s3_endpoint}, "tokenizer": str(tokenizer_dir)},
    )
    first = Prepared(tmp_path, DIRECT, source=f"{top}/pile", **data)
    assert_tokens(first, TEXTS * 2000)
    for same in (f"{top}/p*/*.jsonl", f"{top}/pile/a b.jsonl"):
        assert Prepared(tmp_path, DIRECT, source=same, **data).corpus == first.corpus
    with pytest.raises(Mistake, match="no object matches"):
        Prepared(tmp_path, DIRECT, source=f"{top}/absent.jsonl", **data)


def test_synthetic_data_needs_no_job(tmp_path):
    prepared = Prepared(tmp_path, source="synthetic")
    assert prepared.statuses == ["skipped"] * 3
    assert (prepared.corpus.prefixes, prepared.corpus.vocab_size) == ([], 50257)


def test_too_little_disk_is_reported_before_any_job(tmp_path, site, monkeypatch):
    site.meddle = lambda request: request.answer(206, b"x", Content_Range="bytes 0-0/11000000000")
    monkeypatch.setattr(LocalFiles, "free_bytes", lambda self, path: 1_200_000_000_000)
    with pytest.raises(
        Mistake, match=r"1,200.0 GB free.*download 330.0 GB, extract 1,287.0 GB.*\nLeave extract out"
    ):
        Prepared(tmp_path, source="pile", mirror=site.url)
    assert not (tmp_path / "runs/data").exists()


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ({"source": "texts/trian.jsonl"}, r'doesn\'t exist. Did you mean ".*/texts/train.jsonl"'),
        ({"source": "txets/*.jsonl"}, r'no file matches .* Did you mean ".*/texts/\*.jsonl"'),
        ({"source": "pille"}, 'Did you mean "pile"'),
        ({"source": "ftp://host/a"}, "ftp:// isn't known"),
        ({"source": ["sample", "texts"]}, "can't be combined"),
        ({"source": "pile", "shards": "29-30"}, "has only 0-29"),
        ({"source": "texts", "shards": "1"}, "has only 0-0"),
        ({"source": "texts", "tokenizer": "./tokenizr"}, r'Did you mean ".*/tokenizer"'),
        ({"source": "texts", "tokenizer": "texts"}, "holds neither"),
        ({"source": "texts", "tokenizer": "trian"}, 'Did you mean "train"'),
        ({"source": "texts", "tokenizer": "tokenizer", "vocab_size": 300}, "size of a trained tokenizer"),
        ({"source": "texts", "sha256": {"a.zst": "0" * 64}}, "none of the downloads"),
    ],
)
def test_mistakes_are_refused_before_any_job(tmp_path, tokenizer_dir, monkeypatch, data, problem):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "texts/train.jsonl", jsonl())
    with pytest.raises(Mistake, match=problem):
        Prepared(tmp_path, **data)
    assert not (tmp_path / "runs/data").exists()
