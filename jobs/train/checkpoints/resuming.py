"""Where any engine's attempt starts: the newest whole checkpoint, a fork, or step 0. Needs no torch."""

from pathlib import Path
from typing import Protocol, TypeVar

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.mixture import Mixing
from jobs.contract.placement import ensure_newest
from jobs.contract.spikes import LossTrend
from jobs.contract.train import Checkpoint, TrainJob
from jobs.train.checkpoints import store

T = TypeVar("T")


class Ranks(Protocol):
    """The processes that share the checking of a checkpoint's files."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]: ...

    def from_leader(self, value: T) -> T: ...


class Alone:
    """A process that has no others to talk to."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def from_leader(self, value: T) -> T:
        return value


def starting_point(job: TrainJob, ranks: Ranks) -> Checkpoint:
    """Return where training stands. Its `path` is the folder to load, or empty. Every rank must call this."""
    if ranks.rank == 0 and job.skips:
        _roll_back(job)
    if ranks.rank == 0:
        _undo_other_cooldown(job)
    own = _newest_whole(job.checkpoints, ranks)
    standing = going_on_from(job, own)
    if own is None and job.fork and (damage := _damage(job.fork, ranks)):
        raise Mistake(f"train.resume_from: in {job.fork.path}, {damage}. Fork from another step.")
    if standing.step < job.reached and ranks.rank == 0 and not (job.skips or _cooled_folders(job)):
        text = f"The checkpoint of step {job.reached} is lost, so training goes on from step {standing.step}."
        emit("note", text=text)
    return standing


def going_on_from(job: TrainJob, own: Checkpoint | None) -> Checkpoint:
    """Return where training stands, given the run's newest usable checkpoint."""
    if own:
        if own.identity != job.identity:
            raise Mistake(
                f"{own.path} was trained with other settings or data. Choose another name for this run, "
                "and fork with train.resume_from."
            )
        if problem := own.phases_problem(job.phases):
            raise Mistake(f"{problem}. Put those weights back, or change them from step {own.step:,} on.")
        if (timed := own.timed_cooldown) and not timed.suits(job.settings.max_time, job.recipe.max_steps):
            own = own.model_copy(update={"timed_cooldown": None})
        return _since_the_fork(own, job.fork.step) if job.fork and not own.first_step else own
    if job.reached and not (job.fork and job.recipe.optimizer.cooldown and _cooled_folders(job)):
        saved = f"step {job.reached}" if job.reached > 1 else "a step"
        raise Mistake(
            f"This run had saved {saved}, and {job.checkpoints} now holds no usable checkpoint. "
            "Restore one there, or choose another name to train from the start.",
            Cause.CHECKPOINTS_LOST,
        )
    if job.fork is None:
        return Checkpoint(path="", id="", step=0, identity=job.identity, engine=job.settings.engine)
    skipped = job.fork.skipped_batches + job.settings.skip_batches
    own_history = {
        "seconds": 0,
        "skipped_batches": skipped,
        "skips": {},
        "trend": LossTrend(),
        "timed_cooldown": None,
    }
    # Each corpus is read on from where the parent stood, and `skip_batches` counts from there.
    position = (job.fork.step + job.fork.skipped_batches) * job.recipe.global_batch_size
    mixing = Mixing(position=position, drawn=job.fork.mixing.drawn if job.fork.mixing else {})
    start = job.fork.model_copy(
        update={"identity": job.identity, "mixing": mixing if job.phases else None, **own_history}
    )
    return _since_the_fork(start, start.step)


def _since_the_fork(checkpoint: Checkpoint, first_step: int) -> Checkpoint:
    """Drop the parent's losses, which a fork's checkpoint holds too if it has no `first_step`."""
    steps = checkpoint.step - first_step
    losses = checkpoint.recent_losses[-steps:] if steps > 0 else []
    own = {"first_step": first_step, "first_loss": losses[0] if losses else None, "recent_losses": losses}
    return checkpoint.model_copy(update=own)


def _roll_back(job: TrainJob) -> None:
    for checkpoint in store.kept(job.checkpoints):
        if checkpoint.identity == job.identity and checkpoint.lacks(job.skips):
            aside = store.set_aside(Path(checkpoint.path), "rolled-back")
            emit("note", text=f"Step {checkpoint.step} had learnt from skipped batches. It is now {aside}.")


def _undo_other_cooldown(job: TrainJob) -> None:
    """An extended run goes on from the step before it cooled down, which the flow has looked for."""
    for each in store.kept(job.checkpoints):
        if each.identity == job.identity and each.is_cooled_for_another_end(
            job.recipe, job.settings.max_time
        ):
            ensure_newest()
            (aside := Path(job.folder, f"cooled-{each.id}")).mkdir(exist_ok=True)
            if (aside / Path(each.path).name).exists():
                # The same save, which has come back from the mirror.
                store.set_aside(Path(each.path), "rolled-back")
                continue
            moved = Path(each.path).rename(aside / Path(each.path).name)
            emit("note", text=f"Step {each.step} was of the earlier cooldown. It is now {moved}.")


def _cooled_folders(job: TrainJob) -> list[Path]:
    return list(Path(job.folder).glob("cooled-*"))


def _newest_whole(checkpoints: str, ranks: Ranks) -> Checkpoint | None:
    leads = ranks.rank == 0
    if leads:
        store.remove_unfinished(checkpoints)
    found = ranks.from_leader([(f, store.read(f)) for f in store.folders(checkpoints) if leads])
    damaged: dict[Path, str] = {}
    whole = None
    for folder, checkpoint in reversed(found):
        if not (damage := _damage(checkpoint, ranks) if checkpoint else "its record is unreadable"):
            whole = checkpoint
            break
        damaged[folder] = damage
    if whole is None and damaged:
        listed = "; ".join(f"{folder.name}: {damage}" for folder, damage in damaged.items())
        raise Mistake(
            f"Every checkpoint in {checkpoints} is damaged ({listed}). "
            "Restore one, or choose another name to train from the start.",
            Cause.CHECKPOINTS_LOST,
        )
    for folder, damage in damaged.items() if leads else ():
        emit("note", text=f"Passing over {folder.name}: {damage}. It is now {store.set_aside(folder)}.")
    return whole


def _damage(checkpoint: Checkpoint, ranks: Ranks) -> str:
    return max(ranks.gather(store.damage(checkpoint, ranks.rank, ranks.size)))
