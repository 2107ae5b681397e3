"""Stands for an engine whose speed and memory follow from its layout, as `PLANTED` says."""

import json
import math
import os
import time

from jobs.contract import program
from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.contract.train import TrainJob


def step_seconds(layout, costs):
    seconds = 1 + costs["small"] / layout["micro_batch_size"] * (
        2 if layout["data_parallel"] == "sharded" else 1
    )
    seconds *= 1 + costs.get(layout["data_parallel"], 0)
    seconds *= 1 + costs.get(str(layout["activation_checkpointing"]), 0)
    for name in ("tensor_parallel", "context_parallel"):
        seconds *= (1 + costs[name]) ** math.log2(layout[name])
    return seconds


def pretend(job):
    layout = dict(job.settings) | dict(job.recipe)
    costs = json.loads(os.environ["PLANTED"])
    here = Placement()
    kept = {False: 1, "selective": 0.5, True: 0.2}[layout["activation_checkpointing"]]
    rows = layout["micro_batch_size"] * kept / layout["tensor_parallel"] / layout["context_parallel"]
    # Only one node runs out, and the other would wait for it for ever.
    if rows > costs["rows"] and here.node_rank:
        raise Mistake("Out of memory.", Cause.OUT_OF_MEMORY)
    for step in range(1, 9) if rows <= costs["rows"] and not here.node_rank else ():
        emit("step", step=step, loss=1.0, seconds=step_seconds(layout, costs))
    time.sleep(900)


if __name__ == "__main__":
    program.main(TrainJob, pretend)
