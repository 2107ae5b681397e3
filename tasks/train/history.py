"""The summary that follows from the attempts' stories."""

import time

from jobs.contract.settings import format_duration
from tasks.reporting.summary import Row
from tasks.reporting.views import LineChart, Table
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.train.attempt_metrics import AttemptHistory, AttemptMetrics, kept_steps, read_attempts
from tasks.train.goodput import Account, account_for

_LISTED = 200
_PLOTTED = 2000


def furthest_save(run: Run, ledger: Ledger) -> int:
    return max((max(story.saved, story.best) for _, _, story in read_attempts(run.files, ledger)), default=0)


def publish_charts(ctx: Context, stories: list[AttemptMetrics]) -> None:
    losses = {"training": _line(stories, "losses"), "validation": _line(stories, "validation_losses")}
    rates = {"training": _line(stories, "rates")}
    for title, unit, lines in (("Loss", "loss", losses), ("Throughput", "tokens/s", rates)):
        if series := {name: line for name, line in lines.items() if line}:
            key = f"train-{title.lower()}"
            ctx.report.publish(LineChart(key=key, title=title, x_label="step", y_label=unit, series=series))


def _line(stories: list[AttemptMetrics], field: str) -> list[tuple[float, float]]:
    """The steps that a later attempt took again are left out."""
    points: dict[int, float] = {}
    for story in stories:
        if story.step > story.resumed:
            points = {step: y for step, y in points.items() if step <= story.resumed} | getattr(story, field)
    return [(step, points[step]) for step in sorted(sorted(points)[:: -1 - len(points) // _PLOTTED])]


def summarize(ctx: Context, ledger: Ledger) -> None:
    """Publish the loss, each interruption with its cause and the steps lost, and where the time went."""
    if not (chapters := read_attempts(ctx.run.files, ledger)):
        return
    publish_charts(ctx, [chapter.story for chapter in chapters])
    publish_account(ctx, chapters)
    kept = kept_steps([chapter.story for chapter in chapters])
    rows = interruptions(chapters)
    if rows:
        title = "Interruptions" + (f": the last {_LISTED} of {len(rows):,}" if len(rows) > _LISTED else "")
        ctx.report.publish(Table(key="train-interruptions", title=title, rows=rows[-_LISTED:]))
        ctx.report.headline("interruptions", describe(rows), section="time")
    spent, useful = _seconds_spent(chapters), 0.0
    for (_, _, story), step in zip(chapters, kept, strict=True):
        useful += max(0, step - story.resumed) * story.timed_seconds / max(1, story.timed_steps)
    share = min(1.0, useful / spent) if spent else 0.0
    ctx.outputs(interruptions=rows, useful_share=round(share, 4))


def publish_account(ctx: Context, chapters: list[AttemptHistory]) -> None:
    account = account_for(chapters, time.time())
    restarts = [restart for chapter in chapters for restart in chapter.story.restarts.values()]
    replaced = list(dict.fromkeys(node for restart in restarts for node in restart.replaced))
    ctx.outputs(**account.outputs(), replaced_nodes=replaced)
    if account.useful:
        ctx.report.headline("goodput", f"{account.goodput:.0%} of {format_duration(account.wall)}", section="time")
        ctx.report.publish(Table(key="train-time", title="Where the time went", rows=_time_rows(account)))


def _time_rows(account: Account) -> list[Row]:
    kinds = {"useful steps": account.useful} | {k.replace("_", " "): v for k, v in account.lost.items()}
    return [
        {"on": kind, "time": format_duration(seconds), "share": f"{seconds / account.wall:.1%}"}
        for kind, seconds in kinds.items()
    ]


def describe(rows: list[Row]) -> str:
    """The last few `interruptions`."""
    told = [f"{row['cause']} at step {row['step']} ({row['steps lost']} lost)" for row in rows]
    return (f"{len(told) - 5} earlier; " if len(told) > 5 else "") + "; ".join(told[-5:])


def interruptions(chapters: list[AttemptHistory]) -> list[Row]:
    kept = kept_steps([chapter.story for chapter in chapters])
    rows: list[Row] = []
    for (attempt, outcome, story), last in zip(chapters, kept, strict=True):
        for number, restart in story.restarts.items():
            step, resumed = _steps_around(story, number)
            rows.append(_row(attempt.job.id, restart.failure.cause, restart.failure.message, step, resumed))
        if outcome and (failure := outcome.failure):
            step = story.stints[max(story.stints)].step if story.restarts and story.stints else story.step
            rows.append(_row(attempt.job.id, failure.cause, failure.message, max(step, story.resumed), last))
    return rows


def _steps_around(story: AttemptMetrics, number: int) -> tuple[int, int]:
    """The step at which a round ended, and the one that training then went on from."""
    later = [stint.resumed for each, stint in sorted(story.stints.items()) if each > number]
    resumed = later[0] if later else story.rounds[number + 1].snapshot or max(story.saved, story.resumed)
    return story.stints[number].step if number in story.stints else resumed, resumed


def _row(job: str, cause: str, message: str, step: int, kept: int) -> Row:
    detail = message.partition("\n")[0]
    return {"job": job, "cause": cause, "step": step, "steps lost": max(0, step - kept), "detail": detail}


def _seconds_spent(chapters: list[AttemptHistory]) -> float:
    """Healing and queueing after a fault count. The first wait in the queue and people's pauses don't."""
    spent, since = 0.0, None
    for attempt, outcome, _ in chapters:
        if outcome:
            spent += max(0.0, outcome.ended - (since or outcome.started or attempt.submitted))
            healed = outcome.failure and outcome.failure.kind == "fault" and not outcome.final
            since = outcome.ended if healed else None
    return spent
