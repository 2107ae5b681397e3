"""What a run's folder says of its training."""

from jobs.contract.train import CHECKPOINT_RECORD, Checkpoint, is_checkpoint_name
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run


def ledger_folder(run: Run, folder: str = "") -> str:
    """One ledger serves all the training of the run, or of the run in `folder`, so it has one job at most."""
    return f"{folder or run.dir}/train/ledger"


def training_ledger(run: Run, folder: str = "") -> Ledger:
    return run.ledger(ledger_folder(run, folder))


def is_live_or_done(run: Run) -> bool:
    """Whether a training job is queued or running, or the last one reached its end."""
    ledger = training_ledger(run)
    if (attempt := ledger.latest()) is None:
        return False
    outcome = ledger.outcome(attempt)
    return outcome is None or outcome.failure is None


def checkpoint_folders(run: Run, folder: str = "") -> list[str]:
    """Whole or damaged, oldest first."""
    checkpoints = f"{folder or run.dir}/checkpoints"
    return [
        f"{checkpoints}/{name}" for name in sorted(filter(is_checkpoint_name, run.files.list(checkpoints)))
    ]


def kept_checkpoints(run: Run, folder: str = "") -> list[Checkpoint]:
    """The complete checkpoints of the run, or of the run in `folder`, oldest first."""
    return [found for each in checkpoint_folders(run, folder) if (found := read_checkpoint(run, each))]


def read_checkpoint(run: Run, folder: str) -> Checkpoint | None:
    """None for a folder whose record is missing or damaged."""
    content = run.files.read(f"{folder}/{CHECKPOINT_RECORD}")
    return None if content is None else Checkpoint.found_in(folder, content)
