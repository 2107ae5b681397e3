"""The job that waits behind one with a time limit, and what `status` says while no flow is there."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from blocks.mock.spool import NodeMark, Spool
from tasks.lineage.training_state import training_ledger
from tasks.reporting.redaction import Redactor
from tasks.runs.control import cancel_run
from tasks.runs.log_view import stage_log
from tasks.runs.status import standing
from tasks.runtime.watcher import Detached
from tasks.train.stage import train
from tests.conftest import wait_for

pytestmark = pytest.mark.slow
LIMIT = {"time_limit": "1h"}


@contextmanager
def flow_that_dies(run, corpus):
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(train, run, corpus, None)
        try:
            yield
        finally:
            run.dispatcher.watcher.detach()
    with pytest.raises(Detached):
        training.result()
    run.report.state.follower = None
    run.report.changed()


def queued(run, attempt=1):
    return wait_for(lambda: list(Path(run.dir).glob(f"train/ledger/{attempt:04d}-*/successor.json")))[0]


def open_gate(run, attempt=1):
    Path(run.dir, f"gate-{attempt}").touch()


def at_rest(run):
    wait_for(lambda: not run.scheduler.live_jobs("pf-"))
    return standing(run.cluster.connect(), run.dir)


def logs(run):
    return "\n".join(stage_log(run.cluster, run.cluster.connect(), run.dir, None, False, Redactor()))


def test_it_has_no_entry_until_the_limit_and_then_needs_no_flow(scripted, corpus):
    script = (4, "gate:timed_out"), (6, "done")
    run = scripted(*script, resources=LIMIT)
    with flow_that_dies(run, corpus):
        queued(run)
        wait_for(lambda: Path(run.dir, "checkpoints/step-00000004").exists())
        assert (len(run.scheduler.live_jobs("pf-")), training_ledger(run).head().number) == (2, 1)
    open_gate(run)
    state = at_rest(run)
    assert (state.state, state.step, state.stages["train"].status) == ("interrupted", 6, "done")
    assert [(row["cause"], row["step"], row["steps lost"]) for row in state.interruptions] == [
        ("timed_out", 4, 0)
    ]

    again = scripted(*script, resources=LIMIT)
    assert train(again, corpus, None).steps == 6
    assert [outcome.failure and outcome.failure.cause for _, outcome in training_ledger(run).history()] == [
        "timed_out",
        None,
    ]
    assert not list(Path(run.dir, "live").iterdir())


@pytest.mark.parametrize("ending", ["done", "preempted"])
def test_after_any_other_ending_it_runs_nothing(scripted, corpus, ending):
    run = scripted((6, f"gate:{ending}"), resources=LIMIT)
    with flow_that_dies(run, corpus):
        queued(run)
    open_gate(run)
    at_rest(run)
    assert training_ledger(run).head().number == 1
    assert not any("resumed" in log.read_text() for log in Path(run.dir).glob("train/ledger/0002-*/0.log"))


def test_a_flow_takes_it_up_and_tells_of_the_restart(scripted, corpus, witness):
    run = scripted((4, "gate:timed_out"), resources=LIMIT)
    seen = witness(run)
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(train, run, corpus, None)
        folder = queued(run).read_text()
        open_gate(run)
        assert training.result().steps == 6
    assert training_ledger(run).latest().job.folder.removeprefix(run.dir) in folder
    assert seen.messages == ["run restarts (timed_out)", "run is trained"]
    assert at_rest(run).jobs == []


def test_other_settings_replace_it_and_cancel_removes_it(scripted, corpus):
    script = (4, "gate:timed_out")
    with flow_that_dies(run := scripted(script, resources=LIMIT), corpus):
        before = queued(run).read_text()
    with flow_that_dies(again := scripted(script, resources=LIMIT, checkpoint_every=1), corpus):
        wait_for(lambda: queued(run).read_text() != before and len(run.scheduler.live_jobs("pf-")) == 2)
    assert len(cancel_run(again.cluster, again.cluster.connect(), again.dir)) == 2
    assert (at_rest(run).state, training_ledger(run).head().number) == ("cancelled", 1)


def test_status_after_a_time_limit_with_no_flow(scripted, corpus):
    run = scripted((18, "gate:timed_out", [2.0]), max_steps=60)
    with flow_that_dies(run, corpus):
        wait_for(lambda: standing(run.cluster.connect(), run.dir).step == 18)
    alone = standing(run.cluster.connect(), run.dir)
    assert (alone.status, alone.followed, [job.id for job in alone.jobs]) == ("running", False, ["1"])
    open_gate(run)
    at_rest(run)
    before = {path: path.stat().st_mtime_ns for path in Path(run.dir).rglob("*")}
    state = at_rest(run)
    assert {path: path.stat().st_mtime_ns for path in Path(run.dir).rglob("*")} == before
    assert (state.status, state.state, state.controller) == ("failed", "interrupted", None)
    assert (state.step, state.max_steps, state.checkpoint_step) == (18, 60, 18)
    assert (state.loss, state.seconds_left) == (pytest.approx(1 / 18), 84)
    assert (state.stages["train"].interrupted, state.stages["train"].jobs) == (True, ["1"])
    assert state.facts()["interruptions"].text == "timed_out at step 18 (0 lost)"
    assert "`resume`" in state.next
    assert "[step] step=18" in logs(run)


def test_status_after_a_lost_node_with_no_flow(scripted, corpus):
    run = scripted((5, "wait"))
    with flow_that_dies(run, corpus):
        wait_for(lambda: standing(run.cluster.connect(), run.dir).step == 5)
    Spool(Path(run.cluster.workdir, ".mock")).mark("node-00", NodeMark(state="down"))
    state = at_rest(run)
    assert (state.state, state.step, state.checkpoint_step) == ("interrupted", 5, 4)
    assert state.facts()["interruptions"].text == "node_failed at step 5 (1 lost)"
    assert "job 1 lost a node" in state.error
