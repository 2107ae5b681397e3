import json
import signal
import time
from unittest.mock import Mock

import pytest

from tasks.reporting.report import Display
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.train.recovery.healing import mock, undisturbed  # noqa: F401
from tests.train.samples import make_corpus, make_job, small_training


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus"))


class Witness(Display):
    """Keeps what a run shows, and the subjects of what it would send."""

    def __init__(self, run):
        self.notes, self.lines, self.views, self.messages = [], [], {}, []
        run.report.displays.append(self)
        run.notify = lambda subject, body: self.messages.append(subject)

    def note(self, stage, text):
        self.notes.append(text)

    def progress(self, stage, fraction, text):
        self.lines.append(text)

    def publish(self, stage, view):
        self.views[view.key] = view


@pytest.fixture
def witness():
    return Witness


@pytest.fixture
def scripted(mock_run, stand_in_trainer):
    """Opens a run whose attempts follow a script. See stand_in.py."""

    def opened(*script, name="run", cluster=None, retries=5, resources=None, **settings):
        training = small_training(**{"nodes": 1, "checkpoint_every": 2} | settings)
        shared = {"stages": ["train"], "data": {"source": "synthetic"}, "retries": retries}
        shared["resources"] = {"train": resources or {}}
        run = mock_run(cluster, name=name, train=training, **shared)
        run.files.write(
            f"{run.dir}/script.json", json.dumps([(*line, [0.01])[:3] for line in script]).encode()
        )
        return run

    return opened


@pytest.fixture
def engine(tmp_path, corpus):
    """Trains a small job in `tmp_path/name`. `on_step` is called after each step."""
    import torch
    import torch.distributed as dist

    from jobs.train.engines.torch import loop
    from jobs.train.world import join

    def train(name="run", on_step=None, fork=None, corpus=corpus, **settings):
        job = make_job(tmp_path / name, corpus, **settings)
        job.fork, job.skips = fork, job.settings.skips
        world = join(job)
        torch.set_num_threads(1)
        return loop.train(job, world, Mock(beat=on_step or Mock()), time.monotonic())

    handler, threads = signal.getsignal(signal.SIGTERM), torch.get_num_threads()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield train
    dist.destroy_process_group()
    signal.signal(signal.SIGTERM, handler)
    torch.set_num_threads(threads)
