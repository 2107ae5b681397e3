"""Once weights have seen data, the same tokens are the same data, and a fork keeps its tokenizer."""

import json
import os
import shutil
from pathlib import Path

import pytest

from blocks.mock.cluster import MockScheduler
from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from jobs.contract.errors import Mistake
from jobs.contract.shards import SECRET_ADDRESSES
from tasks.data.plan import DataPlan
from tasks.lineage.training_state import trained_on
from tasks.runtime.failures import GaveUp
from tasks.settings import RunSettings
from tests.data.stage_support import DIRECT, Prepared
from tests.data.support import assert_holds, jsonl, right_ids, save, shard
from tests.train.samples import small_training

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_in_trainer")]
TEXTS = {name: [f"{name} writes line {n} of the text" for n in range(300)] for name in ("ann", "bob")}


class Lab:
    """Two files of text, and runs from them up to `train`."""

    def __init__(self, folder):
        self.source, self.cluster = folder / "text", MockSettings(workdir=str(folder / "runs"))
        for name, texts in TEXTS.items():
            save(self.source / f"{name}.jsonl", jsonl(texts))

    def run(self, name="run", train=None, **data):
        settings = RunSettings(
            name=name,
            stages=[*DIRECT, "train"],
            retries=0,
            data={"source": str(self.source), "tokenizer": "train", "vocab_size": 300} | data,
            train=small_training(nodes=1, checkpoint_every=2, **(train or {})),
        )
        return run_pipeline(settings, self.cluster)

    def half_train(self):
        script = Path(self.cluster.workdir, "run/script.json")
        save(script, json.dumps([[3, "preempted", [0.01]], [3, "preempted", [0.01]]]).encode())
        with pytest.raises(GaveUp):
            self.run()

    def files_of(self, name):
        return {path: path.read_bytes() for path in Path(self.cluster.workdir, name).rglob("*.json")}


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def touch(lab):
    os.utime(lab.source / "bob.jsonl", (1, 1))


def move(lab):
    lab.source = lab.source.rename(lab.source.with_name("moved"))


def fetch_again(lab):
    shutil.rmtree(Path(lab.cluster.workdir, "data/tokens"))
    for path in lab.source.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


def remove_one(lab):
    (lab.source / "bob.jsonl").unlink()


def remove_all(lab):
    shutil.rmtree(lab.source)


@pytest.mark.parametrize("change", [touch, move, fetch_again, remove_one, remove_all])
def test_the_same_tokens_are_the_same_data(lab, change):
    lab.half_train()
    change(lab)
    finished = lab.run().stages["train"]
    assert finished.outputs["steps"] == 6
    [log] = Path(lab.cluster.workdir).glob("run/train/ledger/0003-*/0*.log")
    assert '"kind": "resumed", "step": 2' in log.read_text()
    assert not any(stage.jobs for stage in lab.run().stages.values())


def test_a_finished_run_stays_finished_when_its_source_is_touched(lab):
    before = lab.run().stages["train"].outputs
    touch(lab)
    after = lab.run().stages["train"]
    assert (after.status, after.outputs) == ("cached", before)


@pytest.mark.parametrize(
    ("name", "texts", "said"),
    [
        ("bob", TEXTS["bob"][::-1], r"bob\.jsonl has other tokens than it had"),
        ("bob", TEXTS["bob"][1:], r"bob\.jsonl has [\d,]+ tokens in place of"),
        ("cy", ["more"], r"now also holds .*cy\.jsonl"),
    ],
)
def test_other_tokens_are_refused_by_the_files_name_until_it_is_put_back(lab, name, texts, said):
    lab.half_train()
    before = lab.files_of("run/checkpoints") | lab.files_of("run/train")
    path = save(lab.source / f"{name}.jsonl", jsonl(texts))
    os.utime(path, (2, 2))
    with pytest.raises(Mistake, match=said):
        lab.run()
    assert lab.files_of("run/checkpoints") | lab.files_of("run/train") == before
    save(path, jsonl(TEXTS[name])) if name in TEXTS else path.unlink()
    assert lab.run().stages["train"].outputs["steps"] == 6


