"""Waiting for the driver to free the GPU memory of workers that have ended, which it may do seconds later."""

import os
import subprocess
import time

from jobs.contract.events import emit
from jobs.contract.placement import Placement

_WAIT_SECONDS, _QUERY_SECONDS, _LOOK_SECONDS = 30.0, 10.0, 0.25
"""A wait and its last query together stay under the minute that the agent allows for ending workers."""
_SLACK_MIB = 512


def used_mib() -> dict[str, int]:
    """Return the memory in use on each of the job's GPUs, by UUID. It is empty if nvidia-smi doesn't say."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    # Where a node is shared, the other GPUs' memory comes and goes with other jobs.
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    try:
        query = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, errors="replace")
    except OSError:
        return {}
    try:
        lines = query.communicate(timeout=_QUERY_SECONDS)[0].splitlines()
    except subprocess.TimeoutExpired:
        # It isn't waited for, since a dead GPU never lets it go.
        query.kill()
        return {}
    rows = (line.partition(", ") for line in lines)
    return {gpu: int(used) for gpu, _, used in rows if used.isdecimal()}


def wait_until_freed(idle: dict[str, int]) -> None:
    """Return once the GPUs are back near `idle`, their use before the first worker, or the time is up."""
    end = time.monotonic() + _WAIT_SECONDS
    while idle and (held := _most_held(idle)) > _SLACK_MIB:
        if time.monotonic() >= end:
            text = (
                f"A GPU of {Placement().node} still holds {held:,} MiB more than before training, "
                f"{_WAIT_SECONDS:g} s after its workers ended. The next ones may run out of memory."
            )
            return emit("note", text=text)
        time.sleep(_LOOK_SECONDS)
    return None


def _most_held(idle: dict[str, int]) -> int:
    return max((used - idle[gpu] for gpu, used in used_mib().items() if gpu in idle), default=0)
