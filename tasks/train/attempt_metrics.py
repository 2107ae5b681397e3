"""What each attempt did, kept beside its log."""

import posixpath
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

from blocks.cluster import Files
from jobs.contract.pace import RoundTiming
from jobs.contract.records import Record
from jobs.contract.rounds import Restart
from jobs.contract.train import is_checkpoint_name
from tasks.runtime.ledger import Ledger, read_whole
from tasks.runtime.work import Attempt, Outcome

_TIMINGS_KEY = "stints"
"""The key under which `AttemptMetrics.timings` is stored."""


class RoundMetrics(BaseModel):
    """A `Round`, without its participants."""

    began: float
    nodes: int
    """0 for the job's end."""
    spares: int = 0
    snapshot: int = 0
    after: Restart | None = None


class AttemptMetrics(Record):
    resumed: int = 0
    """The step that it went on from."""
    step: int = 0
    saved: int = 0
    """The step of its last checkpoint."""
    best: int = 0
    """The furthest step that the run had saved before it."""
    spiked: int = 0
    """The first step of the last spike that was told of."""
    best_rate: float = 0
    """Tokens a second on each node, over the run's best stretch."""
    losses: dict[int, float] = {}
    validation_losses: dict[int, float] = {}
    scores: dict[str, dict[int, float]] = {}
    held_out_scores: dict[str, dict[int, float]] = {}
    """The trl engine's, by name and step."""
    rates: dict[int, float] = {}
    """Tokens a second, at the steps that `losses` has."""
    started: float = 0
    timings: dict[int, RoundTiming] = Field({}, validation_alias=AliasChoices(_TIMINGS_KEY, "timings"))
    """The leading rank's timing of each round, by the round's number."""
    rounds: list[RoundMetrics] = []

    @model_serializer(mode="wrap")
    def _with_stored_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {_TIMINGS_KEY if key == "timings" else key: value for key, value in serialize(self).items()}

    def plot(self, event: dict[str, Any]) -> None:
        """Keep the loss of a `step` event, and the scores of that or of a `held_out` one."""
        if is_step := event["kind"] == "step":
            self.losses[event["step"]] = event["loss"]
        for name, value in event.get("scores", {}).items():
            (self.scores if is_step else self.held_out_scores).setdefault(name, {})[event["step"]] = value

    @property
    def lacks_timings(self) -> bool:
        """Whether the attempt took steps without reporting how long they took."""
        return self.step > self.resumed and not self.timings

    @property
    def restarts(self) -> dict[int, Restart]:
        """The restarts in place, by the number of the round that each one ended."""
        return {
            number: each.after for number, each in enumerate(self.rounds[1:]) if each.after and each.nodes
        }

    def kept_by_round(self, kept: int) -> dict[int, int]:
        """The last step of each timing that still counts, given that of the attempt."""
        found = {}
        for number, timing in sorted(self.timings.items(), reverse=True):
            found[number], kept = min(kept, timing.step), min(kept, timing.resumed)
        return found


class AttemptHistory(NamedTuple):
    attempt: Attempt
    outcome: Outcome | None
    metrics: AttemptMetrics


def metrics_path(attempt: Attempt) -> str:
    return f"{attempt.job.folder}/story.json"


def read_attempts(files: Files, ledger: Ledger) -> list[AttemptHistory]:
    """A metrics is only an account, so one that is lost or damaged is taken for empty."""
    attempts = ledger.history()
    all_metrics = read_whole(files, [metrics_path(attempt) for attempt, _ in attempts], AttemptMetrics)
    history = [
        AttemptHistory(each, outcome, all_metrics.get(metrics_path(each)) or AttemptMetrics())
        for each, outcome in attempts
    ]
    if history and (outcome := history[-1].outcome) and outcome.failure:
        _count_unseen_save(files, ledger, history[-1].metrics)
    return history


def _count_unseen_save(files: Files, ledger: Ledger, metrics: AttemptMetrics) -> None:
    """A job that is cancelled saves as it ends, when its flow may be gone."""
    names = filter(is_checkpoint_name, files.list(posixpath.normpath(f"{ledger.folder}/../../checkpoints")))
    if (newest := max((int(name.removeprefix("step-")) for name in names), default=0)) > metrics.best:
        metrics.saved, metrics.step = max(metrics.saved, newest), max(metrics.step, newest)


def kept_steps(all_metrics: list[AttemptMetrics]) -> list[int]:
    """The last step of each attempt that still counts."""
    kept = [max(all_metrics[-1].saved, all_metrics[-1].resumed)]
    for metrics, following in reversed(list(pairwise(all_metrics))):
        kept.insert(0, min(max(metrics.step, metrics.resumed), following.resumed, kept[0]))
    return kept
