"""What each attempt did, kept beside its log, and the summary that follows from it."""

from itertools import pairwise
from typing import NamedTuple

from blocks.cluster import Files
from jobs.contract.records import Record
from jobs.contract.settings import format_duration
from tasks.reporting.summary import Row
from tasks.reporting.views import LineChart, Table
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger, read_whole
from tasks.runtime.run import Run
from tasks.runtime.work import Attempt, Outcome

_LISTED = 200
_PLOTTED = 2000


class Story(Record):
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


class Chapter(NamedTuple):
    attempt: Attempt
    outcome: Outcome | None
    story: Story


def story_path(attempt: Attempt) -> str:
    return f"{attempt.job.folder}/story.json"


def read_chapters(files: Files, ledger: Ledger) -> list[Chapter]:
    """A story is only an account, so one that is lost or damaged is taken for empty."""
    history = ledger.history()
    stories = read_whole(files, [story_path(attempt) for attempt, _ in history], Story)
    return [Chapter(each, outcome, stories.get(story_path(each)) or Story()) for each, outcome in history]


def furthest_save(run: Run, ledger: Ledger) -> int:
    return max((max(story.saved, story.best) for _, _, story in read_chapters(run.files, ledger)), default=0)


def publish_charts(ctx: Context, stories: list[Story]) -> None:
    losses = {"training": _line(stories, "losses"), "validation": _line(stories, "validation_losses")}
    rates = {"training": _line(stories, "rates")}
    for title, unit, lines in (("Loss", "loss", losses), ("Throughput", "tokens/s", rates)):
        if series := {name: line for name, line in lines.items() if line}:
            key = f"train-{title.lower()}"
            ctx.report.publish(LineChart(key=key, title=title, x_label="step", y_label=unit, series=series))


def _line(stories: list[Story], field: str) -> list[tuple[float, float]]:
    """The steps that a later attempt took again are left out."""
    points: dict[int, float] = {}
    for story in stories:
        if story.step > story.resumed:
            points = {step: y for step, y in points.items() if step <= story.resumed} | getattr(story, field)
    return [(step, points[step]) for step in sorted(sorted(points)[:: -1 - len(points) // _PLOTTED])]


def summarize(ctx: Context, ledger: Ledger) -> None:
    """Publish the loss, each interruption with its cause and the steps lost, and the share of useful time."""
    if not (chapters := read_chapters(ctx.run.files, ledger)):
        return
    publish_charts(ctx, [chapter.story for chapter in chapters])
    kept = _kept_steps([chapter.story for chapter in chapters])
    rows = interruptions(chapters)
    if rows:
        title = "Interruptions" + (f": the last {_LISTED} of {len(rows):,}" if len(rows) > _LISTED else "")
        ctx.report.publish(Table(key="train-interruptions", title=title, rows=rows[-_LISTED:]))
        ctx.report.headline("interruptions", describe(rows))
    spent, useful = _seconds_spent(chapters), 0.0
    for (_, _, story), last in zip(chapters, kept, strict=True):
        useful += max(0, last - story.resumed) * story.timed_seconds / max(1, story.timed_steps)
    share = min(1.0, useful / spent) if spent else 0.0
    ctx.outputs(interruptions=rows, useful_share=round(share, 4))
    if useful:
        ctx.report.headline("useful steps", f"{share:.0%} of {format_duration(spent)}")


def _kept_steps(stories: list[Story]) -> list[int]:
    """The last step of each attempt that still counts."""
    kept = [max(stories[-1].saved, stories[-1].resumed)]
    for story, following in reversed(list(pairwise(stories))):
        kept.insert(0, min(max(story.step, story.resumed), following.resumed, kept[0]))
    return kept


def describe(rows: list[Row]) -> str:
    """The last few `interruptions`."""
    told = [f"{row['cause']} at step {row['step']} ({row['steps lost']} lost)" for row in rows]
    return (f"{len(told) - 5} earlier; " if len(told) > 5 else "") + "; ".join(told[-5:])


def interruptions(chapters: list[Chapter]) -> list[Row]:
    kept = _kept_steps([chapter.story for chapter in chapters])
    return [
        {
            "job": attempt.job.id,
            "cause": outcome.failure.cause,
            "step": max(story.step, story.resumed),
            "steps lost": max(0, story.step - last),
            "detail": outcome.failure.message.partition("\n")[0],
        }
        for (attempt, outcome, story), last in zip(chapters, kept, strict=True)
        if outcome and outcome.failure
    ]


def _seconds_spent(chapters: list[Chapter]) -> float:
    """Healing and queueing after a fault count. The first wait in the queue and people's pauses don't."""
    spent, since = 0.0, None
    for attempt, outcome, _ in chapters:
        if outcome:
            spent += max(0.0, outcome.ended - (since or outcome.started or attempt.submitted))
            healed = outcome.failure and outcome.failure.kind == "fault" and not outcome.final
            since = outcome.ended if healed else None
    return spent
