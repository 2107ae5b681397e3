"""Writes the mean of some checkpoints' weights as a checkpoint of its own, a tensor at a time."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from jobs.contract.atomic import output_folder
from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.model import AverageJob, ConvertJob
from jobs.contract.program import main
from jobs.contract.train import REFERENCE_FILE, Checkpoint
from jobs.model.convert import convert
from jobs.model.reference import Reference
from jobs.model.sources.base import Source, open_source
from jobs.model.sources.folder import write_plain
from jobs.train.checkpoints import store
from jobs.train.checkpoints.verify import find_damage
from jobs.train.model.loading import prepare_process


def average(job: AverageJob) -> Checkpoint:
    """Average checkpoints with equal weights, and record the outputs that a conversion must give again."""
    prepare_process()
    ids = {label: source.checkpoint.id for label, source in job.sources.items()}
    for kept in store.kept(job.checkpoints):
        if kept.averaged == ids and not store.damage(kept):
            return kept
    store.remove_unfinished(job.checkpoints)
    *others, newest = job.sources.values()
    _require_whole(others)
    _require_read_rightly(newest, store.unfinished_folder(job.checkpoints))
    with output_folder(written := store.unfinished_folder(job.checkpoints)) as folder:
        write_plain(_mean([open_source(each) for each in (*others, newest)]), folder)
        reference = Reference.of(newest.checkpoint.path).recomputed(folder)
        (folder / REFERENCE_FILE).write_bytes(reference.encode())
    for damaged in store.folders(job.checkpoints):
        store.set_aside(damaged)
    own = {"step", "engine", "identity", "first_step", "mixing"}
    files = {path.name: store.checksum(path) for path in written.iterdir()}
    draft = Checkpoint(path="", id="", averaged=ids, files=files, **newest.checkpoint.model_dump(include=own))
    return store.commit(written, draft)


def _require_whole(sources: Sequence[ConvertJob]) -> None:
    for done, source in enumerate(sources):
        emit("progress", done=done, total=len(sources), unit="checkpoints verified")
        if found := find_damage(source.checkpoint):
            raise Mistake(f"{source.checkpoint.path} is damaged: {found}.\nAverage other steps.")


def _require_read_rightly(source: ConvertJob, scratch: Path) -> None:
    """No engine has recorded outputs for the mean, so one of its parts is converted and checked instead."""
    convert(source.model_copy(update={"output": str(scratch / "model")}))
    shutil.rmtree(scratch)


def _mean(sources: Sequence[Source]) -> Source:
    def read(name: str) -> torch.Tensor:
        total = sources[-1].read(name)
        if not total.is_floating_point():
            return total
        total = total.to(torch.float32, copy=True)
        for source in sources[:-1]:
            total += source.read(name)
        return total.div_(len(sources))

    return Source(sources[-1].config, read)


if __name__ == "__main__":
    main(AverageJob, average)
