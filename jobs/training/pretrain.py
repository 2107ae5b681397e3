"""The torch engine's program, run once on each node: python -m jobs.training.pretrain --settings FILE."""

import gc
import os
import time

from jobs.contract.train import TrainedModel, TrainJob
from jobs.training.failures import explained_failures
from jobs.training.launch import become_worker, run_and_exit
from jobs.training.local_shards import with_local_shards
from jobs.training.watchdog import Watchdog


def pretrain(job: TrainJob) -> TrainedModel | None:
    """Train a language model, going on from its newest checkpoint."""
    began = time.monotonic()
    job = with_local_shards(job)
    if not become_worker("jobs.training.pretrain", job.settings.processes_per_node, job.gpus):
        return None
    rank = int(os.environ["RANK"])
    with Watchdog(job.settings, rank == 0, rank) as watchdog, explained_failures():
        # Start-up makes millions of objects that never die. Collections would walk them again and again,
        # and later stall one rank, and so all of them, for a large part of a step.
        gc.disable()
        from jobs.training.loop import train
        from jobs.training.world import join

        return train(job, join(job), watchdog, began)


if __name__ == "__main__":
    run_and_exit(TrainJob, pretrain)
