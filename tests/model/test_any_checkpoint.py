"""`convert` takes any kept checkpoint, whatever has become of the training."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blocks.mock.cluster import MockScheduler
from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from jobs.contract.errors import Cancelled, Mistake
from jobs.train.checkpoints import store
from tasks.runs.control import cancel_run
from tasks.runs.status import current_state
from tasks.settings import RunSettings
from tests.conftest import wait_for
from tests.train.samples import small_training

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path, preloaded_python):
    return MockSettings(workdir=str(tmp_path), python=preloaded_python)


def run(cluster, stages, checkpoint="latest", **train):
    training = small_training(**{"nodes": 1, "max_steps": 10**6, "checkpoint_every": 5} | train)
    chosen = {"data": {"source": "synthetic"}, "train": training, "convert": {"checkpoint": checkpoint}}
    return run_pipeline(RunSettings(name="run", stages=stages, **chosen), cluster)


def steps_kept(cluster):
    return [checkpoint.step for checkpoint in store.kept(f"{cluster.workdir}/run/checkpoints")]


def test_of_a_live_and_then_a_cancelled_run(cluster, monkeypatch):
    folder, release = f"{cluster.workdir}/run", MockScheduler.release

    def after_a_long_wait(self, job):
        if "/convert/" in job.folder:
            newest = steps_kept(cluster)[-1]
            wait_for(lambda: steps_kept(cluster)[-1] > newest + 25, what="training to prune its neighbours")
        release(self, job)

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        training = pool.submit(run, cluster, "train")
        try:
            wait_for(lambda: training.done() or steps_kept(cluster))
            patch.setattr(MockScheduler, "release", after_a_long_wait)
            converted = run(cluster, "convert").stages["convert"].outputs
            assert Path(converted["model_dir"], "model.safetensors").exists()
            wait_for(lambda: converted["step"] not in steps_kept(cluster), what="the pin to go")
            state = current_state(cluster.connect(), folder)
            assert (state.status, len(state.stages["train"].jobs)) == ("running", 1)
        finally:
            cancel_run(cluster, cluster.connect(), folder)
        with pytest.raises(Cancelled):
            training.result()
    oldest = steps_kept(cluster)[0]
    assert run(cluster, "convert", oldest).stages["convert"].outputs["step"] == oldest
    assert current_state(cluster.connect(), folder).status == "cancelled"


def test_of_a_run_that_diverged(cluster):
    # Each step multiplies the weights by -4.
    wild = {
        "optimizer": {"lr": 1e-3, "warmup_steps": 1, "weight_decay": 5000},
        "checkpoint_every": 1,
        "keep_checkpoints": 999,
    }
    with pytest.raises(Mistake, match="isn't finite"):
        run(cluster, "train", **wild)
    assert run(cluster, "convert", 1, **wild).stages["convert"].outputs["step"] == 1
