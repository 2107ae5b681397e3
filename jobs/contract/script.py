"""A trainer of the user's own: its settings, and how its log tells of its progress."""

import math
import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from jobs.contract.settings import Settings

SCRIPT_FOLDER = "script"
"""In the run's folder: what `{checkpoints}` stands for."""
PLACEHOLDER = re.compile(r"(?<![${])\{(checkpoints|data|tokenizer|max_steps|init_from)\}")
_NUMBER = r"[-+]?(?:\d[\d.]*(?:[eE][-+]?\d+)?|nan|inf)"
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LONGEST_LINE = 4096
READY_PATTERNS = {
    # It prints the loss, and then draws its bar again.
    "trainer": [
        rf"\{{'loss': '?(?P<loss>{_NUMBER})",
        rf"\{{'eval_loss': '?(?P<validation_loss>{_NUMBER})",
        r"^ *\d+%\|[^|]*\| *(?P<step>\d+)/(?P<total>\d+) \[",
        r"(?P<end>\{'train_runtime': )",
    ],
    "torchtitan": [
        rf"validate step: *\d+ +loss: *(?P<validation_loss>{_NUMBER})",
        rf"(?<!validate )step: *(?P<step>\d+) +loss: *(?P<loss>{_NUMBER})",
    ],
    "megatron": [
        rf"validation loss at iteration \d+ .*lm loss value: (?P<validation_loss>{_NUMBER})",
        rf"iteration +(?P<step>\d+)/ *(?P<total>\d+) \|.* lm loss: (?P<loss>{_NUMBER})",
    ],
}


def _check_pattern(pattern: str) -> str:
    if pattern == "auto" or pattern in READY_PATTERNS:
        return pattern
    try:
        groups = re.compile(pattern).groupindex
    except re.error as error:
        raise ValueError(f"it is no regular expression: {error}") from error
    if not {"step", "loss"} <= groups.keys():
        raise ValueError(
            f"give {', '.join(READY_PATTERNS)}, or a pattern with (?P<step>...) and (?P<loss>...)"
        )
    return pattern


class ScriptSettings(Settings):
    """Any torchrun program."""

    run: list[str] = Field(
        [],
        description="What follows `torchrun`. It may name {checkpoints}, {data}, {tokenizer}, {max_steps} "
        "and {init_from}.",
    )
    files: list[str] = Field([], description="Files and folders of this machine, for its working folder.")
    files_from: str = Field("", description="Where `files` start from. By default, beside the run file.")
    progress: Annotated[str, AfterValidator(_check_pattern)] = Field(
        "auto",
        description="trainer, torchtitan, megatron, auto (any of them), or a regular expression with the "
        "groups step and loss, and optionally total and validation_loss.",
    )
    model: str = Field(
        "", description="The Hugging Face folder that it leaves, from {checkpoints}. Empty: the newest there."
    )

    @property
    def sent_files(self) -> list[str]:
        return self.files


class Reading(NamedTuple):
    """With neither loss, it is only a sign of life."""

    step: int
    total: int = 0
    loss: float | None = None
    validation_loss: float | None = None


class Progress:
    """Reads a log line by line. A loss whose line has no step belongs to the next step that is shown."""

    def __init__(self, pattern: str) -> None:
        ready = [each for name, own in READY_PATTERNS.items() if pattern in (name, "auto") for each in own]
        self._patterns = [re.compile(each) for each in ready or [pattern]]
        self._step = self._total = 0
        self._loss: float | None = None
        self._waits = False

    def read(self, line: str) -> Reading | None:
        line = _COLOURS.sub("", line[:_LONGEST_LINE])
        matches = filter(None, (pattern.search(line) for pattern in self._patterns))
        if not (found := {name: text for each in matches for name, text in each.groupdict().items() if text}):
            return None
        numbers = {name: _number(text) for name, text in found.items()}
        if (validated := numbers.get("validation_loss")) is not None and "loss" not in found:
            return Reading(self._step, self._total, validation_loss=validated)
        if (loss := numbers.get("loss")) is not None:
            self._loss = loss
        self._waits |= loss is not None or "end" in found
        # A bar that follows no loss may be another's, such as that of a validation.
        if not (self._waits and math.isfinite(step := numbers.get("step") or math.nan)):
            return Reading(self._step, self._total)
        total = numbers.get("total") or 0
        self._step, self._total, self._waits = int(step), int(total) if math.isfinite(total) else 0, False
        return Reading(self._step, self._total, self._loss, validated)


def _number(text: str) -> float | None:
    try:
        return float(text.replace(",", "").strip(".;|'\" "))
    except ValueError:
        return None
