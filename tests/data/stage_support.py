from blocks.mock.settings import MockSettings
from tasks.data.stages import download, extract, tokenize
from tasks.reporting.report import Display, displaying
from tasks.runs.opening import open_run
from tasks.settings import RunSettings

ALL = ("download", "extract", "tokenize")
DIRECT = ("download", "tokenize")


class Prepared(Display):
    """Runs the data stages on a mock in `folder/runs`, as a flow does, and keeps what it shows."""

    def __init__(self, folder, stages=ALL, name="run", secrets=None, env=None, **data):
        self.notes, self.tables = [], {}
        settings = RunSettings(name=name, stages=list(stages), data=data, secrets=secrets or {}, retries=0)
        cluster = MockSettings(workdir=str(folder / "runs"), env=env or {})
        with displaying(self), open_run(settings, cluster, [download, extract, tokenize]) as self.run:
            self.corpus = tokenize(self.run, extract(self.run, download(self.run)))
        self.stages = self.run.report.state.stages
        self.statuses = [self.stages[name].status for name in ALL]

    def note(self, stage, text):
        self.notes.append(text)

    def publish(self, stage, view):
        self.tables[view.key] = view.rows

    def elements(self, stage):
        """Those of the stage's last job."""
        return self.run.ledger(self.stages[stage].ledgers[-1]).latest().job.elements
