"""The errors with which a worker ends: torch's, with their cause, and those of a bad loss.

The cause matters, because a job's first cause outranks the errors that it sets off in the other ranks.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.contract.symptoms import symptom_of
from jobs.contract.train import Checkpoint, TrainJob

_CACHE_CODE = re.compile(r"triton/runtime/cache\.py|_inductor/codecache\.py")
_MEMORY_ADVICE = (
    "Lower train.micro_batch_size, or set train.activation_checkpointing=true, train.data_parallel=sharded "
    "or more train.nodes. The run then goes on from its last checkpoint."
)


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except (PretrainError, SystemExit, KeyboardInterrupt):
        raise
    # torch.distributed.checkpoint's own error is no Exception.
    except BaseException as error:
        # A checkpoint's error is raised on every rank, whichever met it.
        node = "" if hasattr(error, "failures") else Placement().node
        for each in _causes(error):
            if explained := _explain(each, node):
                raise explained from None
        if isinstance(error, Exception):
            raise
        raise Mistake(f"A checkpoint failed: {list(_causes(error))[-1]}", unexplained=True) from error


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and what lay behind it, on this rank or, in a checkpoint, on another."""
    yield error
    for failure, _ in getattr(error, "failures", {}).values():
        yield from _causes(failure)
    if behind := error.__cause__ or error.__context__:
        yield from _causes(behind)


def _explain(error: BaseException, node: str) -> PretrainError | None:
    if isinstance(error, PretrainError):
        return error
    if not isinstance(error, Exception):
        return None
    words = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__) if isinstance(error, OSError) else []
    in_cache = any(_CACHE_CODE.search(frame.filename) for frame in frames)
    symptom = symptom_of(f"{words} in the kernel cache" if in_cache else words)
    if symptom is None or symptom.blame == "unknown":
        return None
    # A file's name may well hold the name of a library.
    if symptom.blame == "peer" and getattr(error, "filename", None):
        return None
    if symptom.cause == Cause.OUT_OF_MEMORY:
        symptom = symptom._replace(meaning=f"Training ran out of memory on {{node}}. {_MEMORY_ADVICE}")
    return symptom.error(node, words.splitlines()[0])


def not_finite_error(job: TrainJob, kept: list[int], step: int, origins: set[str]) -> Mistake:
    """`origins` are the nodes whose own loss wasn't. Gradients are summed, so theirs tell nothing."""
    culprit = min(origins) if len(origins) == 1 else ""
    what = f"The loss of {culprit}" if culprit else "The loss or its gradient"
    message = f"{what} isn't finite at step {step}.\n{_advice(job, kept, step, step)}"
    return Mistake(message, Cause.NOT_FINITE, culprit=culprit, step=step, batches=1)


def spike_error(job: TrainJob, kept: list[int], standing: Checkpoint) -> Mistake | None:
    """`kept` are the steps that have checkpoints. Returns None if none from before the spike is left."""
    onset = standing.trend.high_since
    oldest = kept[0] if kept else standing.first_step
    if oldest >= onset:
        return None
    # A step's loss comes before its update, so the batch before the first high one may have done the harm.
    first = max(oldest + 1, onset - 1)
    message = (
        f"The loss has stayed far above {standing.trend.usual:.3f} since step {onset}.\n"
        f"{_advice(job, kept, first, standing.step)}"
    )
    return Mistake(message, Cause.LOSS_SPIKE, step=first, batches=standing.step - first + 1)


def _advice(job: TrainJob, kept: list[int], first: int, last: int) -> str:
    if not (before := [step for step in kept if step < first]):
        return "Lower train.optimizer.lr, or raise train.optimizer.warmup_steps."
    return (
        f"The checkpoint of step {before[-1]} is kept. Fork from it under a new name, with "
        f"train.resume_from={job.name}@{before[-1]} and train.skip_batches={last - before[-1]} "
        "or a lower train.optimizer.lr."
    )
