"""Damaged files, a failing disk and other runs never cause a second job, or end a healthy one."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from blocks.cluster import Unreachable
from blocks.job import JobRef, State, Status
from blocks.local_files import LocalFiles
from blocks.mock.settings import MockSettings
from jobs.contract.errors import Cancelled, Mistake
from jobs.contract.events import TAG
from tasks.runs.control import cancel_run
from tasks.runs.html import render_report
from tasks.runs.opening import open_run
from tasks.runs.status import current_state
from tasks.runtime.tracker import Tracker
from tasks.runtime.work import Attempt, Observer
from tasks.settings import RunSettings
from tests.conftest import wait_for
from tests.runtime.shell_work import (
    FIRST_TRY,
    WAIT_FOR_GATE,
    download,
    leave_running,
    open_gate,
    shell_work,
    starts,
    tokenize,
)


def live(run):
    return [job.id for job in run.scheduler.live_jobs("pf-")]


def cancel(run):
    return cancel_run(run.cluster, run.cluster.connect(), run.dir)


def shared_work(run, script, **options):
    work, folder = shell_work(run, script, **options), f"{run.data_dir}/shared"
    return replace(work, folder=folder, job=replace(work.job, env={"HERE": folder}))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")])
def test_a_new_attempt_never_inherits_the_outcome_of_a_lost_entry(mock_run, monkeypatch, damage):
    run = mock_run()
    work = shell_work(run, f"{FIRST_TRY} && exit 1\n{WAIT_FOR_GATE}")
    with pytest.raises(Mistake):
        download(run, work)
    damage(Path(work.ledger_folder, "0001.json"))
    leave_running(mock_run(), work, monkeypatch)
    wait_for(lambda: len(starts(work)) == 2)
    third = mock_run()
    attached = download.submit(third, work)
    wait_for(lambda: third.report.state.stages["download"].jobs)
    assert live(run) == ["2"]
    open_gate(work)
    assert attached.result()
    assert starts(work) == [0, 0]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_live_job_whose_entry_is_lost_is_attached_to_or_named(mock_run, monkeypatch, damage):
    run = mock_run()
    work = shell_work(run, WAIT_FOR_GATE)
    leave_running(run, work, monkeypatch)
    damage(Path(work.ledger_folder, "0001.json"))
    [copy] = Path(work.ledger_folder).glob("0001-*/released")
    content = copy.read_bytes()
    # As the first release left it.
    copy.write_text("")
    with pytest.raises(Mistake, match="its job 1 is still at work"):
        download(mock_run(), work)
    copy.write_bytes(content)
    open_gate(work)
    download(mock_run(), work)
    assert starts(work) == [0]


@pytest.mark.parametrize(
    "name", ["run.json", "live/*.json", "work/ledger/0001.json", "work/ledger/*/stop.json"]
)
def test_no_damaged_file_keeps_cancel_from_the_scheduler(mock_run, monkeypatch, name):
    run = mock_run()
    work = shell_work(run, WAIT_FOR_GATE)
    leave_running(run, work, monkeypatch)
    if name.endswith("stop.json"):
        Path(run.ledger(work.ledger_folder).latest().job.folder, "stop.json").touch()
    next(Path(run.dir).glob(name)).write_text("")
    assert (cancel(run), live(run)) == (["1"], [])
    assert current_state(run.cluster.connect(), run.dir).status == "cancelled"


@pytest.mark.parametrize(
    "error", [Mistake("No space left on device.", "disk_full"), Unreachable("Stale file handle.")]
)
def test_cancel_reaches_the_scheduler_when_nothing_can_be_written(mock_run, monkeypatch, error):
    def refuse(*arguments, **options):
        raise error

    run = mock_run()
    leave_running(run, shell_work(run, WAIT_FOR_GATE), monkeypatch)
    with monkeypatch.context() as patch:
        for method in ("write", "create", "write_many"):
            patch.setattr(LocalFiles, method, refuse)
        assert (cancel(run), live(run)) == (["1"], [])


def test_a_cancel_mark_from_a_clock_that_runs_ahead_blocks_no_restart(mock_run):
    run = mock_run()
    Path(run.dir, "cancelled").write_text(json.dumps({"format": 1, "at": time.time() + 86400}))
    assert download(mock_run(), shell_work(run))


def test_a_damaged_view_is_left_out_of_the_report(mock_run):
    run = mock_run()
    for name, content in {"a": b"", "b": b'{"kind": "table"}', "c": b"\xff["}.items():
        run.files.write(f"{run.dir}/views/train.{name}.json", content)
    assert "sample" in render_report(run.files, run.report.state)


def test_shared_work_lives_while_any_run_needs_it(mock_run):
    first, second = mock_run(name="first"), mock_run(name="second")
    work = shared_work(first, WAIT_FOR_GATE)
    futures = [download.submit(run, work) for run in (first, second)]
    wait_for(lambda: starts(work) and all(run.dispatcher.markers.announced() for run in (first, second)))
    assert cancel(first) == []
    with pytest.raises(Cancelled):
        futures[0].result()
    assert len(live(second)) == 1
    assert len(cancel(second)) == 1
    with pytest.raises(Cancelled):
        futures[1].result()
    assert (live(second), starts(work)) == ([], [0])


def test_a_run_that_joins_shared_work_as_it_is_cancelled_starts_it_again(mock_run, monkeypatch):
    first, second = mock_run(name="first"), mock_run(name="second")
    work = shared_work(first, f"{FIRST_TRY} && {WAIT_FOR_GATE}")
    leave_running(first, work, monkeypatch)
    joined = download.submit(second, work)
    wait_for(lambda: second.dispatcher.witnessed(second.ledger(work.ledger_folder).latest()))
    monkeypatch.setattr("tasks.runtime.markers.Markers.needed_by_others", lambda *arguments: False)
    cancel(first)
    assert joined.result()
    assert starts(work) == [0, 0]


def test_an_input_that_is_removed_under_a_queued_job_is_made_again(mock_run):
    run = mock_run()
    first = shell_work(run, intermediate=True)
    [made] = download(run, first)
    script = f'{FIRST_TRY} && rm "{made.path}"\ncat "{made.path}" || exit 1'
    assert tokenize(run, shell_work(run, script, "tokens", inputs=lambda _: made.paths()))
    assert starts(first) == [0, 0]


@pytest.mark.parametrize("name", ["out-0", "records/0.json"])
def test_an_emptied_result_or_record_is_made_again(mock_run, name):
    work = shell_work(mock_run())
    download(mock_run(), work)
    Path(work.folder, name).write_text("")
    download(mock_run(), work)
    assert (starts(work), Path(work.folder, "out-0").read_text()) == ([0, 0], "made\n")


def test_a_job_that_writes_a_damaged_record_is_not_started_for_ever(mock_run):
    run = mock_run()
    work = shell_work(run, 'mkdir -p "$PF_RECORDS"; echo "[" >"$PF_RECORDS/0.json"; exit')
    with pytest.raises(Mistake, match="damaged"):
        download(run, work)
    assert starts(work) == [0]


def test_noisy_peers_do_not_starve_the_log_of_rank_0(mock_run, monkeypatch):
    class Steps(Observer):
        seen = []

        def event(self, element, event):
            self.seen.append(event["step"])

    run, nodes = mock_run(), 100
    folder = Path(run.dir, "job")
    folder.mkdir()
    job = JobRef(id="1", name="pf", folder=str(folder), elements=(0,))
    attempt = Attempt(number=1, records="records", job=job, submitted=0)
    tracker = Tracker(run.cluster.connect(), attempt, Steps(), run.report, 0)
    for step in range(1, 6):
        for rank in range(nodes):
            with (folder / f"0.{rank}.log").open("a") as log:
                event = {"kind": "step", "step": step, "total": 5, "loss": 1.0}
                print("noise " * 200 if rank else TAG + json.dumps(event), file=log)
        tracker.update({0: Status(State.RUNNING)})
        assert Steps.seen[-1] == step
    assert all(reader.offset for reader in tracker._readers.values())


def test_a_refused_command_leaves_a_finished_run_done(tmp_path):
    cluster = MockSettings(workdir=str(tmp_path))
    with open_run(RunSettings(), cluster) as run:
        download(run, shell_work(run))
    before = Path(run.dir, "run.json").read_bytes()
    with (
        pytest.raises(Mistake, match="needs the output"),
        open_run(RunSettings(stages=["tokenize"]), cluster) as run,
    ):
        tokenize(run, shell_work(run, name="tokens"), download(run, shell_work(run, name="other")))
    assert Path(run.dir, "run.json").read_bytes() == before
