"""A run that the first release began is finished by today's code, while its training job is live."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from tasks.reporting.report import Display, displaying
from tasks.runs.control import cancel_run
from tasks.settings import RunSettings
from tests.conftest import wait_for
from tests.train.samples import events_in, small_training

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("train")]
OLD_FLOW = """
import json, sys, tasks
from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from tasks.settings import RunSettings
assert "/release/" in tasks.__file__
run_pipeline(RunSettings(**json.loads(sys.argv[1])), MockSettings(**json.loads(sys.argv[2])))
"""


def test_its_training_job_is_attached_to(release, tmp_path, preloaded_python):
    cluster = {"workdir": str(tmp_path / "runs"), "python": preloaded_python}
    training = small_training(nodes=1, max_steps=200, checkpoint_every=50)
    settings = {"name": "old", "stages": "download,extract,tokenize,train,convert", "train": training}
    ledger, mock = tmp_path / "runs/old/train/ledger", MockSettings(**cluster)

    def steps():
        return [event for log in ledger.glob("*/0*.log") for event in events_in(log.read_text(), "step")]

    class Attaching(Display):
        def note(self, stage, text):
            if text.startswith("Attaching to job"):
                attached.append(stage)
                for process in job:
                    process.resume()

    argv, attached = [sys.executable, "-c", OLD_FLOW, json.dumps(settings), json.dumps(cluster)], []
    with subprocess.Popen(argv, cwd=release) as old:
        wait_for(lambda: old.poll() is not None or len(steps()) > 5, 400)
        old.kill()
    # Frozen in the middle of its steps, so that it is live however long the new flow takes to start.
    folder = str(next(ledger.glob("0001-*")))
    job = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == folder]
    for process in job:
        process.suspend()
    try:
        assert len(steps()) < 200
        with displaying(Attaching()):
            state = run_pipeline(RunSettings(**settings), mock)
    finally:
        cancel_run(mock, mock.connect(), f"{mock.workdir}/old")
    assert (state.status, attached) == ("done", ["train"])
    assert [path.name for path in ledger.glob("????.json")] == ["0001.json"]
    assert [event["step"] for event in steps()] == list(range(1, 201))
    assert Path(state.stages["convert"].outputs["model_dir"], "model.safetensors").stat().st_size
