"""What records say of their files' sizes, and that saying it changes no fingerprint."""

import os

import numpy as np
import pytest

from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import ConvertedModel, Evaluation, Exported, FileSum
from jobs.contract.shards import Counts, Input, ShardFiles, StoredTokenizer, TokenizedShard
from jobs.contract.train import Checkpoint, TrainedModel
from jobs.data.indexed import write_indexed
from tests.train.samples import make_corpus, make_job


def on_disk(record):
    return {path: os.path.getsize(path) for path in record.sizes()}


@pytest.mark.parametrize("vocab_size", [65499, 65500])
@pytest.mark.parametrize("lengths", [[], [3, 1, 7]])
def test_a_shard_that_recorded_no_sizes_has_them_from_its_counts(tmp_path, vocab_size, lengths):
    prefix = str(tmp_path / "shard")
    with write_indexed(prefix, vocab_size) as writer:
        writer.add(np.ones(sum(lengths)), np.array(lengths))
    counts = Counts(documents=len(lengths), tokens=sum(lengths))
    shard = TokenizedShard(prefix=prefix, counts=counts, encoder="gigatoken")
    assert shard.sized(vocab_size).sizes() == shard.measured().sizes() == on_disk(shard)
    own = TokenizedShard(prefix=prefix, counts=counts)
    unknown = {f"{prefix}.bin": None if lengths else 0, f"{prefix}.idx": None}
    assert shard.sizes() == own.sized(vocab_size).sizes() == unknown


def test_an_empty_file_of_a_shard_has_size_0(tmp_path):
    (path := tmp_path / "empty.txt").touch()
    assert ShardFiles.measured([Input(path=str(path), label="")]).sizes() == {str(path): 0}


def test_records_name_files_and_never_their_folder(tmp_path):
    checkpoint = Checkpoint(path="/c", id="", step=1, files={"a/b": (5, 99)}, file_sizes={"empty": 0})
    trained = TrainedModel.at(checkpoint, make_job(tmp_path, make_corpus(tmp_path)).recipe)
    assert trained.sizes() == checkpoint.sizes() == {"/c/a/b": 5, "/c/empty": 0, "/c/checkpoint.json": None}
    model = ConvertedModel(
        path="/m", fingerprint="", step=1, model_type="", dtype="", parameters=1, logit_error=0
    )
    assert model.sizes() == Evaluation().sizes() == {}
    assert model.model_copy(update={"files": ["w"]}).sizes() == {"/m/w": None}
    exported = Exported(path="/e", files={"w": FileSum(size=7, sha256="")})
    assert exported.sizes() == {"/e/w": 7, "/e/manifest.json": None}
    tokenizer = StoredTokenizer(folder="/t", digest="", vocab_size=1, eod_id=0)
    assert tokenizer.sizes() == {"/t/tokenizer.json": None, "/t/tokenizer_config.json": None}


def test_sizes_and_progress_change_no_fingerprint(tmp_path):
    job = make_job(tmp_path, make_corpus(tmp_path))
    job.fork = Checkpoint(path="/c", id="a", step=4)
    before = fingerprint(job)
    job.reached, job.fork.first_step, job.fork.file_sizes = 8, 2, {"weights": 1}
    assert fingerprint(job) == before
    job.fork.id = "b"
    assert fingerprint(job) != before
