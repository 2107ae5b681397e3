"""Takes each checkpoint that NeMo 1 has finished into the run's own folder of them.

NeMo's own resume gives up for good if a kill left it two last checkpoints, or an unfinished one alone.
"""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from jobs.contract.errors import Mistake
from jobs.contract.records import measure
from jobs.contract.train import Checkpoint
from jobs.train.checkpoints import store

HPARAMS = "hparams.yaml"
_UNFINISHED = "-unfinished"
_NAME = re.compile(r".*--val_loss=(.+?)-step=(\d+)-consumed_samples=.+-last")


class Saved(NamedTuple):
    step: int
    validation_loss: float
    folder: Path


def step_of(folder: str) -> int:
    """Read a checkpoint's step from the name that NeMo gave it, or return 0."""
    found = re.search(r"-step=(\d+)", Path(folder).name)
    return int(found[1]) if found else 0


def is_saving(results: Path) -> bool:
    return any((results / "checkpoints").glob(f"*{_UNFINISHED}"))


def newest_finished(results: Path) -> Saved | None:
    """NeMo keeps a marker beside a folder for as long as it is writing or deleting it."""
    named = [
        (found, folder)
        for folder in (results / "checkpoints").glob("*")
        if (found := _NAME.fullmatch(folder.name))
    ]
    finished = [
        Saved(int(found[2]), float(found[1]), folder)
        for found, folder in named
        if not folder.with_name(folder.name + _UNFINISHED).exists() and folder.is_dir()
    ]
    return max(finished, default=None)


def adopt(saved: Saved, draft: Checkpoint, checkpoints: str) -> Checkpoint:
    written = store.unfinished_folder(checkpoints)
    written.mkdir(parents=True)
    # NeMo reads how much of the data has been used from the folder's name, so the name must stay.
    saved.folder.rename(written / saved.folder.name)
    if (hparams := saved.folder.parent.with_name(HPARAMS)).exists():
        shutil.copyfile(hparams, written / HPARAMS)
    names = (str(path.relative_to(written)) for path in written.rglob("*") if path.is_file())
    return store.commit(written, draft.model_copy(update={"file_sizes": measure(written, names)}))


def nemo_folder(checkpoint: Checkpoint) -> Path:
    """What NeMo itself takes for the checkpoint."""
    for folder in Path(checkpoint.path).iterdir():
        if _NAME.fullmatch(folder.name):
            return folder
    raise Mistake(
        f"{checkpoint.path} holds no checkpoint of NeMo 1's. Only its own engine can go on from it."
    )
