"""python -m tests.train.traced_jobs PROCESSES JOB.json...: trains, resumes and converts each job.

Blocks are traced as for Inductor, and run without it. Each job's outcome is written beside its file.
"""

import io
import json
import os
import sys
import time
import traceback
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock, patch

from jobs.contract.model import ConvertJob
from jobs.contract.train import TrainJob
from jobs.train.launch import become_worker


def block_sparse_on_cpus(stack):
    """torch refuses to differentiate FlexAttention on CPUs, though its traced form can."""
    from jobs.train.model import build, parallel

    stack.enter_context(patch.object(parallel, "_attention", lambda job: build.BLOCK_SPARSE))
    stack.enter_context(patch("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None))


def experts_on_old_cpus(stack):
    """Up to torch 2.10, transformers asks for a CPU tensor's address, which breaks a graph. GPUs don't."""
    import torch

    if torch.__version__ < "2.11":
        stack.enter_context(
            patch("transformers.integrations.moe._can_use_grouped_mm", lambda *tensors: False)
        )


def trained(job, world, counter):
    """The result, the log, and what was counted in each step with all since the step before."""
    from jobs.train.engines.torch.loop import train

    steps, log = [], io.StringIO()
    watchdog = Mock(stepped=lambda step: steps.append(vars(counter.take())))
    with redirect_stdout(log):
        result = train(job, world, watchdog, time.monotonic())
    return result, log.getvalue(), steps


def converted(job, result):
    from jobs.model.convert import convert

    place = {"output": f"{job.folder}/model", "checkpoint": result.checkpoint}
    with redirect_stdout(io.StringIO()):
        return convert(ConvertJob(**place, trained=result, corpus=job.corpus))


def outcome(job, world):
    from benchmarks.counting import counting

    with ExitStack() as stack:
        counter = stack.enter_context(counting(world.tensor_size > 1 and world.mesh.get_group("tensor")))
        if job.name.startswith("FlexAttention"):
            block_sparse_on_cpus(stack)
        experts_on_old_cpus(stack)
        result, log, steps = trained(job, world, counter)
        found = {"log": log, "steps": steps, **asdict(counter.graphs())}
        if result:
            Path(result.checkpoint.path).rename(f"{job.folder}/unbroken")
        world.gather(None)
        result, found["resumed_log"], _ = trained(job, world, counter)
    return found | {"logit_error": converted(job, result).logit_error} if result else None


def main(paths):
    import torch

    from jobs.train.world import join

    for path in map(Path, paths):
        job = TrainJob.model_validate_json(path.read_bytes())
        world = join(job)
        torch.set_num_threads(1)
        try:
            found = outcome(job, world)
        except Exception:
            found = {"error": traceback.format_exc()}
        if world.leads:
            path.with_suffix(".outcome").write_text(json.dumps(found))


if __name__ == "__main__" and become_worker(
    "tests.train.traced_jobs", processes=int(sys.argv[1]), gpus=False
):
    main(sys.argv[2:])
    os._exit(0)
