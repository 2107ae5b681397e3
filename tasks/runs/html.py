"""A run's report: one HTML file that needs nothing else, from the same views as the Prefect artifacts."""

import json
import time
from dataclasses import dataclass
from importlib.resources import files as packaged
from typing import TYPE_CHECKING

from blocks.cluster import Files
from jobs.contract.settings import format_duration
from tasks.reporting.charts import draw
from tasks.reporting.state import RunState
from tasks.reporting.summary import headlines, stage_rows
from tasks.runs.stored import stored_views
from tasks.runtime.ledger import Ledger

if TYPE_CHECKING:
    from jinja2 import Template

REPORT_FILE = "report.html"
_DRAWN = 1000


@dataclass(frozen=True)
class _Span:
    """One attempt on the timeline."""

    stage: str
    job: str
    start: float
    end: float
    kind: str
    message: str
    gpus: int


def write_report(files: Files, state: RunState) -> str:
    path = f"{state.run_dir}/{REPORT_FILE}"
    files.write(path, render_report(files, state).encode())
    return path


def template(name: str) -> "Template":
    from jinja2 import Environment, FunctionLoader, StrictUndefined

    loader = FunctionLoader(lambda each: packaged("data").joinpath("templates", each).read_text("utf-8"))
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name)


def gpu_hours(files: Files, state: RunState) -> float:
    return _gpu_hours(_spans(files, state))


def _gpu_hours(spans: list[_Span]) -> float:
    return sum(span.gpus * (span.end - span.start) for span in spans) / 3600


def render_report(files: Files, state: RunState) -> str:
    spans = _spans(files, state)
    began = min((span.start for span in spans), default=0.0)
    return template("report.html").render(
        state=state,
        rows=stage_rows(state),
        headlines=headlines(state),
        spans=sorted(spans, key=lambda span: span.start)[-_DRAWN:],
        began=began,
        length=max([1.0, *(span.end - began for span in spans)]),
        gpu_hours=_gpu_hours(spans),
        views=stored_views(files, state.run_dir),
        settings=json.dumps(state.settings, indent=2, ensure_ascii=False),
        draw=draw,
        duration=format_duration,
        clock=lambda seconds: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds)),
    )


def _spans(files: Files, state: RunState) -> list[_Span]:
    spans = []
    for name, stage in state.stages.items():
        for ledger in (Ledger(files, folder) for folder in stage.ledgers):
            for attempt, outcome in ledger.history():
                failure = outcome.failure if outcome and attempt.records else None
                start = (outcome and outcome.started) or attempt.submitted
                end = max(start, outcome.ended if outcome else time.time())
                kind, message = (failure.kind, failure.message[:200]) if failure else ("done", "")
                gpus = attempt.gpus * len(attempt.job.elements)
                spans.append(
                    _Span(name, attempt.job.id, start, end, kind if outcome else "live", message, gpus)
                )
    return spans
