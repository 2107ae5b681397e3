"""The summary that follows from the attempts' all_metrics."""

import re
import time
from collections.abc import Iterator

from jobs.contract.failures import Failure
from jobs.contract.settings import format_duration
from tasks.reporting.summary import Row
from tasks.reporting.views import LineChart, Table
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.train.attempt_metrics import AttemptHistory, AttemptMetrics, kept_steps, read_attempts
from tasks.train.goodput import UNKNOWN_OUTPUTS, Account, account_for
from tasks.train.gpu_views import publish_gpus

_LISTED = 200
_PLOTTED = 2000


def furthest_save(run: Run, ledger: Ledger) -> int:
    return max(
        (max(metrics.saved, metrics.best) for _, _, metrics in read_attempts(run.files, ledger)), default=0
    )


_Line = list[tuple[float, float]]


def publish_charts(ctx: Context, all_metrics: list[AttemptMetrics]) -> None:
    losses = {
        "training": _line(all_metrics, [each.losses for each in all_metrics]),
        "validation": _line(all_metrics, [each.validation_losses for each in all_metrics]),
    }
    losses |= ctx.run.forecast_lines
    rates = {"training": _line(all_metrics, [each.rates for each in all_metrics])}
    charts = [("Loss", "loss", losses), *_scores(all_metrics), ("Throughput", "tokens/s", rates)]
    for title, unit, lines in charts:
        if series := {name: line for name, line in lines.items() if line}:
            key = f"train-{re.sub('[^a-z0-9]+', '-', title.lower())}"
            ctx.report.publish(LineChart(key=key, title=title, x_label="step", y_label=unit, series=series))


def _scores(all_metrics: list[AttemptMetrics]) -> Iterator[tuple[str, str, dict[str, _Line]]]:
    """The title, the unit and the lines of a chart for each of the trl engine's scores."""
    for name in dict.fromkeys(name for each in all_metrics for name in each.scores):
        lines = {
            "training": _line(all_metrics, [each.scores.get(name, {}) for each in all_metrics]),
            "held out": _line(all_metrics, [each.held_out_scores.get(name, {}) for each in all_metrics]),
        }
        yield name.capitalize(), name.partition(" ")[0], lines


def _line(all_metrics: list[AttemptMetrics], values: list[dict[int, float]]) -> _Line:
    """`values` has each attempt's. The steps that a later attempt took again are left out."""
    points: dict[int, float] = {}
    for metrics, own in zip(all_metrics, values, strict=True):
        if metrics.step > metrics.resumed:
            points = {step: y for step, y in points.items() if step <= metrics.resumed} | own
    return [(step, points[step]) for step in sorted(sorted(points)[:: -1 - len(points) // _PLOTTED])]


def summarize(ctx: Context, ledger: Ledger) -> None:
    """Publish the loss, each interruption with its cause and the steps lost, and where the time went."""
    if not (history := read_attempts(ctx.run.files, ledger)):
        return
    publish_charts(ctx, [entry.metrics for entry in history])
    publish_account(ctx, history)
    publish_gpus(ctx, history[-1].attempt)
    rows = interruptions(history)
    if rows:
        title = "Interruptions" + (f": the last {_LISTED} of {len(rows):,}" if len(rows) > _LISTED else "")
        ctx.report.publish(Table(key="train-interruptions", title=title, rows=rows[-_LISTED:]))
        ctx.report.headline("interruptions", describe(rows), section="time")
    ctx.outputs(interruptions=rows)


def publish_account(ctx: Context, history: list[AttemptHistory]) -> None:
    account = account_for(history, time.time())
    restarts = [restart for entry in history for restart in entry.metrics.restarts.values()]
    replaced = list(dict.fromkeys(node for restart in restarts for node in restart.replaced))
    ctx.outputs(**account.outputs() if account else UNKNOWN_OUTPUTS, replaced_nodes=replaced)
    if account and account.useful:
        ctx.report.headline(
            "goodput", f"{account.goodput:.0%} of {format_duration(account.wall)}", section="time"
        )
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


def interruptions(history: list[AttemptHistory]) -> list[Row]:
    kept = kept_steps([entry.metrics for entry in history])
    rows: list[Row] = []
    for (attempt, outcome, metrics), last in zip(history, kept, strict=True):
        for number, restart in metrics.restarts.items():
            step, resumed = _steps_around(metrics, number)
            rows.append(_row(attempt.job.id, restart.failure, step, resumed))
        if outcome and (failure := outcome.failure):
            step = (
                metrics.timings[max(metrics.timings)].step
                if metrics.restarts and metrics.timings
                else metrics.step
            )
            rows.append(_row(attempt.job.id, failure, max(step, metrics.resumed), last))
    return rows


def _steps_around(metrics: AttemptMetrics, number: int) -> tuple[int, int]:
    """The step at which a round ended, and the one that training then went on from."""
    later = [timing.resumed for each, timing in sorted(metrics.timings.items()) if each > number]
    resumed = (
        later[0] if later else metrics.rounds[number + 1].snapshot or max(metrics.saved, metrics.resumed)
    )
    return metrics.timings[number].step if number in metrics.timings else resumed, resumed


def _row(job: str, failure: Failure, step: int, kept: int) -> Row:
    cause, detail = str(failure.cause), failure.message.partition("\n")[0]
    return {"job": job, "cause": cause, "step": step, "steps lost": max(0, step - kept), "detail": detail}
