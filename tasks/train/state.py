"""What a run's folder says of its training."""

from jobs.contract.errors import Mistake
from jobs.contract.train import CHECKPOINT_RECORD, Checkpoint, is_checkpoint_name
from tasks.runtime.run import Run


def ledger_folder(run: Run) -> str:
    """One ledger serves all of a run's training, so that two extents never train at once."""
    return f"{run.dir}/train/ledger"


def is_live_or_done(run: Run) -> bool:
    """Whether a training job is queued or running, or the last one reached its end."""
    ledger = run.ledger(ledger_folder(run))
    if (attempt := ledger.latest()) is None:
        return False
    outcome = ledger.outcome(attempt)
    return outcome is None or outcome.failure is None


def kept_checkpoints(run: Run, folder: str = "") -> list[Checkpoint]:
    """The complete checkpoints of the run, or of the run in `folder`, oldest first."""
    checkpoints = f"{folder or run.dir}/checkpoints"
    names = sorted(filter(is_checkpoint_name, run.files.list(checkpoints)))
    return [found for name in names if (found := read_checkpoint(run, f"{checkpoints}/{name}"))]


def read_checkpoint(run: Run, folder: str) -> Checkpoint | None:
    """None for a folder whose record is missing or damaged."""
    if (content := run.files.read(f"{folder}/{CHECKPOINT_RECORD}")) is None:
        return None
    try:
        # The folder may have been moved or copied since it was written.
        return Checkpoint.decode(content, folder).model_copy(update={"path": folder})
    except Mistake:
        return None
