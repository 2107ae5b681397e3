"""The megatron engine's program, run once on each node: python -m jobs.train.engines.megatron.pretrain."""

from jobs.contract.engines import MegatronJob
from jobs.train.engines.megatron import worker


def _load_loop() -> worker.Loop:
    worker.require("megatron-core", "0.21")
    from jobs.train.engines.megatron.loop import train

    return train


if __name__ == "__main__":
    worker.main("jobs.train.engines.megatron.pretrain", MegatronJob, _load_loop)
