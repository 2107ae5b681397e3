"""Reads NeMo 1's progress bar."""

import re
from typing import NamedTuple

_COUNTER = re.compile(r"Epoch \d+:.*?\|\s*(\d+)/\d+ \[")
_VALUE = re.compile(r"(\w[\w ]*)=(-?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf))(?=[,\]])")


class Step(NamedTuple):
    number: int
    loss: float
    seconds: float
    """0 where the bar doesn't say."""


def read_step(line: str) -> Step | None:
    values = dict(_VALUE.findall(line))
    if not (counter := _COUNTER.search(line)) or "reduced_train_loss" not in values:
        return None
    # The counter moves before the values do, but `global_step` is rounded to three digits once it is large.
    before = values.get("global_step", "e")
    number = int(counter[1]) if "e" in before else round(float(before)) + 1
    return Step(number, float(values["reduced_train_loss"]), float(values.get("train_step_timing in s", 0)))


def is_validating(line: str) -> bool:
    return line.lstrip("\x1b[A ").startswith("Validation")
