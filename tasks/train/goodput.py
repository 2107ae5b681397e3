"""Every second of training, from its first job's submission to its last one's end, under one kind."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from jobs.contract.pace import RoundTiming
from tasks.train.attempt_metrics import AttemptHistory, AttemptMetrics, kept_steps

KINDS = ("queue", "start_up", "compile", "saves", "validation", "detection", "restart", "repeated_steps")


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

    def add(self, chapter: AttemptHistory, kept: int, end: float, follows_a_failure: bool) -> None:
        attempt, outcome, story = chapter
        self._cursor = self._cursor if follows_a_failure else attempt.submitted
        self._end = end = max(end, self._cursor)
        self._until(attempt.submitted, "restart")
        stints = story.stints or _guessed(story, end)
        has_run = stints or story.rounds or (outcome and any(each.nodes for each in outcome.endings.values()))
        started = (outcome and outcome.started) or story.started or (attempt.submitted if has_run else end)
        self._until(started, "queue")
        waiting, kept_of = "start_up", story.model_copy(update={"stints": stints}).kept_by_round(kept)
        for number in range(1 + max([*stints, *story.restarts], default=0)):
            if stint := stints.get(number):
                self._until(stint.ready, waiting)
                self._train(stint, kept_of[number])
                waiting = "detection"
            if restart := story.restarts.get(number):
                self._until(restart.noticed, "restart" if restart.failure.cause.is_blameless else waiting)
                waiting = "restart"
        self._until(end, _last_kind(chapter) if waiting == "detection" else waiting)
        times = [*(each.began for each in story.rounds), end]
        for each, (first, last) in zip(story.rounds, pairwise(times), strict=True):
            self.spare_seconds += each.spares * max(0.0, last - first)

    def _advance(self, moment: float) -> float:
        before, self._cursor = self._cursor, min(max(moment, self._cursor), self._end)
        return self._cursor - before

    def _until(self, moment: float, kind: str) -> None:
        self.lost[kind] += self._advance(moment)

    def _train(self, stint: RoundTiming, kept: int) -> None:
        left = self._advance(stint.time)
        steps, later = stint.step - stint.resumed, stint.step - stint.first_step
        stepping = stint.time - stint.ready - stint.saves - stint.validation - stint.first_seconds
        usual = stepping / later * (stint.first_step - stint.resumed) if later > 0 else stint.first_seconds
        compiling = max(0.0, stint.first_seconds - usual) if stint.first_step else 0.0
        for kind, seconds in (
            ("saves", stint.saves),
            ("validation", stint.validation),
            ("compile", compiling),
        ):
            self.lost[kind] += (taken := min(left, seconds))
            left -= taken
        share = min(1.0, max(0, kept - stint.resumed) / steps) if steps > 0 else 0.0
        self.useful += left * share
        self.lost["repeated_steps"] += left * (1 - share)


def account_for(chapters: list[AttemptHistory], now: float) -> Account:
    """The time between a run's stop and someone starting it again isn't the run's."""
    account, healed = Account(), False
    stories = [chapter.story for chapter in chapters]
    if stories and not chapters[-1].outcome:
        stories[-1] = stories[-1].model_copy(update={"saved": stories[-1].step})
    for chapter, kept in zip(chapters, kept_steps(stories) if stories else [], strict=True):
        outcome = chapter.outcome
        account.add(chapter, kept, outcome.ended if outcome else _seen_until(chapter.story, now), healed)
        healed = bool(outcome and outcome.failure and outcome.failure.kind == "fault" and not outcome.final)
    return account


def _seen_until(story: AttemptMetrics, now: float) -> float:
    """Whether the time since a live job's last step is useful will show only later."""
    current = story.stints.get(max(0, len(story.rounds) - 1))
    return current.time if current else now


def _last_kind(chapter: AttemptHistory) -> str:
    """Of the time from the end of training to that of its job."""
    failure = chapter.outcome and chapter.outcome.failure
    if not failure:
        return "saves"
    return "restart" if failure.cause.is_blameless or failure.kind == "cancelled" else "detection"


def _guessed(story: AttemptMetrics, end: float) -> dict[int, RoundTiming]:
    """For a job of an older release, which gave the steps' times alone."""
    if not story.timed_steps:
        return {}
    each = story.timed_seconds / story.timed_steps
    ready = end - each * (story.step - story.resumed)
    return {0: RoundTiming(resumed=story.resumed, step=story.step, ready=ready, time=end)}
