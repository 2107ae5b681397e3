"""The frame of a process that trains with Megatron Core, by itself or under NeMo 2."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import TYPE_CHECKING, NoReturn, TypeVar

from jobs.contract.errors import Mistake
from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.data.local_shards import with_local_shards
from jobs.train.launch import become_worker, run_and_exit
from jobs.train.recovery.failures import explained_failures
from jobs.train.recovery.warm_start import leaving_cuda_alone
from jobs.train.recovery.watchdog import Watchdog

if TYPE_CHECKING:
    from jobs.train.engines.megatron.bridge import Bridge

J = TypeVar("J", bound=TrainJob)
Loop = Callable[["Bridge"], None]


def main(module: str, job_type: type[J], load_loop: Callable[[], Loop]) -> NoReturn:
    """Run `module` once for each of the node's GPUs. `load_loop` imports the engine."""
    run_and_exit(job_type, lambda job: _train(module, job, load_loop), _warm_up)


@leaving_cuda_alone()
def _warm_up(job: TrainJob) -> None:
    """Import the slow modules ahead. NeMo isn't among them, since it reads the rank as it is imported."""
    for module in ("jobs.train.session", "torch.utils.tensorboard", "megatron.core"):
        importlib.import_module(module)


def require(package: str, wanted: str) -> None:
    """NVIDIA's entry points change between releases, so only the tested one is taken."""
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        found = "none"
    if not f"{found}.".startswith(f"{wanted}."):
        raise Mistake(
            f"This engine needs {package} {wanted}, and {sys.executable} has {found}. "
            "Give train.python or train.image one that has it."
        )


def _train(module: str, job: TrainJob, load_loop: Callable[[], Loop]) -> TrainedModel | None:
    """Train with one of NVIDIA's engines, going on from the run's newest checkpoint."""
    began = time.monotonic()
    job = with_local_shards(job)
    if not become_worker(module, job.settings.processes_per_node, job.gpus):
        return None
    rank = int(os.environ["RANK"])
    with Watchdog(job.settings, rank == 0, rank) as watchdog, explained_failures():
        loop = load_loop()
        from jobs.train.engines.megatron.bridge import Bridge
        from jobs.train.engines.megatron.optimizer import fix_resuming
        from jobs.train.session import TrainingSession
        from jobs.train.world import join

        fix_resuming()
        return TrainingSession(job, join(job), watchdog, began).run(lambda session: loop(Bridge(session)))
