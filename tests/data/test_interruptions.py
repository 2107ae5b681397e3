import errno
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from jobs.contract.data import ReadingSettings
from jobs.contract.shards import ExtractRequest, Input, ShardRequest, StoredTokenizer, TokenizeRequest
from jobs.data.extract import extract_shard
from jobs.data.indexed import write_indexed
from jobs.data.tokenize import tokenize_element
from jobs.data.vocabulary import tokenizer_digest
from tests.data import interrupted
from tests.data.support import TEXTS, save, shard


def visible(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").glob("[!.]*")}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.parametrize("program", ["extract", "tokenize"])
def test_a_stop_at_any_step_leaves_nothing_that_looks_finished(
    tmp_path, tokenizer_dir, monkeypatch, program, fault
):
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    inputs = [Input(path=str(save(tmp_path / "in.jsonl.zst", shard())), label="in.jsonl.zst")]
    digest = tokenizer_digest((tokenizer_dir / "tokenizer.json").read_bytes(), 0)
    tokenizer = StoredTokenizer(folder=str(tokenizer_dir), digest=digest, vocab_size=600, eod_id=0)
    shards = {0: ShardRequest(inputs=inputs, prefix="FOLDER/out/p")}
    request, work = {
        "extract": (ExtractRequest(shards={0: inputs}, folder="FOLDER/out"), extract_shard),
        "tokenize": (
            TokenizeRequest(shards=shards, tokenizer=tokenizer, reading=ReadingSettings()),
            tokenize_element,
        ),
    }[program]
    save(tmp_path / "settings.json", request.model_dump_json().encode())
    argv = [sys.executable, "-P", interrupted.__file__, f"jobs.data.{program}", fault]
    log = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    *stopped, finished = sorted(tmp_path.glob("[0-9]*"), key=lambda folder: int(folder.name))
    whole = visible(finished)
    assert len(stopped) >= 7
    assert whole
    assert (finished / "records/0.json").exists()
    assert log.count('"cause": "disk_full"') == (len(stopped) if fault == "full" else 0)
    for folder in stopped:
        left = visible(folder)
        assert left.items() <= whole.items()
        if (folder / "records/0.json").exists() or "p.idx" in left:
            assert left == whole
        work(type(request).model_validate_json((folder / "settings.json").read_text()))
        assert {path.name: path.read_bytes() for path in (folder / "out").iterdir()} == whole


@pytest.mark.slow
def test_a_write_that_fails_midway_leaves_no_file(tmp_path, tokenizer_dir):
    source = save(tmp_path / "in.zst", shard(TEXTS * 5000))
    argv = [sys.executable, "-m", "jobs.corpus.tokenize", source, "--tokenizer", tokenizer_dir]
    failed = subprocess.run(
        ["bash", "-c", 'ulimit -f 500 && exec "$@"', "-", *argv, "--output-prefix", tmp_path / "out/p"],
        capture_output=True,
        text=True,
    )
    assert failed.returncode == 1
    assert "File too large" in failed.stderr
    assert list(Path(tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("batches", [1, 3])
def test_a_full_disk_that_only_an_early_sync_reports_leaves_no_file(tmp_path, monkeypatch, batches):
    errors = [OSError(errno.ENOSPC, "No space left")]

    def report_once(descriptor):
        if errors and threading.current_thread() is not threading.main_thread():
            raise errors.pop()

    def write():
        with write_indexed(str(tmp_path / "p"), 600) as writer:
            for _ in range(batches):
                writer.add(np.zeros(10_000_000, np.uint16), np.array([10_000_000]))

    monkeypatch.setattr(os, "fsync", report_once)
    with pytest.raises(OSError, match="No space left"):
        write()
    assert list(tmp_path.iterdir()) == []
