"""Compared runs as a table for people. All functions take the runs as `--json` gives them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jobs.contract.settings import format_money
from tasks.reporting.summary import Row

Runs = Sequence[Mapping[str, Any]]
_BITS = "validation bits per byte"
_DECIDING = ("validation loss", _BITS, "held-out loss")
_LOWER_IS_BETTER = re.compile("loss|perplexity|bits.per.byte")


class Best(NamedTuple):
    run: str
    measure: str
    value: float


def metric_label(metric: str) -> str:
    return "held-out loss" if metric == "loss" else metric


def caveat(runs: Runs) -> str:
    """A sentence for people where the runs' losses can't be compared."""
    if not (reasons := dict.fromkeys(reason for run in runs for reason in run.get("unlike", ()))):
        return ""
    advice = (
        "Compare their bits per byte."
        if list(reasons) == ["tokenizer"]
        else "Bits per byte makes up only for a tokenizer. To score them on one text, use evaluate.text."
    )
    return f"These runs differ in their {' and '.join(reasons)}, so their losses can't be compared. {advice}"


def table_of(runs: Runs) -> list[Row]:
    """The results come first, since any number of settings may differ."""
    keys = dict.fromkeys(key for run in runs for key in run["settings"])
    lags = any(run.get("evaluated_step") not in (None, run["step"]) for run in runs)
    priced, best = any(run.get("cost") for run in runs), best_run(runs)
    return [
        {
            "run": run["name"],
            "status": run["status"],
            **({"best": "★" * (run["name"] == best.run)} if best else {}),
            **{label: _rounded(value) for label, value in results.items()},
            "step": run["step"],
            **({"evaluated at step": run.get("evaluated_step")} if lags else {}),
            "node-hours": _rounded(run.get("node_hours")),
            "GPU-hours": _rounded(run["gpu_hours"]),
            **({"cost": format_money(run.get("cost") or 0)} if priced else {}),
            **{key: _setting(run["settings"], key) for key in keys},
        }
        for run, results in zip(runs, _results(runs), strict=True)
    ]


def best_run(runs: Runs) -> Best | None:
    """By the first loss that can be compared, and that at least two finished runs have."""
    for measure in _DECIDING:
        if len(values := _comparable(runs, measure)) > 1:
            name = min(values, key=lambda name: values[name])
            return Best(name, measure, _rounded(values[name]))
    return None


def best_values(runs: Runs) -> dict[str, float]:
    """The best value of each of the table's results."""
    return {
        label: _rounded((min if _LOWER_IS_BETTER.search(label) else max)(values.values()))
        for label in (_results(runs)[0] if runs else ())
        if len(values := _comparable(runs, label)) > 1
    }


def _results(runs: Runs) -> list[dict[str, float | None]]:
    metrics = dict.fromkeys(key for run in runs for key in run["evaluation"])
    with_bits = bool(caveat(runs))
    return [
        {
            "validation loss": run["validation_loss"],
            **({_BITS: run.get("bits_per_byte")} if with_bits else {}),
            "final loss": run["final_loss"],
            **{metric_label(key): run["evaluation"].get(key) for key in metrics},
        }
        for run in runs
    ]


def _comparable(runs: Runs, label: str) -> dict[str, float]:
    """The finished runs' values by name, or none where other data or another tokenizer decides them."""
    unlike = {reason for run in runs for reason in run.get("unlike", ())}
    if _LOWER_IS_BETTER.search(label) and unlike - ({"tokenizer"} if "bits" in label else set()):
        return {}
    return {
        run["name"]: value
        for run, results in zip(runs, _results(runs), strict=True)
        if run["status"] == "done" and (value := results.get(label)) is not None and math.isfinite(value)
    }


def _rounded(value: Any) -> Any:
    if not isinstance(value, float) or not math.isfinite(value):
        return value
    return round(value) if abs(value) >= 1000 else float(f"{value:.4g}")


def _setting(settings: Mapping[str, Any], key: str) -> str:
    """A run that has no settings, such as a baseline, leaves the cell empty."""
    if key not in settings:
        return ""
    return "default" if settings[key] is None else str(settings[key])
