"""What is damaged is made again, and what is the user's or a colleague's is left alone."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from blocks import local_files
from blocks.connecting import connected
from flows.pipeline import run_pipeline
from jobs.contract.errors import Cancelled
from tasks.runs.control import cancel_run
from tasks.settings import RunSettings
from tests.runs.study import weights_of

pytestmark = pytest.mark.slow
TRAIN = "stages=download,extract,tokenize,train"


@pytest.fixture
def finished(study, undisturbed):
    study.copy(undisturbed[0])
    return study


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        flipped = bytes([file.read(1)[0] ^ 1])
        file.seek(-9, os.SEEK_END)
        file.write(flipped)


@pytest.mark.parametrize("has_local_disk", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_zeroed_tokens_are_made_again_and_never_trained_on(study, undisturbed, tmp_path, has_local_disk):
    study.use({"kind": "mock"} | ({"local_disk": str(tmp_path / "nvme")} if has_local_disk else {}))
    study.run("stages=download,extract,tokenize")
    [tokens] = study.workdir.glob("data/tokens/*/*/*.bin")
    whole = tokens.read_bytes()
    tokens.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    assert weights_of(study.run()) == undisturbed[1]
    assert tokens.read_bytes() == whole


def test_a_flipped_bit_in_a_model_is_neither_fetched_nor_exported(finished, command):
    [weights] = finished.dir.glob("convert/*/model/model.safetensors")
    whole = weights.read_bytes()
    flip_a_bit(weights)
    command("fetch", "gpt", "--model")
    assert (finished.folder / "gpt-model/model.safetensors").read_bytes() == whole
    flip_a_bit(weights)
    exported = command("export", "gpt", "--set=export.formats=huggingface", "--json")["stages"]["export"]
    assert Path(exported["outputs"]["huggingface"], "model.safetensors").read_bytes() == whole


def test_a_damaged_index_is_made_again(study, undisturbed):
    study.run("stages=download,extract,tokenize")
    [index] = study.workdir.glob("data/tokens/*/*/*.idx")
    index.write_bytes(bytes(index.stat().st_size))
    assert weights_of(study.run()) == undisturbed[1]


def test_a_damaged_tokenizer_never_reaches_a_model(finished, command):
    [tokenizer] = finished.workdir.glob("data/tokenizers/*/files/tokenizer.json")
    whole = tokenizer.read_bytes()
    tokenizer.write_bytes(whole.replace(b'"a"', b'"c"', 1))
    assert "tokenizer.json is damaged" in command(
        "export", "gpt@50", "--set=export.formats=huggingface", code=1
    )
    tokenizer.unlink()
    finished.run()
    assert tokenizer.read_bytes() == whole


def test_a_model_that_is_made_again_keeps_its_owners_files(finished, command):
    [folder] = finished.dir.glob("convert/*/model")
    (folder / "LICENSE").write_text("Mine")
    (folder / "README.md").write_text(edited := (folder / "README.md").read_text() + "My words")
    flip_a_bit(folder / "model.safetensors")
    command("fetch", "gpt", "--model")
    assert (folder / "LICENSE").read_text() == "Mine"
    assert edited in [path.read_text() for path in folder.glob("README*.md")]


def test_clean_keeps_a_model_whose_checkpoint_has_a_flipped_bit(finished, command):
    [first] = finished.dir.glob("convert/*")
    finished.run("convert.dtype=bfloat16")
    flip_a_bit(next(finished.dir.glob("checkpoints/step-00000060/*.distcp")))
    assert "isn't as it was written" in command("clean", "--yes")
    assert (first / "model/model.safetensors").exists()


def test_a_folder_is_sent_without_the_workdir_in_it(finished):
    stage = {
        "name": "own",
        "after": "provision",
        "files": ["."],
        "files_from": str(finished.folder),
        "run": ["true"],
    }
    for _ in range(2):
        state = finished.run("name=own", "stages=provision", f"custom_stages=[{json.dumps(stage)}]")
    assert state.stages["own"].status == "cached"


def test_fetch_replaces_the_runs_own_files_and_none_of_the_users(finished, command):
    (mine := finished.folder / "mine").mkdir()
    (mine / "README.md").write_text("My notes")
    assert "README.md is none of this run's files" in command("fetch", "gpt", "--model", "--to=mine", code=1)
    assert {path.name: path.read_text() for path in mine.iterdir()} == {"README.md": "My notes"}
    (mine / "report.html").write_text("My page")
    assert "no report of ours" in command("fetch", "gpt", "--to=mine", code=1)
    assert command("fetch", "gpt") == command("fetch", "gpt")
    command("fetch", "gpt", "--model")
    newer = Path(finished.run("convert.dtype=bfloat16").stages["convert"].outputs["model_dir"])
    command("fetch", "gpt", "--model")
    assert (finished.folder / "gpt-model/config.json").read_text() == (newer / "config.json").read_text()


def test_clean_keeps_what_it_cannot_prove_unused_and_replaceable(finished, command):
    def removable():
        return [each["path"] for each in command("clean", "--dry-run", "--json")["removable"]]

    [first] = finished.dir.glob("convert/*")
    finished.run("convert.dtype=bfloat16")
    finished.run("name=tools", "data.vocab_size=280", "stages=download,extract,tokenize")
    assert removable() == [str(first)]
    assert "tools" in command("runs")

    # Another save of the same step, as after a second cooldown.
    record = finished.dir / "checkpoints/step-00000060/checkpoint.json"
    original = record.read_text()
    record.write_text(json.dumps(json.loads(original) | {"id": "a" * 12}))
    assert not removable()
    record.write_text(original)

    relative = {"init_from": f"./gpt/convert/{first.name}/model"}
    state = json.loads((path := finished.workdir / "tools/run.json").read_text())
    path.write_text(json.dumps(state | {"settings": state["settings"] | {"train": relative}}))
    assert not removable()


@pytest.mark.parametrize("name", ["lost+found", "theirs"])
def test_an_unreadable_folder_stops_no_command(finished, command, monkeypatch, name):
    def denying(call):
        def guarded(path, *args, **options):
            if f"/{name}/" in str(path):
                raise PermissionError(errno.EACCES, "Permission denied")
            return call(path, *args, **options)

        return guarded

    finished.run("name=gone", "data.vocab_size=280", "stages=download,extract,tokenize")
    shutil.rmtree(finished.workdir / "gone")
    (finished.workdir / name).mkdir()
    # Root may read anything, so the refusal is played.
    monkeypatch.setattr(os, "stat", denying(os.stat))
    monkeypatch.setattr(local_files, "open", denying(open), raising=False)
    assert [row["name"] for row in command("runs", "--json")["runs"]] == ["gpt"]
    # A colleague's run may be using those tokens.
    assert bool(command("clean", "--dry-run", "--json")["removable"]) == (name == "lost+found")
    command("cancel", "gpt")


def test_a_sweep_pins_its_waiting_forks_and_its_cancel_stops_a_run_that_is_only_starting(finished):
    sweep = {"vary": {"train.z_loss": [0.1, 0.2]}, "at_once": 1}
    train, pins = {"resume_from": "gpt@50", "max_steps": 70}, []

    def cancelled_as_it_starts(member, cluster):
        pins.extend(finished.dir.glob("checkpoints/.pin-step-00000050-*"))
        with connected(cluster) as connection:
            cancel_run(cluster, connection, f"{cluster.workdir}/forks-sweep")
        run_pipeline(member, cluster)

    settings = RunSettings(name="forks", stages="download,tokenize,train", train=train, sweep=sweep)
    with pytest.raises(Cancelled):
        run_pipeline(settings, finished.cluster, cancelled_as_it_starts)
    assert (len(pins), finished.starts("jobs")) == (2, [])


def test_a_job_that_ended_with_no_flow_watching_leaves_no_secrets(study, monkeypatch):
    with monkeypatch.context() as gone:
        gone.setattr("tasks.runtime.dispatcher.Dispatcher.tidy", lambda *given: None)
        study.run("stages=download,tokenize")
    job = study.workdir / ".mock/jobs/1"
    (job / "secrets.json").write_text("{}")
    assert study.run("stages=download,tokenize").stages["tokenize"].status == "cached"
    assert not (job / "secrets.json").exists()
