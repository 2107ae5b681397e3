"""Where an attempt starts, whatever its engine: the newest checkpoint that is whole, a fork, or step 0."""

from pathlib import Path

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.train import Checkpoint, TrainJob
from jobs.training.checkpoints import store
from jobs.training.world import World


def starting_point(job: TrainJob, world: World) -> Checkpoint:
    """Where training stands. Its `path` is the folder to load, or empty. Every rank must call it."""
    if own := _newest_whole(job.checkpoints, world):
        if own.identity != job.identity:
            raise Mistake(
                f"{own.path} was trained with other settings or data. Choose another name for this run, "
                "and fork with train.resume_from."
            )
        return own
    if job.fork is None:
        return Checkpoint(path="", id="", step=0, identity=job.identity, engine=job.settings.engine)
    if damage := _damage(job.fork, world):
        raise Mistake(f"train.resume_from: in {job.fork.path}, {damage}. Fork from another step.")
    skipped = job.fork.skipped_batches + job.settings.skip_batches
    return job.fork.model_copy(update={"identity": job.identity, "seconds": 0, "skipped_batches": skipped})


def _newest_whole(checkpoints: str, world: World) -> Checkpoint | None:
    if world.leads:
        store.remove_unfinished(checkpoints)
    found = world.from_leader([(f, store.read(f)) for f in store.folders(checkpoints) if world.leads])
    damaged: dict[Path, str] = {}
    whole = None
    for folder, checkpoint in reversed(found):
        if not (damage := _damage(checkpoint, world) if checkpoint else "its record is unreadable"):
            whole = checkpoint
            break
        damaged[folder] = damage
    # One bad checkpoint is bad luck. With several and no good one, starting over would hide a bad disk.
    if whole is None and len(damaged) > 1:
        listed = "; ".join(f"{folder.name}: {damage}" for folder, damage in damaged.items())
        raise Mistake(
            f"Every checkpoint in {checkpoints} is damaged ({listed}). "
            "Restore one, or move them away to train from the start."
        )
    for folder, damage in damaged.items() if world.leads else ():
        emit("note", text=f"Passing over {folder.name}: {damage}. It is now {store.set_aside(folder)}.")
    return whole


def _damage(checkpoint: Checkpoint, world: World) -> str:
    return max(world.gather(store.damage(checkpoint, world.rank, world.size)))
