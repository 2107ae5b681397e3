"""Jobs show progress by printing tagged JSON lines, so one reader serves every kind of cluster.

| kind | fields |
|---|---|
| `progress` | `done`, `total` (0 if unknown), `unit`, and an optional `text` |
| `note` | `text`, shown to the user once |
| `step` | `step`, `total`, `loss`, and the other training metrics |
| `failure` | `passing` (it is transient), `cause`, `message`; where known `node`, `time`, the `culprit`, |
| | `unexplained`, and the bad `step` with the number of `batches` from there that are suspect |

After a restart in place, each also has the `round`.
Training's other kinds are in `train.py`. A stage may add kinds of its own, which only its observer reads.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from jobs.contract.placement import ROUND

TAG = "@pretrain-flows "
Event = dict[str, Any]
_DEEPEST = 8
_DECODER = json.JSONDecoder()


def emit(kind: str, **fields: Any) -> None:
    if number := int(os.environ.get(ROUND) or 0):
        fields = {"round": number} | fields
    # One write, so that the lines of processes that share a log don't interleave.
    sys.stdout.write(f"{TAG}{json.dumps({'kind': kind, **fields})}\n")
    sys.stdout.flush()


def parse_event(line: str) -> Event | None:
    """The event on a log line, behind whatever prefix srun or torchrun gave it.

    Any program may print anything, so None is also the answer for an event that its readers couldn't use.
    """
    _, tagged, rest = line.partition(TAG)
    if not tagged:
        return None
    try:
        event, _ = _DECODER.raw_decode(rest)
    except (ValueError, RecursionError):
        return None
    if type(event) is not dict or not _is_text(event.get("kind")) or not _has_its_fields(event):
        return None
    if rest.count("{") + rest.count("[") > _DEEPEST and not _is_shallow(event, _DEEPEST):
        return None
    if "\\u" in rest:
        # Half a surrogate pair, as in a file name that isn't UTF-8, can be neither printed nor stored.
        event = json.loads(json.dumps(event, ensure_ascii=False).encode(errors="replace"))
    return event


def _has_its_fields(event: Event) -> bool:
    required, optional = _FIELDS.get(event["kind"], ({}, {}))
    optional = optional | {"round": _is_count}
    return all(fits(event.get(name)) for name, fits in required.items()) and all(
        (value := event.get(name)) is None or fits(value) for name, fits in optional.items()
    )


def _is_shallow(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    inside = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(each, levels - 1) for each in inside)


def _is_text(value: Any) -> bool:
    return type(value) is str


def _is_texts(value: Any) -> bool:
    return type(value) is list and all(map(_is_text, value))


def _is_flag(value: Any) -> bool:
    return type(value) is bool


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_number(value: Any) -> bool:
    """The range holds all of float32, and no product or quotient of a few such numbers overflows."""
    return type(value) in (int, float) and (value == 0 or 1e-50 < abs(value) < 1e50)


def _is_amount(value: Any) -> bool:
    return _is_number(value) and value >= 0


_Checks = dict[str, Callable[[Any], bool]]
_STEP_AMOUNTS = ("lr", "grad_norm", "seconds", "tokens_per_second", "mfu", "time")
_FIELDS: dict[str, tuple[_Checks, _Checks]] = {
    "progress": ({"done": _is_amount, "total": _is_amount}, {"unit": _is_text, "text": _is_text}),
    "note": ({"text": _is_text}, {}),
    "failure": (
        {"passing": _is_flag, "cause": _is_text, "message": _is_text},
        {
            "node": _is_text,
            "time": _is_amount,
            "culprit": _is_text,
            "unexplained": _is_flag,
            "step": _is_count,
            "batches": _is_count,
        },
    ),
    "step": (
        {"step": _is_count, "loss": _is_number},
        {"total": _is_count, "name": _is_text, "aux_loss": _is_number, "seconds_left": _is_number}
        | dict.fromkeys(_STEP_AMOUNTS, _is_amount),
    ),
    "restart": ({"round": _is_count}, {}),
    "stint": (
        dict.fromkeys(("resumed", "first_step", "step"), _is_count)
        | dict.fromkeys(("ready", "first_seconds", "time", "saves", "validation"), _is_amount),
        {},
    ),
    "resumed": ({"step": _is_count}, {}),
    "validation": ({"step": _is_count, "loss": _is_number}, {}),
    "checkpoint": ({"step": _is_count}, {}),
    "spike": ({"step": _is_count, "loss": _is_number, "usual": _is_number}, {}),
    "straggler": ({"node": _is_text, "rank": _is_count, "ratio": _is_amount, "pays": _is_flag}, {}),
    "phase": ({"name": _is_text}, {}),
    "transport": ({"network": _is_text}, {}),
    "finding": ({"subject": _is_text, "ok": _is_flag, "detail": _is_text, "fix": _is_text}, {}),
    "interpreter": ({"python": _is_text, "version": _is_text, "torch": _is_text, "lacking": _is_texts}, {}),
}
"""By kind: the fields that it must have, and those that it may."""
