"""What a report opens with: what happened, what it cost, where time was lost, the nodes and the model."""

import time
from collections.abc import Sequence

from jobs.contract.settings import format_duration
from tasks.reporting.state import RunState, StageState
from tasks.reporting.summary import format_hours, headlines, lost_nodes, outputs_of
from tasks.runs.cost import Span, cost_of
from tasks.runs.status import Standing

HAPPENED, COST, TIME, NODES, MODEL = "What happened", "Cost", "Where time was lost", "Nodes", "The model"
_HEADINGS = {
    **dict.fromkeys(("Goodput", "Time lost", "Useful steps", "Interruptions", "Skipped"), TIME),
    **dict.fromkeys(("Nodes", "Replaced nodes", "Slowest"), NODES),
    **dict.fromkeys(("Loss", "Validation", "Held-out loss", "Sample", "Converted"), MODEL),
    "Spares": COST,
}
_LABELS = {"Nodes": "Health"}
_MOST_SCORES = 12


def overview(state: RunState, spans: Sequence[Span]) -> dict[str, dict[str, str]]:
    """By heading and label, without the headings that have nothing to say."""
    parts = {HAPPENED: _happened(state, spans), COST: _cost(state, spans), TIME: {}, NODES: {}, MODEL: {}}
    for label, text in headlines(state).items():
        parts[_HEADINGS.get(label, HAPPENED)][_LABELS.get(label, label)] = text
    if state.stages.get("train", StageState()).ledgers:
        parts[NODES].setdefault("Replaced nodes", ", ".join(lost_nodes(state)) or "none")
    parts[MODEL] |= _model(state)
    return {heading: facts for heading, facts in parts.items() if facts}


def clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def _happened(state: RunState, spans: Sequence[Span]) -> dict[str, str]:
    facts = {"Outcome": _outcome(state)}
    if isinstance(state, Standing) and state.status != "done":
        facts |= {label: text for label, text in state.facts().items() if label in ("Training", "Checkpoint")}
    if spans:
        began = min(span.submitted for span in spans)
        took = format_duration(max(0.0, max(span.end for span in spans) - began))
        facts["Time"] = f"{took} from {clock(began)}, in {len(spans):,} job{'s' * (len(spans) > 1)}"
    return facts


def _outcome(state: RunState) -> str:
    where = ", ".join(name for name, stage in state.stages.items() if stage.status == state.status)
    if state.status == "running":
        return f"Running {where}".strip() + f", as of {clock(time.time())}."
    if state.status != "done":
        return state.status.capitalize() + (f" in {where}." if where else ".")
    if state.runs:
        return f"All {len(state.runs)} runs of the sweep are done."
    steps = outputs_of(state, "train").get("steps")
    return f"Done, with a model of step {steps:,}." if steps else "Done."


def _cost(state: RunState, spans: Sequence[Span]) -> dict[str, str]:
    """A sweep's includes its runs'."""
    own = cost_of(spans)
    node_hours = own.node_hours + sum(run.get("node_hours", 0) for run in state.runs)
    gpu_hours = own.gpu_hours + sum(run.get("gpu_hours", 0) for run in state.runs)
    return {"Node-hours": format_hours(node_hours), "GPU-hours": format_hours(gpu_hours)}


def _model(state: RunState) -> dict[str, str]:
    scores = list(outputs_of(state, "evaluate").get("tasks", {}).items())
    facts = {name: f"{score:.4g}" for name, score in scores[:_MOST_SCORES]}
    if len(scores) > _MOST_SCORES:
        facts["More"] = f"{len(scores) - _MOST_SCORES} scores under Evaluate"
    folder = outputs_of(state, "convert").get("model_dir")
    return facts | ({"Model": folder} if folder else {})
