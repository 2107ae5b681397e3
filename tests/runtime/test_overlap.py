"""Stages of one run that go at once."""

import threading
from pathlib import Path

import pytest

from blocks.job import State
from blocks.mock.settings import MockSettings
from flows.pipeline import run_pipeline
from jobs.contract.errors import Cancelled, Mistake
from tasks.runs.opening import open_run
from tasks.runs.status import current_state
from tasks.settings import RunSettings
from tasks.validate.stage import Unfit, validate
from tests.conftest import wait_for
from tests.runtime.shell_work import WAIT_FOR_GATE, download, open_gate, shell_work, starts, tokenize


def outcome_of(run, work):
    return run.ledger(work.ledger_folder).head().outcome


def test_one_poll_covers_the_jobs_of_all_stages(mock_run, monkeypatch):
    run = mock_run()
    works = [shell_work(run, WAIT_FOR_GATE, name) for name in ("a", "b", "c")]
    futures = [
        stage.submit(run, work) for stage, work in zip((download, tokenize, tokenize), works, strict=True)
    ]
    wait_for(lambda: all(map(starts, works)) and len(run.dispatcher.watcher._jobs) == 3)
    polls, real = [], run.scheduler.poll
    monkeypatch.setattr(run.scheduler, "poll", lambda jobs: polls.append(len(jobs)) or real(jobs))
    wait_for(lambda: len(polls) >= 5)
    assert set(polls) == {3}
    for work in works:
        open_gate(work)
    assert all(future.result() for future in futures)
    stages = run.report.state.stages
    assert [(stages[name].status, len(stages[name].jobs)) for name in ("download", "tokenize")] == [
        ("done", 1),
        ("done", 2),
    ]


def test_a_failure_sees_a_running_job_to_its_end_and_cancels_a_queued_one(tmp_path):
    cluster = MockSettings(workdir=str(tmp_path), nodes=2)

    def flow():
        with open_run(RunSettings(), cluster) as run:
            running = shell_work(run, WAIT_FOR_GATE, "running")
            queued = shell_work(run, name="queued", job={"nodes": 2})
            seen.extend([run, running, queued])
            download.submit(run, running)
            wait_for(lambda: starts(running))
            download.submit(run, queued)
            wait_for(lambda: len(run.report.state.stages["download"].jobs) == 2)
            threading.Thread(
                target=lambda: wait_for(lambda: outcome_of(run, queued)) and open_gate(running)
            ).start()
            tokenize(run, shell_work(run, "exit 3", "failing"))

    seen = []
    with pytest.raises(Mistake, match="exit code 3"):
        flow()
    run, running, queued = seen
    assert outcome_of(run, running).failure is None
    assert (outcome_of(run, queued).failure.kind, starts(queued)) == ("cancelled", [])
    assert not run.scheduler.live_jobs("pf-")
    assert current_state(cluster.connect(), run.dir).status == "failed"


def test_a_stopped_flow_wakes_its_stages_and_leaves_their_jobs(tmp_path, mock_run):
    def flow():
        with open_run(RunSettings(), MockSettings(workdir=str(tmp_path / "runs"))) as run:
            download.submit(run, work)
            wait_for(lambda: starts(work))
            raise SystemExit

    work = shell_work(mock_run(), WAIT_FOR_GATE)
    with pytest.raises(SystemExit):
        flow()
    open_gate(work)
    download(mock_run(), work)
    assert starts(work) == [0]


def test_a_closed_run_starts_nothing(tmp_path):
    with open_run(RunSettings(), MockSettings(workdir=str(tmp_path))) as run:
        work = shell_work(run)
    with pytest.raises(Cancelled, match="closed"):
        download(run, work)
    assert starts(work) == []


def test_jobs_that_take_their_nodes_one_by_one_do_so_in_turn(mock_run, monkeypatch):
    monkeypatch.setattr(MockSettings, "gang_schedules", False)
    run = mock_run({"nodes": 2})
    run.nodes.drain("node-01", "full")
    works = [shell_work(run, name=name, job={"nodes": 2}) for name in ("first", "second")]
    futures = [download.submit(run, work) for work in works]
    wait_for(lambda: len(run.report.state.stages["download"].jobs) == 2)
    jobs = [run.ledger(work.ledger_folder).latest().job for work in works]

    def reasons():
        return sorted(
            each[0].reason for each in run.scheduler.poll(jobs).values() if each[0].state is State.WAITING
        )

    wait_for(lambda: reasons() == ["for free nodes", "held"])
    run.nodes.resume("node-01")
    assert all(future.result() for future in futures)


@pytest.mark.slow
def test_validation_waits_for_the_node_that_a_data_job_has(mock_run):
    run = mock_run({"nodes": 2}, validation={"start_within": 20, "nccl": False})
    work = shell_work(run, WAIT_FOR_GATE, "../data/shared")
    work = type(work)(**vars(work) | {"folder": f"{run.data_dir}/shared"})
    Path(run.dir).mkdir(exist_ok=True)
    Path(work.folder).mkdir(parents=True)
    downloaded = download.submit(run, work)
    wait_for(lambda: starts(work))
    health = validate.submit(run)
    wait_for(lambda: list(Path(run.dir).glob("validate/*/dcgm/ledger/*/1.exit")))
    assert run.dispatcher.preparing()
    open_gate(work)
    assert [node.verdict for node in health.result().nodes.values()] == ["healthy", "healthy"]
    assert downloaded.result()


@pytest.mark.slow
def test_data_jobs_do_not_wait_for_ever_on_a_cluster_that_was_found_unfit(tmp_path):
    cluster = MockSettings(workdir=str(tmp_path), nodes=1)
    cluster.connect().nodes.drain("node-00", "broken")
    with pytest.raises(Unfit, match="no node could be tested"):
        run_pipeline(RunSettings(stages=["validate", "download"]), cluster)
    assert not cluster.connect().scheduler.live_jobs("pf-")
