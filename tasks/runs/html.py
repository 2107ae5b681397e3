"""A run's report: one HTML file that needs nothing else, from the same views as the Prefect artifacts."""

import json
import time
from collections.abc import Sequence
from importlib.resources import files as packaged
from typing import TYPE_CHECKING

from blocks.cluster import Files, Scheduler
from jobs.contract.settings import format_duration
from tasks.reporting.charts import draw
from tasks.reporting.facts import HEADINGS, Fact, Facts, Section
from tasks.reporting.state import RunState, StageState
from tasks.reporting.summary import (
    facts_of,
    format_hours,
    lost_nodes,
    lost_time,
    outputs_of,
    replaced_nodes_fact,
    stage_rows,
    warnings_of,
)
from tasks.reporting.views import Page
from tasks.runs.status import Standing
from tasks.runs.stored import stored_views
from tasks.runtime.cost import Span, enter_cost, spans_of

if TYPE_CHECKING:
    from jinja2 import Template

REPORT_FILE = "report.html"
_MOST_JOBS_DRAWN = 1000
_MOST_SCORES = 12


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
    enter_cost(state, spans)
    opening, warnings = _opening(state, spans), warnings_of(state)
    title = ", ".join([f"{state.name}: {state.status}", *warnings])
    began = min((span.submitted for span in spans), default=0.0)
    html = template("report.html").render(
        state=state,
        title=title,
        warnings=warnings,
        opening=opening,
        headings=HEADINGS,
        lost=lost_time(outputs_of(state, "train")),
        rows=stage_rows(state, lambda path: path.removeprefix(f"{state.run_dir}/")),
        spans=spans[-_MOST_JOBS_DRAWN:],
        began=began,
        length=max([1.0, *(span.end - began for span in spans)]),
        views=stored_views(files, state.run_dir),
        settings=json.dumps(state.settings, indent=2, ensure_ascii=False),
        draw=draw,
        duration=format_duration,
        clock=_clock,
    )
    return Page(title, opening, f"{state.run_dir}/{REPORT_FILE}", html)


def _opening(state: RunState, spans: Sequence[Span]) -> dict[Section, Facts]:
    """The facts that the report opens with, by section. A section that has none is left out."""
    facts = _happened(state, spans) | _cost(state) | facts_of(state)
    if "nodes" in facts:
        # Its usual label would repeat the heading above it.
        facts["nodes"] = facts["nodes"].model_copy(update={"label": "Health"})
    if state.stages.get("train", StageState()).ledgers:
        facts.setdefault("replaced_nodes", replaced_nodes_fact(lost_nodes(state)))
    sections: dict[Section, Facts] = {section: {} for section in HEADINGS}
    for key, fact in (facts | _model(state)).items():
        sections[fact.section][key] = fact
    return {section: own for section, own in sections.items() if own}


def _happened(state: RunState, spans: Sequence[Span]) -> Facts:
    facts = {"outcome": Fact(label="Outcome", text=_outcome(state))}
    if isinstance(state, Standing) and state.status != "done":
        facts |= {key: fact for key, fact in state.facts().items() if key in ("training", "checkpoint")}
    # A sweep's own jobs are only those of its validation.
    periods = [(span.submitted, span.end, 1) for span in spans]
    periods += [(run["began"], run["ended"], run["jobs"]) for run in state.runs if run.get("jobs")]
    if periods:
        starts, ends, counts = zip(*periods, strict=True)
        took, jobs = format_duration(max(0.0, max(ends) - min(starts))), sum(counts)
        text = f"{took} from {_clock(min(starts))}, in {jobs:,} job{'s' * (jobs > 1)}"
        facts["duration"] = Fact(label="Time", text=text)
    return facts


def _outcome(state: RunState) -> str:
    where = ", ".join(name for name, stage in state.stages.items() if stage.status == state.status)
    if state.status == "running":
        return f"Running {where}".strip() + f", as of {_clock(time.time())}."
    if state.status != "done":
        return state.status.capitalize() + (f" in {where}." if where else ".")
    if state.runs:
        return f"All {len(state.runs)} runs of the sweep are done."
    steps = outputs_of(state, "train").get("steps")
    return f"Done, with a model of step {steps:,}." if steps else "Done."


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def _cost(state: RunState) -> Facts:
    return {
        "node_hours": Fact(label="Node-hours", text=format_hours(state.node_hours), section="cost"),
        "gpu_hours": Fact(label="GPU-hours", text=format_hours(state.gpu_hours), section="cost"),
    }


def _model(state: RunState) -> Facts:
    scores = list(outputs_of(state, "evaluate").get("tasks", {}).items())
    facts = {
        f"score:{name}": Fact(label=name, text=f"{score:.4g}", section="model")
        for name, score in scores[:_MOST_SCORES]
    }
    if len(scores) > _MOST_SCORES:
        text = f"{len(scores) - _MOST_SCORES} scores under Evaluate"
        facts["more_scores"] = Fact(label="More", text=text, section="model")
    if folder := outputs_of(state, "convert").get("model_dir"):
        facts["model_dir"] = Fact(label="Model", text=folder, section="model")
    return facts
