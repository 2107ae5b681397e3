"""Turn a folder that all ranks have written into a checkpoint, whatever the engine."""

from pathlib import Path

from jobs.contract.events import emit
from jobs.contract.train import Checkpoint, TrainJob
from jobs.training import store
from jobs.training.world import World


def seal(folder: Path, draft: Checkpoint, job: TrainJob, world: World) -> Checkpoint:
    """Sum its files, commit it and prune older ones. Every rank calls this once all files are written."""
    # Each rank sums the shards that it wrote, which are still in its node's page cache.
    mine = list(folder.rglob(f"__{world.rank}_*.distcp"))
    if world.leads:
        mine += [path for path in folder.rglob("*") if path.suffix != ".distcp" and path.is_file()]
    sums = world.gather({str(path.relative_to(folder)): store.checksum(path) for path in mine})
    if world.leads:
        draft.files = {name: value for each in sums for name, value in each.items()}
        draft = store.commit(folder, draft)
        emit("checkpoint", step=draft.step)
        store.prune(job.checkpoints, job.settings.keep_checkpoints)
    # No rank may end the job before the commit.
    return world.from_leader(draft)
