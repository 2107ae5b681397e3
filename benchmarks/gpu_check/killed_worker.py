"""The torch engine's program, with a first worker that is killed and with snapshots that are measured.

torch is imported only in the workers, as in the engine itself, since this process begins as the agent.
"""

import os
import signal
import sys
import time
from typing import Any

from jobs.contract.events import emit
from jobs.contract.placement import Placement
from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.engines.torch.pretrain import pretrain, warm_up
from jobs.train.launch import run_and_exit

SNAPSHOT_EVERY, KILLED_STEP = 3, 9
"""The snapshot before the kill has had two steps in which to reach the agent."""


def _work(job: TrainJob) -> TrainedModel | None:
    emit("worker_started", is_warm="jobs.train.engines.torch.loop" in sys.modules)
    _measure_snapshots()
    if not Placement().round:
        _die_in_step(KILLED_STEP)
    return pretrain(job)


def _die_in_step(fatal: int) -> None:
    from jobs.train.engines.torch.learner import Learner

    learn = Learner.learn

    def learn_and_die(self: Learner, step: int, *rest: Any) -> Any:
        result = learn(self, step, *rest)
        # The step's kernels are still queued on the GPU, as they would be at a real crash.
        if step == fatal:
            emit("worker_killed", time=time.time())
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    Learner.learn = learn_and_die


def _measure_snapshots() -> None:
    import torch

    from jobs.train.checkpoints.snapshots import Snapshots

    take = Snapshots.take

    class Copies(torch.overrides.TorchFunctionMode):
        def __init__(self) -> None:
            self.targets: list[torch.Tensor] = []

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.Tensor.copy_ and args[0].is_cpu:
                self.targets.append(args[0])
            return function(*args, **(kwargs or {}))

    def take_and_report(self: Snapshots, *arguments: Any) -> None:
        began = time.monotonic()
        with Copies() as copies:
            take(self, *arguments)
        seconds, targets = time.monotonic() - began, copies.targets
        is_pinned = bool(targets) and all(target.is_pinned() for target in targets)
        emit(
            "snapshot_taken", seconds=seconds, bytes=sum(each.nbytes for each in targets), is_pinned=is_pinned
        )

    Snapshots.take = take_and_report


if __name__ == "__main__":
    run_and_exit(TrainJob, _work, warm_up)
