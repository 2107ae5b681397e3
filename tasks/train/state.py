"""What a run's folder says of its training."""

from collections.abc import Iterator

from jobs.contract.train import CHECKPOINT_RECORD, Checkpoint, is_checkpoint_name
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run


def ledger_folder(run: Run, folder: str = "") -> str:
    """One ledger serves all the training of the run, or of the run in `folder`, so it has one job at most."""
    return f"{folder or run.dir}/train/ledger"


def training_ledger(run: Run, folder: str = "") -> Ledger:
    return run.ledger(ledger_folder(run, folder))


def checkpoint_folders(run: Run, folder: str = "") -> list[str]:
    """Whole or damaged, oldest first."""
    checkpoints = f"{folder or run.dir}/checkpoints"
    return [
        f"{checkpoints}/{name}" for name in sorted(filter(is_checkpoint_name, run.files.list(checkpoints)))
    ]


def kept_checkpoints(run: Run, folder: str = "") -> list[Checkpoint]:
    """The complete checkpoints of the run, or of the run in `folder`, oldest first."""
    records = {f"{each}/{CHECKPOINT_RECORD}": each for each in checkpoint_folders(run, folder)}
    contents = run.files.read_many(list(records)) if records else {}
    found = (Checkpoint.found_in(each, contents[path]) for path, each in records.items() if path in contents)
    return list(filter(None, found))


def job_input(run: Run, folder: str, name: str) -> Iterator[tuple[str, bytes]]:
    """The path and content of a file that the training jobs of the run in `folder` were given, newest first.

    Every job of a run with checkpoints has the same model and data, so an older one can stand in.
    """
    ledger = training_ledger(run, folder)
    attempt = ledger.latest()
    if attempt and (content := run.files.read(path := f"{attempt.job.folder}/{name}")) is not None:
        yield path, content
    for path in (f"{each}/{name}" for each in ledger.job_folders()):
        if (content := run.files.read(path)) is not None:
            yield path, content


def read_checkpoint(run: Run, folder: str) -> Checkpoint | None:
    """None for a folder whose record is missing or damaged."""
    content = run.files.read(f"{folder}/{CHECKPOINT_RECORD}")
    return None if content is None else Checkpoint.found_in(folder, content)
