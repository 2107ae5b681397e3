"""A run that its time will end cools down first. The clock is the test's, and each step takes a second."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from jobs.train import pacing
from jobs.train.checkpoints import store
from tests.train.samples import events_in, largest_difference

pytestmark = pytest.mark.slow
LONG = {"max_steps": 100_000, "checkpoint_every": 4, "optimizer": {"lr": 0.02}, "validate_every": 1000}


class Killed(Exception):
    pass


@pytest.fixture
def timed(engine, monkeypatch):
    """Trains by a clock that only steps move. `kill_after` counts the steps of this call."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 0))
    begin = pacing.Pacing.__init__
    monkeypatch.setattr(pacing.Pacing, "__init__", lambda self, job, _, *rest: begin(self, job, 0, *rest))
    vote = pacing.Pacing.vote
    monkeypatch.setattr(
        pacing.Pacing, "vote", lambda self, step, first, _, leads: vote(self, step, first, 0, leads)
    )

    def train(name, step_seconds=1, start_up=0, kill_after=None, **settings):
        clock.now, steps = start_up, []

        def on_step():
            clock.now += step_seconds
            steps.append(None)
            if len(steps) == kill_after:
                raise Killed

        return engine(name, on_step, **LONG | settings)

    return train


def test_it_ends_in_time_with_a_lower_loss_than_the_same_steps_without_a_cooldown(timed, engine, capsys):
    cooled = timed("cooled", max_time=150).checkpoint
    events = events_in(capsys.readouterr().out, "step")
    start, end = cooled.timed_cooldown.start, cooled.timed_cooldown.end
    assert (start, end, cooled.step) == (135, 151, 151)
    assert events[start - 1]["lr"] == pytest.approx(0.02, rel=1e-3)
    assert (events[-1]["lr"], events[-1]["total"]) == (pytest.approx(0.002), end)
    assert max(each["seconds_left"] for each in events) <= 150
    uncooled = engine(
        "uncooled", **LONG | {"max_steps": end, "optimizer": {"lr": 0.02, "decay_steps": 100_000}}
    )
    assert cooled.validation_loss < uncooled.checkpoint.validation_loss - 0.02


def test_a_kill_during_the_cooldown_repeats_it_whatever_the_clock_then_says(timed):
    whole = timed("whole", max_time=60)
    with pytest.raises(Killed):
        timed("killed", max_time=60, kill_after=59)
    resumed = timed("killed", max_time=60, start_up=500, step_seconds=7)
    assert resumed.checkpoint.timed_cooldown == whole.checkpoint.timed_cooldown
    assert largest_difference(whole.checkpoint.path, resumed.checkpoint.path) == 0


def test_more_time_goes_on_from_before_the_cooldown(timed, tmp_path):
    first = timed("run", max_time=30, keep_checkpoints=1).checkpoint
    assert first.timed_cooldown.start in [each.step for each in store.kept(f"{tmp_path}/run/checkpoints")]
    longer = timed("run", max_time=0, max_steps=40, optimizer={"lr": 0.02, "decay_steps": 100_000})
    always = timed("always", max_steps=40, optimizer={"lr": 0.02, "decay_steps": 100_000})
    assert largest_difference(longer.checkpoint.path, always.checkpoint.path) == 0
    assert list(tmp_path.glob(f"run/cooled-*/{Path(first.path).name}"))


def test_a_restart_that_uses_up_the_time_still_ends_with_a_cooldown(timed):
    with pytest.raises(Killed):
        timed("run", max_time=100, kill_after=86)
    cooldown = timed("run", max_time=100, start_up=50).checkpoint.timed_cooldown
    assert cooldown.end - cooldown.start == 4


def test_a_run_that_ends_in_time_keeps_its_own_schedule(timed):
    assert timed("run", max_time=21, max_steps=20).checkpoint.timed_cooldown is None
