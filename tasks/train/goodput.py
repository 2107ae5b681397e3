"""Every second of training, from its first job's submission to its last one's end, under one kind."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from jobs.contract.pace import RoundTiming
from tasks.train.attempt_metrics import AttemptHistory, AttemptMetrics, kept_steps

KINDS = ("queue", "start_up", "compile", "saves", "validation", "detection", "restart", "repeated_steps")
UNKNOWN_OUTPUTS: dict[str, Any] = {
    **dict.fromkeys(("goodput", "seconds", "useful_seconds", "spare_node_hours")),
    "lost_seconds": {},
}
"""What stands in for `Account.outputs()` when the goodput isn't known."""


@dataclass
class Account:
    """Times come from several clocks, so each only moves a cursor forward, and the kinds always add up."""

    useful: float = 0
    lost: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    spare_seconds: float = 0
    _cursor: float = 0
    _end: float = 0

    @property
    def wall(self) -> float:
        return self.useful + sum(self.lost.values())

    @property
    def goodput(self) -> float:
        return self.useful / self.wall if self.wall else 0.0

    def outputs(self) -> dict[str, Any]:
        useful, lost = round(self.useful, 3), {kind: round(seconds, 3) for kind, seconds in self.lost.items()}
        return {
            "goodput": round(self.goodput, 4),
            "seconds": round(useful + sum(lost.values()), 3),
            "useful_seconds": useful,
            "lost_seconds": lost,
            "spare_node_hours": round(self.spare_seconds / 3600, 6),
        }

    def add(self, entry: AttemptHistory, kept: int, end: float, follows_a_failure: bool) -> None:
        attempt, outcome, metrics = entry
        self._cursor = self._cursor if follows_a_failure else attempt.submitted
        self._end = end = max(end, self._cursor)
        self._until(attempt.submitted, "restart")
        timings = metrics.timings
        has_run = (
            timings or metrics.rounds or (outcome and any(each.nodes for each in outcome.endings.values()))
        )
        started = (outcome and outcome.started) or metrics.started or (attempt.submitted if has_run else end)
        self._until(started, "queue")
        waiting, kept_of = "start_up", metrics.kept_by_round(kept)
        for number in range(1 + max([*timings, *metrics.restarts], default=0)):
            if timing := timings.get(number):
                self._until(timing.ready, waiting)
                self._train(timing, kept_of[number])
                waiting = "detection"
            if restart := metrics.restarts.get(number):
                self._until(restart.noticed, "restart" if restart.failure.cause.is_blameless else waiting)
                waiting = "restart"
        self._until(end, _last_kind(entry) if waiting == "detection" else waiting)
        times = [*(each.began for each in metrics.rounds), end]
        # A spare is paid for from the job's start, and not only once the first round has named it.
        times[0] = min(times[0], started)
        for each, (first, last) in zip(metrics.rounds, pairwise(times), strict=True):
            self.spare_seconds += each.spares * max(0.0, last - first)

    def _advance(self, moment: float) -> float:
        before, self._cursor = self._cursor, min(max(moment, self._cursor), self._end)
        return self._cursor - before

    def _until(self, moment: float, kind: str) -> None:
        self.lost[kind] += self._advance(moment)

    def _train(self, timing: RoundTiming, kept: int) -> None:
        left = self._advance(timing.time)
        steps, later = timing.step - timing.resumed, timing.step - timing.first_step
        stepping = timing.time - timing.ready - timing.saves - timing.validation - timing.first_seconds
        usual = stepping / later * (timing.first_step - timing.resumed) if later > 0 else timing.first_seconds
        compiling = max(0.0, timing.first_seconds - usual) if timing.first_step else 0.0
        for kind, seconds in (
            ("saves", timing.saves),
            ("validation", timing.validation),
            ("compile", compiling),
        ):
            self.lost[kind] += (taken := min(left, seconds))
            left -= taken
        share = min(1.0, max(0, kept - timing.resumed) / steps) if steps > 0 else 0.0
        self.useful += left * share
        self.lost["repeated_steps"] += left * (1 - share)


def account_for(history: list[AttemptHistory], now: float) -> Account | None:
    """Add up a run's attempts. The time between a run's stop and someone starting it again is left out.

    So is a job that took steps without reporting its timings, as those of the first release did. If no other
    job has reported any, the goodput isn't known, and the result is None.
    """
    all_metrics = [each.metrics for each in history]
    if any(each.lacks_timings for each in all_metrics) and not any(each.timings for each in all_metrics):
        return None
    if history and not history[-1].outcome:
        all_metrics[-1] = all_metrics[-1].model_copy(update={"saved": all_metrics[-1].step})
    account, follows_a_failure = Account(), False
    for entry, kept in zip(history, kept_steps(all_metrics) if history else [], strict=True):
        _, outcome, metrics = entry
        if metrics.lacks_timings:
            follows_a_failure = False
            continue
        account.add(entry, kept, outcome.ended if outcome else _seen_until(metrics, now), follows_a_failure)
        follows_a_failure = bool(
            outcome and outcome.failure and outcome.failure.is_transient and not outcome.final
        )
    return account


def _seen_until(metrics: AttemptMetrics, now: float) -> float:
    """Whether the time since a live job's last step is useful will show only later."""
    current = metrics.timings.get(max(0, len(metrics.rounds) - 1))
    return current.time if current else now


def _last_kind(entry: AttemptHistory) -> str:
    """Return the kind of lost time that lies between the end of training and the end of its job."""
    failure = entry.outcome and entry.outcome.failure
    if not failure:
        return "saves"
    return "restart" if failure.cause.is_blameless or failure.kind == "cancelled" else "detection"
