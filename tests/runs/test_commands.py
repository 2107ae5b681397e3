"""`runs`, `compare`, `fetch --model`, `generate` and `clean`, on a copy of a finished run."""

import getpass
import os
import shutil
from pathlib import Path

import pytest

from benchmarks.list_runs import measure
from blocks.local_files import LocalFiles
from tasks.runs import fetching
from tests.conftest import wait_for
from tests.runs.study import TRAINING

pytestmark = pytest.mark.slow


@pytest.fixture
def finished(study, undisturbed):
    study.copy(undisturbed[0])
    return study


def test_runs_are_listed_and_compared(finished, command):
    finished.run("name=short", "train.max_steps=10", "stages=download,extract,tokenize,train")
    rows = {row["name"]: row for row in command("runs", "--json")["runs"]}
    assert {name: (row["state"], row["step"]) for name, row in rows.items()} == {
        "short": ("done", 10),
        "gpt": ("done", 60),
    }
    assert rows["gpt"]["loss"] < rows["short"]["loss"]
    assert (rows["gpt"]["owner"], rows["gpt"]["bytes"] > 100_000) == (getpass.getuser(), True)
    assert "owner" in command("runs")

    compared = command("compare", "gpt", "short", "--json")
    assert [run["settings"] for run in compared["runs"]] == [{"train.max_steps": 60}, {"train.max_steps": 10}]
    page = Path(compared["report"]).read_text()
    assert ("<svg" in page, "short" in page) == (True, True)
    assert 'Did you mean "short"' in command("compare", "gpt", "shorp", code=1)


def test_a_fetch_that_broke_off_goes_on_and_mends_what_was_damaged(finished, command, monkeypatch):
    monkeypatch.setattr(fetching, "BLOCK", 10_000)
    command("fetch", "gpt", "--model")
    [source] = finished.dir.glob("convert/*/*/model.safetensors")
    copy = finished.folder / "gpt-model/model.safetensors"
    assert {each.name for each in copy.parent.iterdir()} == {each.name for each in source.parent.iterdir()}
    whole = copy.read_bytes()
    assert whole == source.read_bytes()

    copy.unlink()
    copy.with_name("model.safetensors.part").write_bytes(whole[:10_500] + b"rot" + whole[10_503:45_000])
    offsets, read = [], LocalFiles.read

    def watched(self, path, offset=0, limit=None):
        offsets.extend([offset] if path == str(source) else [])
        return read(self, path, offset, limit)

    monkeypatch.setattr(LocalFiles, "read", watched)
    command("fetch", "gpt", "--model")
    assert (copy.read_bytes(), offsets) == (whole, [10_000, *range(40_000, len(whole), 10_000)])
    assert "pretrain-flows export gpt --set export.formats=onnx" in command(
        "fetch", "gpt", "--format=onnx", code=1
    )


def test_generate_prints_what_transformers_would(finished, command):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    [config] = finished.dir.glob("convert/*/*/config.json")
    tokenizer = AutoTokenizer.from_pretrained(config.parent)
    ids = tokenizer("the node", return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(config.parent).generate(
        ids, max_new_tokens=5, do_sample=False
    )
    said = command("generate", "gpt", "--prompt=the node", "--max-tokens=5", "--temperature=0", "--json")
    assert said["prompt"] + said["text"] == tokenizer.decode(expected[0], skip_special_tokens=True)


def test_clean_removes_only_what_nothing_needs(finished, command):
    def removable():
        found = command("clean", "--dry-run", "--json")["removable"]
        return {os.path.relpath(each["path"], finished.workdir) for each in found}

    def relative(pattern):
        return {str(path.relative_to(finished.workdir)) for path in finished.workdir.glob(pattern)}

    used, superseded = relative("data/tokens/*/*"), relative("gpt/convert/*")
    finished.run("name=gone", "data.vocab_size=280", "stages=download,extract,tokenize")
    shutil.rmtree(finished.workdir / "gone")
    finished.run("convert.dtype=bfloat16")
    for name in ("damaged-step-00000030-abcdef", "my-own"):
        (finished.dir / "checkpoints" / name).mkdir()
    unused = relative("data/tokens/*/*") - used
    assert unused
    spare = {"gpt/checkpoints/damaged-step-00000030-abcdef", *superseded}
    assert removable() == spare | unused

    notes = finished.workdir / min(superseded) / "notes.txt"
    notes.write_text("mine")
    assert removable() == (spare | unused) - superseded
    notes.unlink()

    finished.hold(TRAINING)
    with finished.running("convert.dtype=bfloat16", "train.max_steps=61", "train.keep_every=60"):
        wait_for(lambda: finished.starts(TRAINING))
        assert removable() == unused

    doomed = removable()
    assert "Add --yes" in command("clean", code=1)
    assert all((finished.workdir / path).exists() for path in doomed)
    command("clean", "--yes")
    assert not any((finished.workdir / path).exists() for path in doomed)
    assert (removable(), (finished.dir / "checkpoints/my-own").exists()) == (set(), True)
    stages = finished.run("convert.dtype=bfloat16", "train.max_steps=61").stages
    assert [stages[name].status for name in ("tokenize", "train", "convert")] == ["cached"] * 3


def test_more_runs_take_no_more_round_trips(tmp_path):
    assert measure(tmp_path / "few", 2)[0] == measure(tmp_path / "many", 12)[0] <= 10
