"""The trl engine's program, run once on each node."""

import importlib
import os
import time

from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.launch import become_worker, run_and_exit
from jobs.train.recovery.failures import explained_failures
from jobs.train.recovery.warm_start import leaving_cuda_alone
from jobs.train.recovery.watchdog import Watchdog


def pretrain(job: TrainJob) -> TrainedModel | None:
    """Align a model with TRL, going on from its newest checkpoint."""
    began = time.monotonic()
    if not become_worker("jobs.train.engines.trl.pretrain", job.settings.processes_per_node, job.gpus):
        return None
    rank = int(os.environ["RANK"])
    # TRL would otherwise report each trainer that it makes to the hub.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with Watchdog(job.settings, rank == 0, rank) as watchdog, explained_failures():
        from jobs.train.engines.trl.loop import align
        from jobs.train.world import join

        return align(job, join(job), watchdog, began)


@leaving_cuda_alone()
def warm_up(job: TrainJob) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Not TRL's trainers, which import vLLM where there is one, and that may open the GPU.
    for module in ("datasets", "transformers.trainer", "torch.utils.tensorboard"):
        importlib.import_module(module)


if __name__ == "__main__":
    run_and_exit(TrainJob, pretrain, warm_up)
