"""A run's stages as rows and its results as lines, for the console, Prefect and the HTML report."""

from collections.abc import Callable
from typing import Any

from jobs.contract.failures import Cause
from jobs.contract.settings import format_duration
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


def headlines(state: RunState) -> dict[str, str]:
    stages = state.stages.values()
    lines = {
        label[:1].upper() + label[1:]: text for stage in stages for label, text in stage.headlines.items()
    }
    if failures := _node_failures(state):
        validated = lines.get("Nodes", "").replace(" nodes healthy", " passed the last validation")
        lines["Nodes"] = "; ".join(filter(None, [failures, validated]))
    if goodput := goodput_lines(outputs_of(state, "train")):
        lines = {label: text for label, text in lines.items() if label not in ("Useful steps", "Goodput")}
    return cached_line(state) | lines | goodput


def outputs_of(state: RunState, stage: str) -> dict[str, Any]:
    return state.stages.get(stage, StageState()).outputs


def cached_line(state: RunState) -> dict[str, str]:
    """For a flow that did nothing, which someone who expected a new model must hear."""
    statuses = {stage.status for name, stage in state.stages.items() if name != "provision"} - {"skipped"}
    if state.status != "done" or statuses != {"cached"}:
        return {}
    text = f'Nothing new was done: all that run "{state.name}" asks for was there already.'
    trains = state.stages.get("train", StageState()).status == "cached"
    return {"Cached": text + " For a new model, choose another name." * trains}


def goodput_lines(trained: dict[str, Any]) -> dict[str, str]:
    """Of the train stage's outputs, which lack these in an older run."""
    lines = {}
    if trained.get("goodput") is not None:
        whole = f" of {format_duration(trained['seconds'])}" if trained.get("seconds") else ""
        lines["Goodput"] = f"{trained['goodput']:.1%}{whole}"
    if lost := lost_time(trained):
        lines["Time lost"] = ", ".join(f"{kind} {format_duration(seconds)}" for kind, seconds in lost.items())
    if trained.get("spare_node_hours"):
        lines["Spares"] = f"{format_hours(trained['spare_node_hours'])} node-hours on standby"
    if trained.get("replaced_nodes"):
        lines["Replaced nodes"] = ", ".join(trained["replaced_nodes"])
    return lines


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
    """Those that training had to leave, though they had passed validation."""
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
    bad, failed = found_bad(state), outputs_of(state, "validate").get("status") == "fail"
    found = f"{len(bad)} bad node{'s' * (len(bad) > 1)}" if bad else "bad switch" if failed else ""
    return list(filter(None, [found, "node failure" * bool(_node_failures(state))]))


def output_paths(stage: StageState) -> list[str]:
    """The outputs that are paths. A list of files stands as its folder."""
    paths = []
    for value in stage.outputs.values():
        if isinstance(value, list) and value and isinstance(value[0], str):
            value = value[0].rpartition("/")[0]
        if isinstance(value, str) and value.startswith(("/", "s3://")):
            paths.append(value)
    return list(dict.fromkeys(paths))
