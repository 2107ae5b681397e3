"""Whichever file is damaged and whichever operation fails, a run gives the right result or a clear error.

`DAMAGE_SEED` picks a sample of the cases, and `DAMAGE_ALL=1`, as in `make chaos`, tries them all.
"""

import hashlib
import json
import os
import random
import re
import shutil
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import pytest

from benchmarks.instant_cluster import InstantScheduler, instant_cluster, make_source
from blocks.cluster import Unreachable
from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from jobs.contract.errors import PretrainError
from tasks.runs.control import cancel_run
from tasks.runs.html import render_report
from tasks.runs.status import current_state
from tasks.runtime.watcher import Watcher
from tasks.settings import RunSettings
from tests.conftest import wait_for
from tests.data.support import jsonl, save
from tests.runtime.shell_work import Killed
from tests.train.samples import small_training

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("damage")]
HARMS = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "delete": Path.unlink,
}


def sample_of(cases, share):
    chance = random.Random(int(os.environ.get("DAMAGE_SEED", 0)))
    return cases if os.environ.get("DAMAGE_ALL") else chance.sample(cases, round(share * len(cases)))


def damaged_in_turn(workdir, share=1):
    """Harms each file of a fresh copy of the folder, and gives its name and the harm's."""
    copy = shutil.copytree(workdir, workdir.with_name("copy"), symlinks=True)
    files = [path for path in sorted(workdir.rglob("*")) if path.is_file() and ".mock" not in path.parts]
    for path, harm in sample_of([(path, harm) for path in files for harm in HARMS], share):
        shutil.rmtree(workdir)
        shutil.copytree(copy, workdir, symlinks=True)
        HARMS[harm](path)
        yield f"{harm} {path.relative_to(workdir)}"


def outcome_of(call, case):
    """Its result, or its error if that is one of ours. Any other would be a traceback."""
    try:
        return call()
    except PretrainError as error:
        return error
    except Exception as error:
        error.add_note(case)
        raise


def look_at(cluster):
    connection = cluster.connect()
    return render_report(connection.files, current_state(connection, f"{cluster.workdir}/run"))


def results(state):
    """What a user takes from a finished run."""
    outputs = {name: stage.outputs for name, stage in state.stages.items()}
    model, exported = outputs["convert"]["model_dir"], outputs["export"]["onnx"]
    folders = map(Path, [outputs["train"]["checkpoint"], model, exported])
    files = [path for folder in folders for path in sorted(folder.iterdir())]
    files += [
        Path(prefix + ending) for prefix in outputs["tokenize"]["prefixes"] for ending in (".bin", ".idx")
    ]
    contents = {path.name: essence(path) for path in files}
    return outputs["train"]["final_loss"], outputs["train"]["steps"], outputs["evaluate"]["loss"], contents


def essence(path):
    """Records hold times and ids, so of those only the keys are the same each time."""
    if path.suffix == ".json":
        return sorted(json.loads(path.read_text()))
    return path.stat().st_size if path.name == ".metadata" else hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.thorough
def test_any_file_of_a_finished_run(tmp_path, preloaded_python):
    source = save(tmp_path / "text.jsonl", jsonl([f"line {n} of the text" for n in range(400)]))
    settings = RunSettings(
        name="run",
        stages="download,tokenize,train,convert,evaluate,export",
        data={"source": str(source), "tokenizer": "train", "vocab_size": 280},
        train=small_training(nodes=1, checkpoint_every=3, model={"layers": 1}),
    )
    cluster = MockSettings(workdir=str(tmp_path / "runs"), python=preloaded_python)
    right, refused = results(run_pipeline(settings, cluster)), []
    for case in damaged_in_turn(tmp_path / "runs", share=0.1):
        assert isinstance(outcome_of(lambda: look_at(cluster), case), str), case
        outcome = outcome_of(lambda: run_pipeline(settings, cluster), case)
        if isinstance(outcome, PretrainError):
            refused.append(f"{case}: {outcome}")
        else:
            assert (outcome.status, results(outcome)) == ("done", right), case
        wait_for(lambda: not cluster.connect().scheduler.live_jobs("pf-"), 10, case)
    # All else can be made again, or is only a view.
    assert [case for case in refused if "/train/ledger/" not in case.partition(":")[0]] == []


