"""A run's evaluations by step. Those with other settings are kept apart, since they can't be compared."""

from typing import Any

from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import HarnessSettings
from jobs.contract.records import Record
from tasks.reporting.report import Report
from tasks.reporting.views import LineChart
from tasks.runtime.ledger import read_whole
from tasks.runtime.run import Run

_MOST_CHARTS = 24


class _Evaluated(Record):
    step: int
    results: dict[str, float]


def _folder(run: Run) -> str:
    """More tasks only add results, so they make no history of their own."""
    names = {"text", "max_tokens", *HarnessSettings.model_fields} - {"tasks"}
    return f"{run.dir}/evaluate/history/{fingerprint(run.settings.evaluate.model_dump(include=names))}"


def enter_in_history(run: Run, step: int, results: dict[str, float]) -> None:
    path = f"{_folder(run)}/{step}.json"
    before = _Evaluated.if_whole(run.files.read(path), path)
    # Another loss means another checkpoint of this step, as after a roll-back.
    earlier = before.results if before and before.results.get("loss") == results.get("loss") else {}
    run.write(path, _Evaluated(step=step, results=earlier | results))


def publish_history(run: Run, report: Report) -> list[dict[str, Any]]:
    """Plot each result against the steps. Returns the history, as `--json` gives it."""
    folder = _folder(run)
    paths = [f"{folder}/{name}" for name in run.files.list(folder) if not name.startswith(".")]
    history = sorted(read_whole(run.files, paths, _Evaluated).values(), key=lambda each: each.step)
    for name in list(dict.fromkeys(name for each in history for name in each.results))[:_MOST_CHARTS]:
        points: list[tuple[float, float]] = [(e.step, e.results[name]) for e in history if name in e.results]
        if len(points) > 1 or run.settings.evaluate.every:
            key = "".join(letter if letter.isascii() and letter.isalnum() else "-" for letter in name.lower())
            series = {name: points}
            report.publish(
                LineChart(
                    key=f"evaluate-{key}",
                    title=f"{name} by step",
                    x_label="step",
                    y_label=name,
                    series=series,
                )
            )
    return [{"step": each.step, **each.results} for each in history]
