"""A connection that is cut while no stage is running."""

from pathlib import Path

import pytest

from blocks import connecting
from blocks.cluster import Unreachable
from blocks.local_files import LocalFiles
from blocks.mock.settings import MockSettings
from tasks.runs.opening import open_run
from tasks.runtime.stage import Missing
from tasks.settings import RunSettings
from tests.runtime.shell_work import download, shell_work, starts


@pytest.fixture
def cut(monkeypatch):
    """Makes the next calls of a method fail."""
    monkeypatch.setattr(connecting, "_RECONNECT_PAUSES", (0, 0, 0))

    def plant(owner, method, times=1):
        real, failures = getattr(owner, method), [Unreachable("cut")] * times

        def failing(*args):
            if failures:
                raise failures.pop()
            return real(*args)

        monkeypatch.setattr(owner, method, failing)

    return plant


@pytest.mark.parametrize(("owner", "method"), [(MockSettings, "connect"), (LocalFiles, "read")])
def test_a_cut_as_the_run_opens_is_outlasted(mock_run, cut, owner, method):
    cut(owner, method)
    run = mock_run()
    download(run, work := shell_work(run))
    assert starts(work) == [0]


def test_a_cluster_that_never_answers_is_reported(mock_run, cut):
    cut(MockSettings, "connect", times=4)
    with pytest.raises(Unreachable):
        mock_run()


def test_a_long_cut_while_an_earlier_output_is_looked_up(mock_run, cut):
    earlier = mock_run()
    download(earlier, shell_work(earlier))
    run = mock_run(stages=["tokenize"])
    cut(LocalFiles, "read_many", times=8)
    assert not isinstance(download(run, shell_work(run)), Missing)


def test_a_long_cut_as_the_run_closes_loses_no_report(tmp_path, cut):
    with open_run(RunSettings(), MockSettings(workdir=str(tmp_path))) as run:
        cut(LocalFiles, "read", times=8)
    assert Path(run.dir, "report.html").exists()
