"""Finding and signalling the processes of a mock job, and only those."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from blocks.job import JobRef

SUPERVISOR = "blocks.mock.supervisor"
CANCEL_SIGNAL = signal.SIGUSR1
"""Tells a supervisor to cancel its job, when the disk takes no marker."""


def supervisors(jobs: Path) -> dict[psutil.Process, JobRef]:
    """Find the supervisors of this `jobs` folder. Their arguments tell of a live job when no file does."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            match process.cmdline():
                case [_, "-m", module, place, name, folder] if module == SUPERVISOR:
                    if os.path.realpath(Path(place).parent) == os.path.realpath(jobs):
                        found[process] = JobRef(id=Path(place).name, name=name, folder=folder, elements=())
    return found


def family(process: psutil.Process) -> list[psutil.Process]:
    """The process and its descendants. torchrun's workers leave its process group, so a group won't do."""
    with suppress(psutil.Error):
        members = [process, *process.children(recursive=True)]
        # Jobs that this one has submitted aren't a part of it.
        apart = {each for member in members if _is_supervisor(member) for each in _with_children(member)}
        return [member for member in members if member not in apart]
    return []


def _is_supervisor(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.cmdline()[1:3] == ["-m", SUPERVISOR]
    return False


def _with_children(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return [process]


def send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        # psutil refuses an id that another process has taken since.
        with suppress(psutil.Error):
            process.send_signal(number)


def kill_survivors(started_at: dict[int, float]) -> None:
    """End what a dead supervisor left running, before its job is retried."""
    for pid, start in started_at.items():
        with suppress(psutil.Error):
            if abs((process := psutil.Process(pid)).create_time() - start) < 2:
                send(family(process), signal.SIGKILL)
