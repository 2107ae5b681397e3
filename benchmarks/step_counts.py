"""What decides each built-in recipe's speed, counted at its real size with fake tensors and fake ranks.

    python -m benchmarks.step_counts [RECIPE...]

The real training loop takes steps of two micro-batches as the first rank. The peer is torchtitan 0.2.2, for
the Llamas and where it is installed.
"""

import io
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.counting import Counting, Operations, counting
from benchmarks.fake_memory import fake_job, fake_ranks
from benchmarks.training_peers import torchtitan_llama
from jobs.contract.data import Corpus
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from jobs.train.checkpoints.staging import local_part, names_to_write
from jobs.train.engines.torch import loop
from jobs.train.engines.torch.checkpoint_files import DistributedFiles
from jobs.train.engines.torch.learner import Learner
from jobs.train.world import World
from tasks.train.engines.base import TrainingPlan
from tasks.train.plan import make_plan

Counts = dict[str, Any]
GPUS_A_NODE, MICRO_BATCHES = 8, 2
CASES: dict[str, dict[str, Any]] = {
    "tiny": {"nodes": 1},
    "gpt3/126m": {"nodes": 4},
    "gpt3/5b": {"nodes": 16},
    "gpt3/7b_improved": {"nodes": 16},
    "gpt3/20b": {"nodes": 16},
    "gpt3/175b": {"nodes": 64},
    "llama/180m": {"nodes": 4},
    "llama3/8b": {"nodes": 16},
    "llama3/8b, split": {"nodes": 16, "tensor_parallel": 2, "data_parallel": "sharded"},
    "qwen3/0.6b": {"nodes": 4},
    "qwen3/8b": {"nodes": 16},
    "olmo3/7b": {"nodes": 16},
}


class _Counted(Exception):
    """Ends training."""


def plan_for(case: str) -> TrainingPlan:
    settings = {"recipe": case.partition(",")[0], "validate_every": 1, "save_best": False} | CASES[case]
    plan = make_plan(TrainSettings(**settings, validation_batches=1, checkpoint_every=1000), GPUS_A_NODE)
    rows = MICRO_BATCHES * plan.recipe.micro_batch_size
    return plan.with_recipe(global_batch_size=rows * plan.data_parallel_size)


def ours(plan: TrainingPlan) -> Counts:
    nothing = {"prefixes": [], "shard_tokens": [], "documents": 0, "tokens": 0, "eod_id": 0}
    corpus = Corpus(fingerprint="", tokenizer_dir="", vocab_size=plan.recipe.model.vocab_size, **nothing)
    with tempfile.TemporaryDirectory() as folder:
        job = TrainJob(folder=folder, settings=plan.settings, recipe=plan.recipe, corpus=corpus)
        with fake_job(job, plan.world_size) as world, counting(_tensor_group(world)) as counter:
            learner, step = _second_step(job, world, counter)
            saved = _save(learner, job, world, counter)
            return _shown(counter, step) | {"syncs": step.syncs} | saved


def _tensor_group(world: World) -> Any:
    return world.mesh.get_group("tensor") if world.tensor_size > 1 else None


def _second_step(job: TrainJob, world: World, counter: Counting) -> tuple[Learner, Operations]:
    """It follows a step and a validation, so it would show what those make the compiler do again."""
    learner, counted = Learner(job, world), []

    def stepped(step: int) -> None:
        if step == 2:
            counted.append(counter.take())
            raise _Counted

    watchdog = Mock(stepped=stepped, expect=lambda phase: counter.take())
    with (
        patch.object(loop, "Learner", lambda *_: learner),
        redirect_stdout(io.StringIO()),
        suppress(_Counted),
    ):
        loop.train(job, world, watchdog, time.monotonic())
    return learner, counted[0]