class Scene:
    """From text to a trained model, with one preemption, on a cluster whose jobs take no time."""

    def __init__(self, folder, source):
        self.workdir, self.scheduler = folder / "runs", InstantScheduler(preemptions=1)
        self.settings = RunSettings(
            name="run",
            stages="download,tokenize,train",
            data={"source": source, "tokenizer": "train", "vocab_size": 300},
            train={"max_steps": 5},
        )

    def cluster(self, hook=lambda name, call, arguments: call()):
        return instant_cluster(self.workdir, self.scheduler, hook)

    def run(self, *hook):
        return run_pipeline(self.settings, self.cluster(*hook))

    def started(self):
        """The jobs that trained or could have."""
        return [
            each for each, job in self.scheduler.jobs.items() if job.training and each in self.scheduler.ran
        ]


@pytest.fixture
def source(tmp_path, monkeypatch):
    sleep = Watcher.sleep
    monkeypatch.setattr(Watcher, "sleep", lambda self, seconds: sleep(self, 0))
    monkeypatch.setattr("tasks.runtime.dispatcher.Dispatcher.pause", lambda self, report, seconds: None)
    monkeypatch.setattr("blocks.connecting._RECONNECT_PAUSES", (0, 0, 0))
    return make_source(tmp_path / "text", 2)


@pytest.mark.parametrize("took_effect", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_a_transient_error_at_any_operation(tmp_path, source, took_effect):
    names = []
    Scene(tmp_path / "undisturbed", source).run(lambda name, call, arguments: names.append(name) or call())
    assert len(names) > 200
    for failing in sample_of(range(len(names)), share=0.4):
        scene, counter = Scene(tmp_path / str(failing), source), iter(range(10_000))

        def hook(name, call, arguments, counter=counter, failing=failing):
            if next(counter) != failing:
                return call()
            if took_effect:
                call()
            raise Unreachable("Stale file handle.")

        case = f"operation {failing}, {names[failing]}"
        state = outcome_of(lambda scene=scene, hook=hook: scene.run(hook), case)
        assert not isinstance(state, PretrainError), case
        assert (state.status, state.stages["train"].outputs["steps"]) == ("done", 5), case
        assert (scene.scheduler.most_at_once, len(scene.started())) == (1, 2), case
        assert not scene.scheduler.live_jobs("pf-"), case


@pytest.mark.parametrize("command", ["pretrain", "cancel"])
def test_any_file_of_a_run_whose_job_is_live(tmp_path, source, command):
    scene = Scene(tmp_path, source)

    def die_in_the_second_attempt(name, call, arguments):
        if name == "poll" and len(scene.started()) == 2:
            raise Killed
        return call()

    with suppress(Killed):
        scene.run(die_in_the_second_attempt)
    left = scene.scheduler
    left.polls = 6
    for case in damaged_in_turn(scene.workdir):
        scene.scheduler = scheduler = deepcopy(left)
        cluster = scene.cluster()
        if command == "cancel":
            cancel_run(cluster, cluster.connect(), f"{cluster.workdir}/run")
            assert not scheduler.live_jobs("pf-"), case
        outcome = outcome_of(scene.run, case)
        assert scheduler.most_at_once == 1, case
        if isinstance(outcome, PretrainError):
            assert re.search("has no whole checkpoint|is damaged", str(outcome)), case
        else:
            record = Path(outcome.stages["train"].outputs["checkpoint"], "checkpoint.json")
            assert json.loads(record.read_text())["step"] == 5, case
            assert len(scene.started()) == 2 + (command == "cancel"), case
