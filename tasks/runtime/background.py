"""A thread that submits jobs of its own while the run trains."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from types import TracebackType
from typing import Self, TypeVar

from blocks.cluster import Connection
from tasks.runtime.context import Context
from tasks.runtime.executor import ClusterExecutor
from tasks.runtime.retries import with_retries
from tasks.runtime.run import Run
from tasks.runtime.watcher import Detached

T = TypeVar("T")


class BackgroundWork:
    """Its `work` runs from the start of a `with` block. If the block fails, its jobs are cancelled."""

    def __init__(self, run: Run, work: Callable[["BackgroundWork"], None]) -> None:
        self.run, self._work = run, work
        self.training_ended, self._stopping = threading.Event(), threading.Event()
        self._ended: Future[None] = Future()
        self._side: Run | None = None

    def __enter__(self) -> Self:
        threading.Thread(target=copy_context().run, args=(self._call,), daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.training_ended.set()
            try:
                while not wait([self._ended], timeout=1).done:
                    self.run.report.heartbeat()
            except BaseException as interrupt:
                self._stop(interrupt)
                raise
            return self._ended.result()
        return self._stop(error)

    def pause(self) -> None:
        """Between two looks at the checkpoints. Raises `Detached` when it is time to go."""
        if not self.training_ended.is_set():
            self.training_ended.wait(min(10, 5 * self.run.cluster.poll_seconds[0]))
        if self._stopping.is_set():
            raise Detached

    def side_run(self, withdrawn: Callable[[], bool] = lambda: False) -> Run:
        """Open the run again with no displays, for work whose failures aren't its own.

        `withdrawn` ends its jobs.
        """
        run = self.run
        connection = Connection(run.scheduler, run.files, run.nodes)
        self._side = side = Run(run.settings, run.cluster, connection, run.report.silent(), aside=True)
        side.packages = dict(run.packages)
        side.dispatcher.markers.withdrawn = lambda: self._stopping.is_set() or withdrawn()
        return side

    def _call(self) -> None:
        try:
            self._ended.set_result(self._work(self))
        except BaseException as error:
            self._ended.set_exception(error)

    def _stop(self, error: BaseException) -> None:
        # A flow that is only interrupted leaves its jobs running.
        if not isinstance(error, Exception) and self._side:
            self._side.dispatcher.watcher.detach()
        self._stopping.set()
        self.training_ended.set()
        wait([self._ended], timeout=60 if isinstance(error, Exception) else 0)


def with_stage(side: Run, stage: str, call: Callable[[Context], T]) -> T:
    """Call it as that stage's body, and again after a transient failure."""
    side.report.add_stage(stage)
    ctx = Context(side, stage, side.report.of(stage), ClusterExecutor(), exclusive=False)
    return with_retries(lambda: call(ctx), ctx.report, side.settings.retries, ctx.pause, math.inf)
