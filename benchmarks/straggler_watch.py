"""What share of training's time goes to timing the ranks and comparing them.

    python -m benchmarks.straggler_watch

The peer is the rest of the same steps. The `tiny` recipe's are short, so the share is large there.
"""

import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch.multiprocessing

from jobs.contract.data import Corpus
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from jobs.train.engines.torch.loop import train
from jobs.train.recovery.stragglers import BlockClock, StragglerWatch
from jobs.train.recovery.watchdog import Watchdog
from jobs.train.world import join
from tasks.train.plan import make_plan

_RANKS, _STEPS = 2, 200


def _timed(owner: type, name: str, seconds: list[float]) -> None:
    method: Callable[..., Any] = getattr(owner, name)

    def timing(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = method(*arguments)
        seconds.append(time.perf_counter() - began)
        return result

    setattr(owner, name, timing)


def _rank(rank: int, job: TrainJob, port: int) -> None:
    place = {"RANK": rank, "WORLD_SIZE": _RANKS, "MASTER_PORT": port, "PF_NODE": f"node-{rank}", "PF_CPUS": 1}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    watching: list[float] = []
    for owner, name in (
        (BlockClock, "_mark"),
        (StragglerWatch, "before_step"),
        (StragglerWatch, "share"),
        (StragglerWatch, "after_step"),
    ):
        _timed(owner, name, watching)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        trained = train(job, join(job), Watchdog(job.settings, leads=False), time.monotonic())
    if trained:
        step, watch = job.recipe.tokens_per_step / trained.tokens_per_second, sum(watching) / _STEPS
        print(f"A step takes {step * 1e3:.1f} ms, and the watch {watch * 1e3:.3f} ms: {watch / step:.2%}.")


def main() -> None:
    plan = make_plan(TrainSettings(nodes=_RANKS, max_steps=_STEPS, checkpoint_every=_STEPS), gpus_per_node=0)
    sizes = {"documents": 0, "tokens": 0, "vocab_size": 2048, "eod_id": 0}
    corpus = Corpus(fingerprint="synthetic", prefixes=[], shard_tokens=[], tokenizer_dir="none", **sizes)
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as probe:
        job, port = (
            TrainJob(folder=folder, settings=plan.settings, recipe=plan.recipe, corpus=corpus),
            probe.getsockname()[1],
        )
        probe.close()
        torch.multiprocessing.spawn(_rank, (job, port), nprocs=_RANKS)


if __name__ == "__main__":
    main()
