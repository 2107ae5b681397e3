import pytest

from tasks.reporting.report import Display
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.training.samples import make_corpus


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
