"""The errors for a loss that isn't finite or has spiked. The flow decides whether the run goes on."""

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.train import Checkpoint, TrainJob


def not_finite(job: TrainJob, kept: list[int], step: int, origins: set[str]) -> Mistake:
    """`origins` are the nodes whose own loss wasn't. Gradients are summed, so theirs tell nothing."""
    culprit = min(origins) if len(origins) == 1 else ""
    what = f"The loss of {culprit}" if culprit else "The loss or its gradient"
    message = f"{what} isn't finite at step {step}.\n{_advice(job, kept, step, step)}"
    return Mistake(message, Cause.NOT_FINITE, culprit=culprit, step=step, batches=1)


def spike(job: TrainJob, kept: list[int], standing: Checkpoint) -> Mistake | None:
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
