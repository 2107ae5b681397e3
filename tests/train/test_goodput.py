"""Where the time went, and what a flow makes of a job that it didn't watch."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from blocks.job import JobRef
from jobs.contract.failures import Failure
from jobs.contract.pace import RoundTiming
from jobs.contract.rounds import Restart
from jobs.contract.train import Checkpoint
from jobs.train.checkpoints import store
from tasks.lineage.training_state import training_ledger
from tasks.runtime.tracker import Tracker
from tasks.runtime.work import Attempt, Outcome, Success
from tasks.train.attempt_metrics import AttemptHistory, AttemptMetrics, RoundMetrics, read_attempts
from tasks.train.goodput import account_for
from tasks.train.history import interruptions
from tasks.train.stage import train
from tests.conftest import wait_for
from tests.runs.study import in_the_background


def entry(submitted, started, ended, ending, **metrics):
    job = JobRef(id="1", name="", folder="", elements=(0,))
    outcome = Outcome(endings={0: ending}, started=started, ended=ended)
    return AttemptHistory(
        Attempt(number=1, records="r", job=job, submitted=submitted), outcome, AttemptMetrics(**metrics)
    )


def timing(number, resumed, ready, step, saves=0, validation=0):
    """Of steps of 10 s, after 30 s of compiling."""
    time = ready + 30 + 10 * (step - resumed) + saves + validation
    times = {"ready": ready, "first_seconds": 40, "time": time, "saves": saves, "validation": validation}
    return RoundTiming(round=number, resumed=resumed, first_step=resumed + 1, step=step, **times)


def two_jobs():
    hang = Restart(failure=Failure(kind="fault", cause="hang", message="It hung."), noticed=1400)
    rounds = [
        RoundMetrics(began=1100, nodes=2, spares=2),
        RoundMetrics(began=1410, nodes=2, spares=1, snapshot=15, after=hang),
    ]
    timings = {0: timing(0, 0, 1120, 18, saves=4, validation=6), 1: timing(1, 15, 1420, 27)}
    lost = Failure(kind="fault", cause="node_failed")
    first = entry(1000, 1100, 1600, lost, step=27, saved=20, timings=timings, rounds=rounds)
    done = {"resumed": 20, "step": 30, "saved": 30, "timings": {0: timing(0, 20, 1720, 30, saves=9)}}
    return [first, entry(1650, 1700, 1860, Success(), **done)]


def test_every_second_is_of_one_kind():
    assert account_for(two_jobs(), now=9999).outputs() == {
        "goodput": round(300 / 860, 4),
        "seconds": 860,
        "useful_seconds": 300,
        "lost_seconds": {
            "queue": 100 + 50,
            "start_up": 20 + 20,
            "compile": 3 * 30,
            "saves": 4 + 9 + 1,
            "validation": 6,
            "detection": 60 + 30,
            "restart": 20 + 50,
            "repeated_steps": 30 + 70,
        },
        "spare_node_hours": round((2 * 310 + 190) / 3600, 6),
    }
    assert [(row["cause"], row["step"], row["steps lost"]) for row in interruptions(two_jobs())] == [
        ("hang", 18, 3),
        ("node_failed", 27, 7),
    ]


def test_a_persons_pause_is_not_the_runs():
    first, second = two_jobs()
    first.outcome.final = True
    assert account_for([first, second], now=9999).wall == 810


def test_a_job_that_reported_no_timings_has_no_goodput():
    first, second = two_jobs()
    first.metrics.timings = {}
    assert account_for([first], now=9999) is None
    account = account_for([first, second], now=9999)
    assert (account.wall, account.useful) == (1860 - 1650, 100)


def test_timings_are_stored_under_the_key_that_earlier_releases_gave_them():
    metrics = two_jobs()[0].metrics
    stored = json.loads(metrics.encode())
    assert (list(stored["stints"]), "timings" in stored) == (["0", "1"], False)
    earlier = json.dumps(stored | {"timed_steps": 3, "timed_seconds": 30}).encode()
    assert AttemptMetrics.decode(earlier, "story.json") == metrics


@pytest.mark.parametrize("seed", range(20))
def test_the_kinds_add_up_whatever_the_nodes_clocks_say(seed):
    chance, history = random.Random(seed), two_jobs()
    for _, _, metrics in history:
        for each in metrics.timings.values():
            skew = chance.uniform(-400, 400)
            each.ready, each.time = each.ready + skew, each.time + skew
    account = account_for(history, now=9999)
    assert account.wall == pytest.approx(860)
    assert min(account.useful, *account.lost.values()) >= 0


def test_a_flow_that_reads_only_the_end_of_a_long_log_charts_all_of_it(
    scripted, corpus, witness, monkeypatch
):
    run = scripted((3000, "done"), max_steps=3000, checkpoint_every=10**6)
    seen, begin = witness(run), Tracker.__init__

    def late(self, connection, attempt, *arguments):
        wait_for(lambda: Path(attempt.job.folder, "0.exit").exists())
        begin(self, connection, attempt, *arguments, replayed_bytes=10_000)

    monkeypatch.setattr(Tracker, "__init__", late)
    train(run, corpus, None)
    steps = [step for step, _ in seen.views["train-loss"].series["training"]]
    assert (steps[0], max(after - before for before, after in pairwise(steps)) < 20, steps[-1] > 2980) == (
        1,
        True,
        True,
    )


def test_steps_that_were_saved_with_no_flow_watching_are_not_lost(scripted, corpus):
    run = scripted((5, "wait"), checkpoint_every=100)
    with in_the_background(lambda: train(run, corpus, None)):
        wait_for(
            lambda: any('"step": 5' in log.read_text() for log in Path(run.dir).glob("train/ledger/*/0.log"))
        )
        run.dispatcher.markers.cancel()
    (folder := store.unfinished_folder(f"{run.dir}/checkpoints")).mkdir(parents=True)
    store.commit(folder, Checkpoint(path="", id="", step=5))
    [row] = interruptions(read_attempts(run.files, training_ledger(run)))
    assert (row["cause"], row["step"], row["steps lost"]) == ("cancelled", 5, 0)
