"""The folder of checkpoints: what is in it, whether it is whole, and what may go. Needs no torch."""

import os
import shutil
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.placement import ensure_newest
from jobs.contract.retention import surplus
from jobs.contract.train import (
    CHECKPOINT_RECORD,
    Checkpoint,
    Milestones,
    checkpoint_folder,
    is_checkpoint_name,
    pin_path,
)

_UNFINISHED = ".unfinished-"


def folders(checkpoints: str) -> list[Path]:
    """Return the folders that are named as checkpoints, oldest first."""
    return sorted(path for path in Path(checkpoints).glob("step-*") if is_checkpoint_name(path.name))


def read(folder: Path) -> Checkpoint | None:
    """None where the record is missing or damaged."""
    try:
        return Checkpoint.found_in(str(folder), (folder / CHECKPOINT_RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None


def kept(checkpoints: str) -> list[Checkpoint]:
    """The complete checkpoints, oldest first."""
    return [checkpoint for folder in folders(checkpoints) if (checkpoint := read(folder))]


def checksum(path: Path) -> tuple[int, int]:
    """A file's size and CRC-32."""
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return size, crc


def damage(checkpoint: Checkpoint, rank: int = 0, world_size: int = 1) -> str:
    """What is wrong with this rank's share of the files, if anything. A disk that fails to read raises."""
    for name in sorted(checkpoint.files.keys() | checkpoint.file_sizes.keys())[rank::world_size]:
        try:
            if not _is_as_written(checkpoint, name):
                return f"{name} isn't as it was written"
        except FileNotFoundError:
            return f"{name} is missing"
    return ""


def _is_as_written(checkpoint: Checkpoint, name: str) -> bool:
    path = Path(checkpoint.path, name)
    if name in checkpoint.files:
        return checksum(path) == checkpoint.files[name]
    return path.stat().st_size == checkpoint.file_sizes[name]


def unfinished_folder(checkpoints: str) -> Path:
    """A new name to write under, which no reader takes for a checkpoint."""
    return Path(checkpoints, _UNFINISHED + uuid.uuid4().hex[:12])


def remove_unfinished(checkpoints: str) -> None:
    """Clear what killed attempts left. Call it before this attempt's first save."""
    ensure_newest()
    for folder in list(Path(checkpoints).glob(f"{_UNFINISHED}*")):
        # Renamed first: a writer that was given up for dead may wake between its last check and its commit.
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(unfinished_folder(checkpoints)), ignore_errors=True)


def set_aside(folder: Path, why: str = "damaged") -> Path:
    """Take a checkpoint out of use, without destroying what someone may yet rescue."""
    ensure_newest()
    return folder.rename(folder.with_name(f"{why}-{folder.name}-{uuid.uuid4().hex[:6]}"))


def commit(written: Path, draft: Checkpoint) -> Checkpoint:
    """Give a fully written folder its record and its name, in one step as readers see it."""
    final = Path(checkpoint_folder(str(written.parent), draft.step))
    checkpoint = draft.model_copy(update={"path": str(final), "id": uuid.uuid4().hex[:12]})
    # Readers take the path from where they find it.
    write_atomically(written / CHECKPOINT_RECORD, checkpoint.model_copy(update={"path": "."}).encode())
    _sync_folder(written)
    ensure_newest()
    if final.exists():
        raise Mistake(f"{final} was made by something else while this job trained. Is a second one running?")
    written.rename(final)
    _sync_folder(final.parent)
    return checkpoint


def prune(checkpoints: str, keep: int, milestones: Milestones | None = None) -> None:
    for checkpoint in surplus(kept(checkpoints), keep, milestones or Milestones(), os.listdir(checkpoints)):
        ensure_newest()
        # Renamed first, so that a kill never leaves half a checkpoint under its own name.
        aside = Path(checkpoint.path).rename(unfinished_folder(checkpoints))
        # A reader pins and then looks, so it has either seen that this is gone or is seen here.
        pins = Path(pin_path(checkpoint.path, "*"))
        if any(pins.parent.glob(pins.name)):
            aside.rename(checkpoint.path)
        else:
            shutil.rmtree(aside, ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
