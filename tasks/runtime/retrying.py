"""Calling a stage again after a passing fault: as a Prefect task inside a flow, and plainly outside one."""

import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from blocks.cluster import Unreachable
from jobs.contract.errors import PassingFault
from tasks.reporting.report import Report
from tasks.runtime.failures import GaveUp, JobFault

T = TypeVar("T")

# The ledger keeps the real budget, so Prefect's own only has to be out of the way.
_PREFECT_RETRIES = 1_000_000
_OUTAGE_SECONDS = 3600
_RECONNECT_PAUSES = (0.3, 1.0, 2.0)
_RECONNECT_SECONDS = 20


def in_flow() -> bool:
    context = sys.modules.get("prefect.context")
    return context is not None and context.FlowRunContext.get() is not None


class _Budget:
    """For faults that no ledger has counted: outages of the connection, and a stage's own."""

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._faults = 0
        self._first = 0.0

    def spend(self, fault: PassingFault, lasted: float) -> float:
        """Returns the pause before the next try."""
        if isinstance(fault, JobFault) or lasted > _OUTAGE_SECONDS:
            self._faults = 0
        if isinstance(fault, JobFault):
            return 0
        if self._faults == 0:
            self._first = time.monotonic()
        self._faults += 1
        patient = isinstance(fault, Unreachable) and time.monotonic() - self._first < _OUTAGE_SECONDS
        if self._faults > self._retries and not patient:
            raise GaveUp(f"{fault}\nRun the same command to try again.", fault.cause) from fault
        return min(60, 2 ** min(self._faults - 1, 6))


def reconnecting(call: Callable[[], T]) -> T:
    """For what a flow does between stages. It outlasts a cut, and still reports a wrong address soon."""
    began = time.monotonic()
    for pause in _RECONNECT_PAUSES:
        try:
            return call()
        except Unreachable:
            if time.monotonic() - began > _RECONNECT_SECONDS:
                raise
            time.sleep(pause)
    return call()


def with_retries(call: Callable[[], T], report: Report, retries: int, pause: Callable[[float], None]) -> T:
    budget = _Budget(retries)
    delay = 0.0

    def one_try() -> T:
        nonlocal delay
        pause(delay)
        began = time.monotonic()
        try:
            return call()
        except PassingFault as fault:
            delay = budget.spend(fault, time.monotonic() - began)
            report.note(f"{fault} Trying again.")
            raise

    if in_flow():
        return _as_prefect_task(one_try, report)
    while True:
        try:
            return one_try()
        except PassingFault:
            continue


def _as_prefect_task(one_try: Callable[[], T], report: Report) -> T:
    from prefect import Task
    from prefect.cache_policies import NO_CACHE

    def is_passing(task: Any, task_run: Any, state: Any) -> bool:
        return isinstance(state.result(raise_on_failure=False), PassingFault)

    task: Any = Task(
        one_try,
        name=report.stage,
        # As text it would be taken for a template, and a name may hold braces.
        task_run_name=lambda: f"{report.stage} {report.state.name}",
        retries=_PREFECT_RETRIES,
        retry_condition_fn=is_passing,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    # Prefect tells tasks apart by their function, which here is the same for every stage.
    task.task_key = f"pretrain-flows-{report.stage}"
    result: T = task()
    return result
