"""Runs side by side: the settings in which they differ, their results and their cost."""

from collections.abc import KeysView, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from blocks.cluster import Connection
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.model import HELD_OUT_METRICS
from tasks.lineage.training_state import flat
from tasks.reporting.charts import draw
from tasks.reporting.report import Report
from tasks.reporting.state import RUN_FILE, RunState, StageState
from tasks.reporting.views import LineChart, Table, Text, View
from tasks.runs.comparison_table import best_run, best_values, caveat, metric_label, table_of
from tasks.runs.grid import stored_members
from tasks.runs.html import template
from tasks.runs.likeness import last_training, unlike
from tasks.runs.status import standing
from tasks.runs.stored import stored_views
from tasks.runtime.cost import cost_of, spans_of
from tasks.settings import RunSettings

S = TypeVar("S", bound=RunState)
_NO_DIFFERENCE = ("name", "cluster", "stages")
_COMPARED_CHARTS = {"train-loss": "train", "evaluate-": "evaluate"}
"""The stage of each chart whose lines are compared, by how the chart's key begins."""


class Curve(NamedTuple):
    """Identifies a line that is plotted against the steps, in every run that has it."""

    stage: str
    series: str

    @property
    def title(self) -> str:
        if self.stage == "train":
            return f"{self.series} loss"
        return metric_label(self.series)


class Compared(BaseModel):
    name: str
    status: str
    error: str = ""
    settings: dict[str, Any] = {}
    step: int | None = None
    final_loss: float | None = None
    validation_loss: float | None = None
    bits_per_byte: float | None = None
    """The validation loss in a unit that doesn't depend on the tokenizer."""
    unlike: list[str] = []
    """What makes its losses unlike those of the first run that has trained."""
    evaluation: dict[str, float] = {}
    evaluated_step: int | None = None
    node_hours: float = 0
    gpu_hours: float = 0
    cost: float | None = None
    jobs: int = 0
    began: float | None = None
    ended: float | None = None
    """From its first job's submission to its last one's end, in Unix time."""
    curves: dict[Curve, list[tuple[float, float]]] = Field({}, exclude=True)


def compare_runs(
    connection: Connection, workdir: str, names: Sequence[str], errors: Mapping[str, str] | None = None
) -> list[Compared]:
    """`errors` are of runs that didn't finish, and may have been refused before they had a folder."""
    rows = []
    for name in names:
        try:
            rows.append(_look_at(connection, f"{workdir}/{name}"))
        except Mistake as error:
            if error.cause != Cause.NO_RUN or name not in (errors or {}):
                raise
            rows.append(Compared(name=name, status="failed"))
        if errors and name in errors:
            rows[-1].error = errors[name]
            rows[-1].status = "cancelled" if rows[-1].status == "cancelled" else "failed"
    trained = {
        row.name: found for row in rows if (found := last_training(connection.files, f"{workdir}/{row.name}"))
    }
    differing = _differing(rows)
    for row in (row for row in rows if row.name in trained):
        row.unlike = unlike(next(iter(trained.values())), trained[row.name])
        # What one run set, another may have from its recipe or its parent.
        resolved = flat({"train": trained[row.name][0].recipe.model_dump(mode="json")})
        row.settings |= {
            key: resolved[key]
            for key in differing & resolved.keys()
            if row.settings.get(key) is None or (key.count(".") == 1 and not row.settings[key])
        }
    differing = _differing(rows)
    for row in rows:
        row.settings = {key: row.settings.get(key) for key in differing if row.settings}
    return rows


def _differing(rows: list[Compared]) -> KeysView[str]:
    known = [row.settings for row in rows if row.settings]
    keys = (key for each in known for key in each if key not in _NO_DIFFERENCE)
    return dict.fromkeys(k for k in keys if any(each.get(k) != known[0].get(k) for each in known)).keys()


def begun_members(connection: Connection, sweep_dir: str) -> list[str]:
    workdir, names = sweep_dir.rpartition("/")[0], stored_members(connection.files, sweep_dir)
    found = connection.files.stat_many([f"{workdir}/{name}/{RUN_FILE}" for name in names]) if names else {}
    return [name for name in names if f"{workdir}/{name}/{RUN_FILE}" in found]


def with_members(connection: Connection, state: S) -> S:
    """A sweep that hasn't ended, with its runs as they stand now."""
    if not state.runs and (names := begun_members(connection, state.run_dir)):
        rows = compare_runs(connection, state.run_dir.rpartition("/")[0], names)
        state.runs = [row.model_dump(mode="json") for row in rows]
    return state


def _look_at(connection: Connection, run_dir: str) -> Compared:
    state = standing(connection, run_dir)
    trained, evaluated = (state.stages.get(name, StageState()).outputs for name in ("train", "evaluate"))
    curves = {
        Curve(stage, name): points
        for views in stored_views(connection.files, run_dir).values()
        for view in views
        for prefix, stage in _COMPARED_CHARTS.items()
        if isinstance(view, LineChart) and view.key.startswith(prefix)
        for name, points in view.series.items()
        if not name.startswith("forecast")
    }
    validation = curves.get(Curve("train", "validation"))
    # An older release's settings lack the newer keys, which it had at their defaults.
    has_settings = state.settings and "baseline" not in state.stages
    settings = flat(RunSettings().shown()) | flat(state.settings) if has_settings else {}
    cost = cost_of(spans := spans_of(connection.files, state, connection.scheduler))
    return Compared(
        name=run_dir.rpartition("/")[2],
        status=state.status,
        error=state.error,
        settings=settings,
        step=state.step,
        final_loss=trained.get("final_loss"),
        validation_loss=validation[-1][1] if validation else None,
        bits_per_byte=trained.get("validation_bits_per_byte"),
        evaluation={key: evaluated[key] for key in HELD_OUT_METRICS if key in evaluated}
        | evaluated.get("tasks", {}),
        evaluated_step=evaluated.get("step"),
        node_hours=round(cost.node_hours, 4),
        gpu_hours=round(cost.gpu_hours, 4),
        cost=round(cost.node_hours * state.node_hour_price, 2) if state.node_hour_price else None,
        jobs=len(spans),
        began=min((span.submitted for span in spans), default=None),
        ended=max((span.end for span in spans), default=None),
        curves=curves,
    )


def _views(runs: Sequence[Compared]) -> list[View]:
    rows = [dict(run) for run in runs]
    views: list[View] = (
        [Text(key="runs-unlike", title="Unlike losses", text=text)] if (text := caveat(rows)) else []
    )
    views.append(Table(key="runs", title="Runs", rows=table_of(rows), best=best_values(rows)))
    for number, curve in enumerate(dict.fromkeys(curve for run in runs for curve in run.curves)):
        series, title = {run.name: run.curves.get(curve, []) for run in runs}, curve.title
        views.append(
            LineChart(key=f"runs-{number}", title=title, x_label="step", y_label=title, series=series)
        )
    return views


def publish_comparison(report: Report, runs: Sequence[Compared]) -> None:
    if best := best_run([dict(run) for run in runs]):
        report.headline("best", f"{best.run}, with a {best.measure} of {best.value:g}", "Best run")
    for view in _views(runs):
        report.publish(view)


def render_comparison(runs: Sequence[Compared]) -> str:
    return template("comparison.html").render(
        views=_views(runs), title=f"{len(runs)} runs compared", draw=draw
    )
