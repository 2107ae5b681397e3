"""What `status` and `cancel` make of a run that several flows have touched."""

from pathlib import Path

import pytest

from blocks.mock.settings import MockSettings
from jobs.contract.errors import Cancelled, Mistake
from tasks.runs.control import cancel_run
from tasks.runs.opening import admitted, open_run
from tasks.runs.status import current_state
from tasks.settings import RunSettings
from tests.runtime.shell_work import WAIT_FOR_GATE, download, leave_running, shell_work, tokenize


@pytest.fixture
def cluster(tmp_path):
    return MockSettings(workdir=str(tmp_path / "runs"))


def state_of(cluster):
    return current_state(cluster.connect(), f"{cluster.workdir}/sample")


def test_doing_one_stage_does_not_make_a_failed_run_done(cluster):
    with pytest.raises(Mistake), open_run(RunSettings(), cluster) as run:
        tokenize(run, shell_work(run, "exit 1", name="tokens"))
    with open_run(RunSettings(stages=["download"]), cluster) as run:
        download(run, shell_work(run))
    assert run.report.state.status == "done"
    assert (state_of(cluster).status, state_of(cluster).stages["download"].status) == ("failed", "done")


def test_a_cancel_that_comes_while_the_flow_starts_counts(cluster):
    with open_run(RunSettings(), cluster) as run:
        pass
    with admitted(RunSettings(), cluster, ()):
        cancel_run(cluster, cluster.connect(), run.dir)
        with pytest.raises(Cancelled), open_run(RunSettings(), cluster):
            pass


def test_a_refused_flow_leaves_the_state_of_the_live_one(cluster, mock_run, monkeypatch):
    live = mock_run()
    leave_running(live, shell_work(live, WAIT_FOR_GATE), monkeypatch)
    before = Path(live.dir, "run.json").read_text()
    with pytest.raises(Mistake, match="still at work"), open_run(RunSettings(), cluster) as run:
        download(run, shell_work(run, name="other"))
    assert Path(live.dir, "run.json").read_text() == before


def test_cancel_needs_no_stored_state(cluster, mock_run, monkeypatch):
    run = mock_run()
    leave_running(run, shell_work(run, WAIT_FOR_GATE), monkeypatch)
    Path(run.dir, "run.json").unlink()
    assert cancel_run(cluster, cluster.connect(), run.dir) == ["1"]


def test_a_state_that_cannot_be_written_stops_nothing(mock_run):
    run = mock_run()
    Path(run.dir, "run.json").unlink()
    Path(run.dir, "run.json").mkdir()
    assert download(run, shell_work(run))
    Path(run.dir, "run.json").rmdir()
    run.report.changed()