def _save(learner: Learner, job: TrainJob, world: World, counter: Counting) -> Counts:
    state, mesh = learner.state(), world.mesh
    sizes = {name: local_part(tensor).nbytes for name, tensor in state.items()}
    with patch.object(DistributedFiles, "_save"):
        files = DistributedFiles(learner, world, job.settings.lora)
        counter.take()
        files.write(Path(job.folder), Mock())
    copied = counter.take().copied_bytes
    # Every shard has the first one's size, so ranks differ only in their place among the copies.
    places = [(replica, 0, part) for replica, _, part in np.ndindex(mesh.size(0), 1, mesh.size(2))]
    shares = {place: sum(sizes[name] for name in names_to_write(state, mesh, place)) for place in places}
    staged = np.array([shares[replica, 0, part] for replica, _, part in np.ndindex(*mesh.shape)])
    return {
        "copies in a save": copied / staged[0],
        "staged over written": staged.sum() / sum(tensor.nbytes for tensor in state.values()),
        "host GiB a node": staged.reshape(-1, GPUS_A_NODE).sum(1).max() / 2**30,
    }


def _shown(counter: Counting, step: Operations) -> Counts:
    graphs, sizes = (
        counter.graphs(),
        Counter({kind: size / 2**30 for kind, size in step.collective_bytes.items()}),
    )
    return {
        "graphs": [graphs.training, graphs.validation],
        "breaks": len(graphs.breaks),
        "collectives": {
            kind: [count, round(sizes[kind], 2)] for kind, count in sorted(step.collectives.items())
        },
    }


def torchtitan(plan: TrainingPlan) -> Counts:
    """Its Llama in the same layout, through the forward and backward passes and the clipping."""
    from torchtitan.config import JobConfig
    from torchtitan.distributed import ParallelDims, parallel_dims, utils
    from torchtitan.models import llama3

    shape, tensor = plan.recipe.model, plan.recipe.tensor_parallel
    shards, config = plan.settings.shards(plan.data_parallel_size, tensor), JobConfig()
    config.compile.enable, config.training.seq_len = True, shape.context
    config.activation_checkpoint.mode = "full" if plan.settings.activation_checkpointing else "none"
    size = torchtitan_llama(shape, shape.vocab_size)
    with fake_ranks(plan.world_size), patch.object(parallel_dims, "device_type", "cpu"):
        layout = ParallelDims(plan.data_parallel_size // shards, shards, 1, tensor, 1, 1, 1, plan.world_size)
        group = layout.get_mesh("tp").get_group() if layout.build_mesh() and tensor > 1 else None
        with FakeTensorMode(allow_non_fake_inputs=True), counting(group) as counter:
            model = llama3.parallelize_llama(llama3.Transformer(size), layout, config)
            rows = torch.zeros(plan.recipe.micro_batch_size, shape.context, dtype=torch.int64)
            for _ in range(2):
                counter.take()
                for _ in range(MICRO_BATCHES):
                    with utils.get_train_context(tensor > 1)():
                        torch.nn.functional.cross_entropy(
                            model(rows).flatten(0, 1), rows.flatten()
                        ).backward()
                utils.clip_grad_norm_(list(model.parameters()), 1.0, foreach=True)
                model.zero_grad()
            return _shown(counter, counter.take())


def main() -> None:
    for case in sys.argv[1:] or CASES:
        plan = plan_for(case)
        layout = {"nodes": plan.nodes, "layout": plan.settings.data_parallel}
        layout |= {
            "tensor": plan.recipe.tensor_parallel,
            "recomputes": plan.settings.activation_checkpointing,
        }
        planned = {"planned host GiB": plan.host_bytes / 2**30}
        print(json.dumps({"case": case, **layout, **ours(plan), **planned}), flush=True)
        # With no shards torchtitan uses DDP, whose reducer can't take fake tensors.
        if (
            case.startswith("llama")
            and plan.settings.data_parallel != "replicated"
            and find_spec("torchtitan")
        ):
            print(json.dumps({"case": case, "peer": "torchtitan", **torchtitan(plan)}), flush=True)


if __name__ == "__main__":
    main()
