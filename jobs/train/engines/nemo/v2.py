"""The nemo2 engine's program, run once on each node: python -m jobs.train.engines.nemo.v2."""

import os

from jobs.contract.engines import Nemo2Job
from jobs.contract.placement import Placement
from jobs.train.engines.megatron import worker


def _load_loop() -> worker.Loop:
    worker.require("nemo-toolkit", "2.7")
    # By these, Lightning sees that the processes are there already, and leaves Slurm's variables alone.
    os.environ.setdefault("TORCHELASTIC_RUN_ID", "none")
    os.environ.setdefault("GROUP_RANK", str(Placement().node_rank))
    # NeMo's telemetry, OneLogger, has no switch. It starts where RANK is 0 as NeMo is imported.
    leads = os.environ["RANK"] == "0" and os.environ.pop("RANK")
    from jobs.train.engines.nemo.v2_loop import train

    if leads:
        os.environ["RANK"] = "0"
    return train


if __name__ == "__main__":
    worker.main("jobs.train.engines.nemo.v2", Nemo2Job, _load_loop)
