import json

import pytest

from tasks.reporting.report import Display
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.training.samples import make_corpus, small_training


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
