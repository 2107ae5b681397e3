"""What a job that loads a whole model asks for."""

import math
from typing import Any

from blocks.job import Resources
from tasks.runtime.context import Context

_MOST_GB_UNASKED = 128


def on_gpus(ctx: Context, count: int, memory: float) -> dict[str, Any]:
    """A job's options for this many GPUs, unless the run file gives the current stage another number."""
    wanted = with_memory(ctx, memory).overridden_by(Resources(gpus_per_node=count))
    if ctx.resources(wanted).gpus_per_node:
        return {"resources": wanted, "uses_gpus": True}
    # Not every cluster hides the GPUs that a job didn't ask for.
    return {"resources": wanted, "env": {"CUDA_VISIBLE_DEVICES": ""}}


def with_memory(ctx: Context, size: float) -> Resources:
    """Room for this many bytes of weights. A site that shares its nodes gives a job only a few GB unasked."""
    given = ctx.resources()
    if given.memory or given.exclusive or given.sbatch_args or size < 1e9:
        return Resources()
    return Resources(memory=f"{min(_MOST_GB_UNASKED, 8 + math.ceil(size / 1e9))}G")
