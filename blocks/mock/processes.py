"""Signalling the processes of a mock job, and only those."""

import signal
from collections.abc import Iterable
from contextlib import suppress

import psutil


def family(process: psutil.Process) -> list[psutil.Process]:
    """The process and its descendants. torchrun's workers leave its process group, so a group won't do."""
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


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
