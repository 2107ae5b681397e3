"""`train.profile`: a trace of the leading rank, for Perfetto or chrome://tracing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from jobs.contract.events import emit
from jobs.contract.train import TrainJob

_SKIPPED, _TRACED = 2, 2
"""The first steps compile and fill the allocator."""


@contextmanager
def profiled(job: TrainJob, leads: bool, resumed: int) -> Iterator[Callable[[], None]]:
    """Gives what to call after each step."""
    if not (job.settings.profile and leads):
        yield lambda: None
        return
    skipped = max(0, min(_SKIPPED, job.recipe.max_steps - resumed - _TRACED))
    path = Path(job.folder, "traces", f"step-{resumed + skipped + 1}.json.gz")

    def write(trace: profiler.profile) -> None:
        path.parent.mkdir(exist_ok=True)
        trace.export_chrome_trace(str(path))
        emit("note", text=f"The profiler's trace is in {path}.")

    when = profiler.schedule(wait=max(0, skipped - 1), warmup=min(1, skipped), active=_TRACED, repeat=1)
    with profiler.profile(schedule=when, on_trace_ready=write, record_shapes=True) as running:
        yield running.step
