"""A run's stages as rows, for the console, Prefect and the HTML report."""

from collections.abc import Callable

from jobs.contract.settings import format_duration
from tasks.reporting.state import RunState, StageState

Row = dict[str, str | int | float | None]


def stage_rows(state: RunState, shorten: Callable[[str], str] = str) -> list[Row]:
    return [
        {
            "stage": name,
            "status": _status(stage),
            "time": format_duration(stage.seconds) if stage.seconds and stage.status != "skipped" else "",
            "output": "\n".join(map(shorten, _paths(stage))),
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
    return {
        label[:1].upper() + label[1:]: text for stage in stages for label, text in stage.headlines.items()
    }


def _paths(stage: StageState) -> list[str]:
    """The outputs that are paths. A list of files stands as its folder."""
    paths = []
    for value in stage.outputs.values():
        if isinstance(value, list) and value and isinstance(value[0], str):
            value = value[0].rpartition("/")[0]
        if isinstance(value, str) and value.startswith(("/", "s3://")):
            paths.append(value)
    return list(dict.fromkeys(paths))
