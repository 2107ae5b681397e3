"""A run's report: one HTML file that needs nothing else, from the same views as the Prefect artifacts."""

import json
from importlib.resources import files as packaged
from typing import TYPE_CHECKING

from blocks.cluster import Files, Scheduler
from jobs.contract.settings import format_duration
from tasks.reporting.charts import draw
from tasks.reporting.state import RunState
from tasks.reporting.summary import lost_time, outputs_of, stage_rows, warnings_of
from tasks.reporting.views import Page
from tasks.runs.cost import spans_of
from tasks.runs.overview import TIME, clock, overview
from tasks.runs.stored import stored_views

if TYPE_CHECKING:
    from jinja2 import Template

REPORT_FILE = "report.html"
_DRAWN = 1000


def write_report(files: Files, state: RunState, scheduler: Scheduler) -> Page:
    page = _page(files, state, scheduler)
    files.write(page.path, page.html.encode())
    return page


def render_report(files: Files, state: RunState, scheduler: Scheduler | None = None) -> str:
    return _page(files, state, scheduler).html


def template(name: str) -> "Template":
    from jinja2 import Environment, FunctionLoader, StrictUndefined

    loader = FunctionLoader(lambda each: packaged("data").joinpath("templates", each).read_text("utf-8"))
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name)


def _page(files: Files, state: RunState, scheduler: Scheduler | None) -> Page:
    spans = spans_of(files, state, scheduler)
    opening, warnings = overview(state, spans), warnings_of(state)
    title = ", ".join([f"{state.name}: {state.status}", *warnings])
    began = min((span.submitted for span in spans), default=0.0)
    html = template("report.html").render(
        state=state,
        title=title,
        warnings=warnings,
        opening=opening,
        time_heading=TIME,
        lost=lost_time(outputs_of(state, "train")),
        rows=stage_rows(state, lambda path: path.removeprefix(f"{state.run_dir}/")),
        spans=spans[-_DRAWN:],
        began=began,
        length=max([1.0, *(span.end - began for span in spans)]),
        views=stored_views(files, state.run_dir),
        settings=json.dumps(state.settings, indent=2, ensure_ascii=False),
        draw=draw,
        duration=format_duration,
        clock=clock,
    )
    return Page(title, opening, f"{state.run_dir}/{REPORT_FILE}", html)
