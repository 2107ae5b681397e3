"""Jobs show progress by printing tagged JSON lines, so one reader serves every kind of cluster.

| kind | fields |
|---|---|
| `progress` | `done`, `total` (0 if unknown), `unit`, and an optional `text` |
| `note` | `text`, shown to the user once |
| `step` | `step`, `total`, `loss`, and the other training metrics |
| `failure` | `passing`, `cause`, `message` |

A stage may add kinds of its own, which only its observer reads.
"""

import json
import sys
from typing import Any

TAG = "@pretrain-flows "
Event = dict[str, Any]


def emit(kind: str, **fields: Any) -> None:
    # One write, so that the lines of processes that share a log don't interleave.
    sys.stdout.write(f"{TAG}{json.dumps({'kind': kind, **fields})}\n")
    sys.stdout.flush()


def parse_event(line: str) -> Event | None:
    """The event on a log line, behind whatever prefix srun or torchrun gave it."""
    _, tagged, rest = line.partition(TAG)
    if not tagged:
        return None
    try:
        event, _ = json.JSONDecoder().raw_decode(rest)
    except ValueError:
        return None
    return event if isinstance(event, dict) and "kind" in event else None
