"""The part `memory`: how well the plan foretells what a step takes."""

import gc
import os
from typing import Any

from benchmarks.gpu_check.bench import Bench, Result
from jobs.contract.data import Corpus
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.torch import GPU_VARIABLES
from tasks.train.plan import make_plan


def memory(bench: Bench) -> Result:
    """The plan's estimate over the peak of the tensors. Without a GPU, that of fake tensors, uncompiled."""
    wide = {"recipe": "llama3/8b", "model": {"layers": 4}}
    cases: dict[str, Any] = {
        "llama/180m": {"recipe": "llama/180m"},
        "4 layers of llama3/8b": wide,
        "the same, recomputed": wide | {"activation_checkpointing": True},
    }
    results = {}
    for name, case in cases.items() if bench.gpu else list(cases.items())[1:2]:
        plan = make_plan(TrainSettings(nodes=1, compile=bench.gpu, **case), gpus_per_node=1)
        job = bench.job_of(plan).model_copy(update={"corpus": _no_data(plan)})
        estimate, peak = plan.memory.state + plan.memory.activations, _peak_bytes(job)
        results[name] = {"estimate_gib": estimate / 2**30, "peak_gib": peak / 2**30, "ratio": estimate / peak}
    return {"cases": results, "met": all(abs(each["ratio"] - 1) <= 0.15 for each in results.values())}


def _no_data(plan: TrainingPlan) -> Corpus:
    nothing = {"prefixes": [], "shard_tokens": [], "documents": 0, "tokens": 0, "eod_id": 0}
    return Corpus(fingerprint="", tokenizer_dir="", vocab_size=plan.recipe.model.vocab_size, **nothing)


def _peak_bytes(job: TrainJob) -> int:
    if not job.gpus:
        from benchmarks.fake_memory import peak_bytes

        return peak_bytes(job, world_size=1)
    os.environ.update(GPU_VARIABLES, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import torch

    from jobs.train.engines.torch.learner import Learner
    from jobs.train.world import join

    torch.compiler.reset()
    gc.collect()
    learner = Learner(job, world := join(job))
    rows = torch.zeros(job.recipe.micro_batch_size, job.recipe.model.context, dtype=torch.int64)
    # The first step compiles, and tries kernels on tensors of its own.
    for step in (1, 2):
        torch.cuda.reset_peak_memory_stats()
        learner.learn(step, [(rows.to(world.device),) * 2] * 2)
    return int(torch.cuda.max_memory_allocated())
