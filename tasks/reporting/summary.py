"""A run's stages as rows and its results as lines, for the console, Prefect and the HTML report."""

from collections.abc import Callable
from typing import Any

from jobs.contract.failures import Cause
from jobs.contract.settings import format_duration, format_money
from tasks.reporting.facts import Fact, Facts
from tasks.reporting.state import RunState, StageState

Row = dict[str, str | int | float | None]


def stage_rows(state: RunState, shorten: Callable[[str], str] = str) -> list[Row]:
    return [
        {
            "stage": name,
            "status": _status(stage),
            "time": format_duration(stage.seconds) if stage.seconds and stage.status != "skipped" else "",
            "output": "\n".join(map(shorten, output_paths(stage))),
        }
        for name, stage in state.stages.items()
        if name != "provision" or stage.status != "skipped"
    ]


def _status(stage: StageState) -> str:
    details = [f"step {stage.step:,}"] if stage.step is not None else []
    details += [f"{stage.attempts} attempts"] if stage.attempts > 1 else []
    return ("interrupted" if stage.interrupted else stage.status) + (
        f" ({', '.join(details)})" if details else ""
    )


def facts_of(state: RunState) -> Facts:
    """All facts of a run: those that its stages gave, and those that follow from their outputs."""
    facts = {key: fact.capitalized() for stage in state.stages.values() for key, fact in stage.facts.items()}
    if failures := _node_failures(state):
        facts["nodes"] = _after_failures(failures, facts.get("nodes"))
    if goodput := goodput_facts(outputs_of(state, "train")):
        # The outputs are more exact than the stage's own fact, and their facts are shown together.
        facts.pop("goodput", None)
    return _cached(state) | facts | goodput | _money(state)


def _money(state: RunState) -> Facts:
    """What the run has used of its budget, and in money."""
    facts, limits = {}, state.settings.get("budget") or {}
    if state.cost is not None:
        cap = f" of {format_money(limits['cost'])}" if limits.get("cost") else ""
        facts["cost"] = Fact(label="Cost", text=format_money(state.cost) + cap, section="cost")
    units = {"node_hours": "node-hours", "gpu_hours": "GPU-hours"}
    if used := [
        f"{format_hours(getattr(state, name))} of {format_hours(limits[name])} {unit}"
        for name, unit in units.items()
        if limits.get(name)
    ]:
        facts["budget"] = Fact(label="Budget", text=", ".join(used), section="cost")
    return facts


def _after_failures(failures: str, validated: Fact | None) -> Fact:
    """Nodes that passed validation can't be called healthy once some have failed in training."""
    if validated is None:
        return Fact(label="Nodes", text=failures, section="nodes")
    passed = validated.text.replace(" nodes healthy", " passed the last validation")
    return validated.model_copy(update={"text": f"{failures}; {passed}"})


def outputs_of(state: RunState, stage: str) -> dict[str, Any]:
    return state.stages.get(stage, StageState()).outputs


def _cached(state: RunState) -> Facts:
    """Say so if the flow did nothing, which someone who expected a new model must hear."""
    statuses = {stage.status for name, stage in state.stages.items() if name != "provision"} - {"skipped"}
    if state.status != "done" or statuses != {"cached"}:
        return {}
    text = f'Nothing new was done: all that run "{state.name}" asks for was there already.'
    trains = state.stages.get("train", StageState()).status == "cached"
    return {"cached": Fact(label="Cached", text=text + " For a new model, choose another name." * trains)}


def goodput_facts(trained: dict[str, Any]) -> Facts:
    """The facts that follow from the train stage's outputs. An older run's outputs may give none."""
    facts = {}
    if trained.get("goodput") is not None:
        whole = f" of {format_duration(trained['seconds'])}" if trained.get("seconds") else ""
        facts["goodput"] = Fact(label="Goodput", text=f"{trained['goodput']:.1%}{whole}", section="time")
    if lost := lost_time(trained):
        text = ", ".join(f"{kind} {format_duration(seconds)}" for kind, seconds in lost.items())
        facts["time_lost"] = Fact(label="Time lost", text=text, section="time")
    if hours := trained.get("spare_node_hours"):
        text = f"{format_hours(hours)} node-hours on standby"
        facts["spares"] = Fact(label="Spares", text=text, section="cost")
    if nodes := trained.get("replaced_nodes"):
        facts["replaced_nodes"] = replaced_nodes_fact(nodes)
    return facts


def replaced_nodes_fact(nodes: list[str]) -> Fact:
    return Fact(label="Replaced nodes", text=", ".join(nodes) or "none", section="nodes")


def lost_time(trained: dict[str, Any]) -> dict[str, float]:
    """Seconds by kind, in words and the largest first."""
    lost = sorted((trained.get("lost_seconds") or {}).items(), key=lambda item: -item[1])
    return {kind.replace("start_up", "start-up").replace("_", " "): s for kind, s in lost if s >= 0.05}


def format_hours(hours: float) -> str:
    """A short run's cost mustn't read as none."""
    return f"{hours:,.2f}" if hours >= 0.1 else f"{hours:.4f}" if hours else "0"


def found_bad(state: RunState) -> list[str]:
    """The nodes that the last validation found faulty or misconfigured."""
    verdicts = outputs_of(state, "validate").get("nodes", {})
    return [node for node, verdict in verdicts.items() if verdict in ("faulty", "misconfigured")]


def lost_nodes(state: RunState) -> list[str]:
    """Return the nodes that training had to leave, though they had passed validation."""
    trained, bad = outputs_of(state, "train"), found_bad(state)
    left = trained.get("excluded_nodes", []) if trained.get("interruptions") else []
    return sorted({*(trained.get("replaced_nodes") or []), *(node for node in left if node not in bad)})


def _node_failures(state: RunState) -> str:
    if nodes := lost_nodes(state):
        return f"{', '.join(nodes)} failed in training"
    rows = outputs_of(state, "train").get("interruptions", [])
    count = sum(row.get("cause") == Cause.NODE_FAILED for row in rows)
    return f"{count} node failure{'s' * (count > 1)} in training" if count else ""


def warnings_of(state: RunState) -> list[str]:
    """A few words each, for what a run that ended well would otherwise hide."""
    validated = outputs_of(state, "validate")
    bad, down = len(found_bad(state)), len(validated.get("out_of_service", ()))
    warnings = {
        f"{bad} bad node{'s' * (bad > 1)}": bad,
        "bad switch": validated.get("switches") or (validated.get("status") == "fail" and not bad),
        f"{down} node{'s' * (down > 1)} down or drained": down,
        "node failure": _node_failures(state),
    }
    return [text for text, holds in warnings.items() if holds]


def output_paths(stage: StageState) -> list[str]:
    """The outputs that are paths. A list of files stands as its folder."""
    paths = []
    for value in stage.outputs.values():
        if isinstance(value, list) and value and isinstance(value[0], str):
            value = value[0].rpartition("/")[0]
        if isinstance(value, str) and value.startswith(("/", "s3://")):
            paths.append(value)
    return list(dict.fromkeys(paths))