def test_a_fork_takes_its_parents_tokenizer_and_refuses_another(lab, tmp_path, tokenizer_dir, mock_run):
    lab.run("parent")
    other = save(tmp_path / "other.jsonl", jsonl(texts := [f"zebra quiz {n}" for n in range(900)]))
    fork = {"resume_from": "parent@4"}
    for data in ({"tokenizer": str(tokenizer_dir), "vocab_size": 0}, {"vocab_size": 280}):
        with pytest.raises(Mistake, match="a fork keeps its parent's tokenizer"):
            lab.run("fork", fork, source=str(other), **data)
    assert not lab.files_of("fork/train")
    trained = lab.run("fork", fork, source=str(other)).stages["train"]
    run = mock_run(name="reader")
    parents, forks = (trained_on(run, f"{lab.cluster.workdir}/{name}") for name in ("parent", "fork"))
    assert forks.tokenizer_dir == parents.tokenizer_dir
    assert_holds(forks.prefixes, right_ids(Path(parents.tokenizer_dir, "tokenizer.json").read_text(), texts))
    assert trained.headlines["loss"].endswith("in 2 steps, from the fork's step 4")


@pytest.mark.parametrize("size", [0, 100])
def test_tokens_that_were_cut_are_made_again(tmp_path, lab, tokenizer_dir, size):
    data = {"source": str(lab.source), "tokenizer": str(tokenizer_dir)}
    tokens = Path(Prepared(tmp_path, DIRECT, **data).corpus.prefixes[1] + ".bin")
    whole = tokens.read_bytes()
    os.truncate(tokens, size)
    assert Prepared(tmp_path, DIRECT, **data).elements("tokenize") == (1,)
    assert tokens.read_bytes() == whole


def test_a_file_that_is_replaced_while_its_job_waits_leaves_no_tokens(
    tmp_path, lab, tokenizer_dir, monkeypatch
):
    data, release = {"source": str(lab.source), "tokenizer": str(tokenizer_dir)}, MockScheduler.release
    path = lab.source / "bob.jsonl"
    kept = path.stat()

    def replacing(self, job):
        if "/tokens/" in job.folder:
            path.write_bytes(jsonl(["something else"]))
        release(self, job)

    with monkeypatch.context() as patch:
        patch.setattr(MockScheduler, "release", replacing)
        with pytest.raises(Mistake, match=r"bob\.jsonl has 65 bytes"):
            Prepared(tmp_path, DIRECT, **data)
    path.write_bytes(jsonl(TEXTS["bob"]))
    os.utime(path, (kept.st_atime, kept.st_mtime))
    definition = (tokenizer_dir / "tokenizer.json").read_text()
    corpus = Prepared(tmp_path, DIRECT, **data).corpus
    assert_holds(corpus.prefixes, right_ids(definition, TEXTS["ann"] + TEXTS["bob"]))


def test_archives_stay_while_another_runs_job_may_read_them(tmp_path, site, tokenizer_dir, monkeypatch):
    site.files["a.jsonl.zst"] = shard()
    data = {"source": f"{site.url}/a.jsonl.zst", "tokenizer": str(tokenizer_dir)}
    release, others = MockScheduler.release, []

    def meanwhile(self, job):
        if "/tokens/" in job.folder and not others:
            others.append(Prepared(tmp_path, ["download", "extract"], "other", remove_archives=True, **data))
        release(self, job)

    monkeypatch.setattr(MockScheduler, "release", meanwhile)
    prepared = Prepared(tmp_path, DIRECT, **data)
    assert [len(prepared.stages[name].jobs) for name in DIRECT] == [1, 2]
    assert any("are kept: job" in note for note in others[0].notes)


def test_many_signed_addresses_go_in_jobs_whose_secret_fits_a_variable(mock_run, site):
    site.files = {f"{n}.jsonl": jsonl() for n in range(30)}
    source = [f"{site.url}/{n}.jsonl?sig={n}{'x' * 5000}" for n in range(30)]
    work = DataPlan(mock_run(data={"source": source, "tokenizer": "train"})).download_work(range(30))
    job = work.job_for(work.job.elements)
    whole = job.secrets[SECRET_ADDRESSES].get_secret_value()
    assert len(whole) < 128 << 10
    assert 10 < len(json.loads(whole)) == len(job.elements) < 30
