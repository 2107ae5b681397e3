"""What each attempt did, kept beside its log."""

import posixpath
from itertools import pairwise
from typing import NamedTuple

from pydantic import BaseModel

from blocks.cluster import Files
from jobs.contract.pace import RoundTiming
from jobs.contract.records import Record
from jobs.contract.rounds import Restart
from jobs.contract.train import is_checkpoint_name
from tasks.runtime.ledger import Ledger, read_whole
from tasks.runtime.work import Attempt, Outcome


class RoundMetrics(BaseModel):
    """A `Round`, without its seats."""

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
    timed_steps: int = 0
    timed_seconds: float = 0
    """Over the steps that a flow saw, without the first, which includes compiling."""
    best_rate: float = 0
    """Tokens a second on each node, over the run's best stretch."""
    losses: dict[int, float] = {}
    validation_losses: dict[int, float] = {}
    rates: dict[int, float] = {}
    """Tokens a second, at the steps that `losses` has."""
    started: float = 0
    stints: dict[int, RoundTiming] = {}
    """By round."""
    rounds: list[RoundMetrics] = []

    @property
    def restarts(self) -> dict[int, Restart]:
        """Those in place, by the round that each ended."""
        return {
            number: each.after for number, each in enumerate(self.rounds[1:]) if each.after and each.nodes
        }

    def kept_by_round(self, kept: int) -> dict[int, int]:
        """The last step of each stint that still counts, given that of the attempt."""
        found = {}
        for number, stint in sorted(self.stints.items(), reverse=True):
            found[number], kept = min(kept, stint.step), min(kept, stint.resumed)
        return found


class AttemptHistory(NamedTuple):
    attempt: Attempt
    outcome: Outcome | None
    story: AttemptMetrics


def story_path(attempt: Attempt) -> str:
    return f"{attempt.job.folder}/story.json"


def read_attempts(files: Files, ledger: Ledger) -> list[AttemptHistory]:
    """A story is only an account, so one that is lost or damaged is taken for empty."""
    history = ledger.history()
    stories = read_whole(files, [story_path(attempt) for attempt, _ in history], AttemptMetrics)
    chapters = [
        AttemptHistory(each, outcome, stories.get(story_path(each)) or AttemptMetrics())
        for each, outcome in history
    ]
    if chapters and (outcome := chapters[-1].outcome) and outcome.failure:
        _count_unseen_save(files, ledger, chapters[-1].story)
    return chapters


def _count_unseen_save(files: Files, ledger: Ledger, story: AttemptMetrics) -> None:
    """A job that is cancelled saves as it ends, when its flow may be gone."""
    names = filter(is_checkpoint_name, files.list(posixpath.normpath(f"{ledger.folder}/../../checkpoints")))
    if (newest := max((int(name.removeprefix("step-")) for name in names), default=0)) > story.best:
        story.saved, story.step = max(story.saved, newest), max(story.step, newest)


def kept_steps(stories: list[AttemptMetrics]) -> list[int]:
    """The last step of each attempt that still counts."""
    kept = [max(stories[-1].saved, stories[-1].resumed)]
    for story, following in reversed(list(pairwise(stories))):
        kept.insert(0, min(max(story.step, story.resumed), following.resumed, kept[0]))
    return kept
