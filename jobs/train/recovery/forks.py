"""The fork server: a process that has done the imports and has never touched a GPU.

Each round's workers are forked from it. Between rounds it ends what they left behind, and waits for the
driver to free their GPU memory, which can take seconds.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from jobs.contract.events import emit
from jobs.contract.placement import Placement
from jobs.train.recovery.warm_start import warm

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LOOK_SECONDS = 0.02
READY = "ready"
_FREEING_SECONDS, _QUERY_SECONDS, _QUERY_PAUSE_SECONDS = 30.0, 10.0, 0.25
"""A wait and its last query together stay under the minute that the agent allows for ending workers."""
_SLACK_MIB = 512


class Start(NamedTuple):
    settings_file: str
    variables: list[dict[str, str]]
    """Each worker's own."""


class Exit(NamedTuple):
    worker: int
    code: int | None
    """Below 0 for a signal, and None if the agent had it killed."""


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def serve(agent: Connection, warm_up: Callable[[], None], gpus: bool) -> None:
    """Takes a `Start` or a signal to pass on, and answers with each `Exit`. Returns only in a worker."""
    die_with_parent()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    idle_memory = used_gpu_mib() if gpus else {}
    can_fork = warm(warm_up, gpus)
    agent.send(READY)
    running: dict[int, int] = {}
    killed, helpers = False, set[int]()
    while True:
        order = _next_order(agent)
        # Before a kill, so that a worker that had ended by itself is known for that.
        if _reap(running, agent, killed, helpers):
            # The agents check their nodes and agree on the next round meanwhile.
            await_gpu_memory(idle_memory)
        if isinstance(order, Start):
            running, killed, helpers = {}, False, _children()
            for worker, variables in enumerate(order.variables):
                if not (process := os.fork()):
                    agent.close()
                    return _become_worker(order.settings_file, variables, can_fork)
                running[process] = worker
        elif order:
            killed |= order == signal.SIGKILL
            for process in running:
                os.kill(process, order)


def _next_order(agent: Connection) -> Start | signal.Signals | None:
    try:
        order: Start | signal.Signals | None = agent.recv() if agent.poll(_LOOK_SECONDS) else None
    except (EOFError, OSError):
        os._exit(0)
    return order


def _reap(running: dict[int, int], agent: Connection, killed: bool, helpers: set[int]) -> bool:
    """Report the workers that have ended, and return whether the last one just has."""
    was_running = bool(running)
    for process in list(running):
        ended, status = os.waitpid(process, os.WNOHANG)
        if ended:
            worker, code = running.pop(process), os.waitstatus_to_exitcode(status)
            if not running:
                _end_orphans(helpers)
            agent.send(Exit(worker, None if killed and code == -signal.SIGKILL else code))
    return was_running and not running


def _end_orphans(helpers: set[int]) -> None:
    """What the workers started would keep its GPU's memory, and a script's might go on writing.

    `helpers` are the children from before the round. One that is stuck on a GPU would never end.
    """
    while orphans := _children() - helpers:
        for process in orphans:
            os.kill(process, signal.SIGKILL)
        for process in orphans:
            os.waitpid(process, 0)


def _children() -> set[int]:
    found = set()
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(path.name))
    return found


def _become_worker(settings_file: str, variables: dict[str, str], can_fork: bool) -> None:
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(variables)
    sys.argv[-1] = settings_file
    if not can_fork:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:-1], settings_file])


def used_gpu_mib() -> dict[str, int]:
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


def await_gpu_memory(idle: dict[str, int]) -> None:
    """Return once the GPUs are back near `idle`, their use before the first worker, or the time is up."""
    end = time.monotonic() + _FREEING_SECONDS
    while idle and (held := _most_held(idle)) > _SLACK_MIB:
        if time.monotonic() >= end:
            text = (
                f"A GPU of {Placement().node} still holds {held:,} MiB more than before training, "
                f"{_FREEING_SECONDS:g} s after its workers ended. The next ones may run out of memory."
            )
            return emit("note", text=text)
        time.sleep(_QUERY_PAUSE_SECONDS)
    return None


def _most_held(idle: dict[str, int]) -> int:
    return max((used - idle[gpu] for gpu, used in used_gpu_mib().items() if gpu in idle), default=0)
