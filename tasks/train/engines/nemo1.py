"""NeMo 1: the Hydra training script that NVIDIA's launcher runs, one process for each GPU."""

from typing import Any, ClassVar

import yaml

from blocks.job import JobSpec
from jobs.contract.engines import NEMO1_CONFIG, Nemo1Job
from jobs.contract.errors import Mistake
from jobs.contract.recipe import Optimizer
from jobs.contract.train import TrainJob
from tasks.train.engines.base import Engine
from tasks.train.engines.nemo1_config import (
    NEMO_DIR,
    RESERVED,
    START,
    hydra_config,
    nested,
    vocabulary_folder,
)
from tasks.train.engines.shared import (
    ORDERED_KERNELS,
    check_gpus,
    check_plan,
    flatten,
    refuse_reserved,
    whole_number,
)
from tasks.train.plan import Plan


class Nemo1(Engine):
    feeds: ClassVar[tuple[str, ...]] = ("convert",)

    def check(self, plan: Plan) -> None:
        settings = plan.settings
        overrides = flatten(settings.overrides)
        refuse_reserved(overrides, RESERVED)
        check_plan(plan, whole_number(overrides, "model.context_parallel_size"))
        check_gpus(plan)
        problems = {
            "train.precision: NeMo 1 trains in bf16 or fp8, on GPUs.": settings.precision == "fp32",
            "train.split: NeMo 1 saves when it validates, and builds all three sets. Give each a share.": (
                not all(plan.recipe.split)
            ),
            "train.checkpoint_every: NeMo 1 saves by steps. Give a number.": (
                isinstance(settings.checkpoint_every, str)
            ),
            "train.optimizer.epsilon: NeMo 1's optimizer takes none. Remove it.": (
                plan.recipe.optimizer.epsilon != Optimizer().epsilon
            ),
            "train.skip_batches: NeMo 1 can't pass over batches. Remove it.": settings.skip_batches > 0,
        }
        if problem := next((text for text, present in problems.items() if present), None):
            raise Mistake(problem)

    def job(self, plan: Plan, task: TrainJob) -> JobSpec:
        overrides, config = flatten(plan.settings.overrides), hydra_config(plan, task)
        told = Nemo1Job(
            **dict(task),
            script=script(overrides, "megatron_gpt_pretraining.py"),
            start=str(overrides.get(START) or ""),
            vocabulary=vocabulary_folder(task),
        )
        splits_layers = plan.recipe.tensor_parallel * config.get("model.context_parallel_size", 1) > 1
        return JobSpec.module(
            "jobs.training.nemo.v1",
            told,
            inputs={NEMO1_CONFIG: yaml.safe_dump(nested(config), sort_keys=False)},
            tasks_per_node=plan.settings.processes_per_node,
            # Transformer Engine sets up its overlap buffers through MPI.
            mpi=bool(config.get("model.ub_tp_comm_overlap")),
            python_path=(nemo_dir(overrides),),
            env=ORDERED_KERNELS if splits_layers else {},
        )


def nemo_dir(overrides: dict[str, Any]) -> str:
    return str(overrides.get(NEMO_DIR) or "/opt/NeMo")


def script(overrides: dict[str, Any], name: str) -> str:
    return f"{nemo_dir(overrides)}/examples/nlp/language_modeling/{name}"


ENGINE = Nemo1()
