"""The torch engine's program, run once on each node."""

import gc
import importlib
import os
import time

from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.data.local_shards import with_local_shards
from jobs.train.launch import become_worker, run_and_exit
from jobs.train.recovery.failures import explained_failures
from jobs.train.recovery.warm_start import leaving_cuda_alone
from jobs.train.recovery.watchdog import Watchdog


def pretrain(job: TrainJob) -> TrainedModel | None:
    """Train a language model, going on from its newest checkpoint."""
    began = time.monotonic()
    job = with_local_shards(job)
    if not become_worker("jobs.train.engines.torch.pretrain", job.settings.processes_per_node, job.gpus):
        return None
    rank = int(os.environ["RANK"])
    with Watchdog(job.settings, rank == 0, rank) as watchdog, explained_failures():
        # Start-up makes millions of objects that never die. Collections would walk them again and again,
        # and later stall one rank, and so all of them, for a large part of a step.
        gc.disable()
        from jobs.train.engines.torch.loop import train
        from jobs.train.world import join

        return train(job, join(job), watchdog, began)


@leaving_cuda_alone()
def warm_up(job: TrainJob) -> None:
    for module in ("jobs.train.engines.torch.loop", "torch.utils.tensorboard"):
        importlib.import_module(module)
    from jobs.train.model.build import build_on_meta

    # transformers imports a model's class, and torch much of itself, only when they are first used.
    build_on_meta(job.recipe.model, job.vocab_size, job.corpus.eod_id)


if __name__ == "__main__":
    run_and_exit(TrainJob, pretrain, warm_up)
