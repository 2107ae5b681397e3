"""The built-in engine: transformers' model classes on torchrun, FSDP2 and torch.distributed.checkpoint."""

from blocks.job import JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.train import TrainJob
from tasks.train import estimates
from tasks.train.engines.base import Engine, TrainingPlan

# Without this, memory that a shard's gather frees is often too broken up to use again.
GPU_VARIABLES = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class TorchEngine(Engine):
    def check(self, plan: TrainingPlan) -> None:
        settings, tensor = plan.settings, plan.recipe.tensor_parallel
        elsewhere = {
            "overrides": settings.overrides,
            "sequence_parallel": settings.sequence_parallel,
            "precision=fp8": settings.precision == "fp8",
        }
        if name := next((name for name, asked in elsewhere.items() if asked), ""):
            raise Mistake(
                f"train.{name} is for NVIDIA's engines. Leave it out, or set train.engine to megatron."
            )
        if tensor > 1 and plan.recipe.model.config:
            raise Mistake(
                "train.tensor_parallel needs a train.model.architecture, whose layers it knows. "
                "With train.model.config, set it to 1 and use train.data_parallel=sharded."
            )
        if settings.data_parallel == "hybrid" and settings.processes_per_node % tensor:
            raise Mistake(
                f"train.data_parallel=hybrid shards within a node, so train.tensor_parallel ({tensor}) "
                f"must divide a node's {settings.processes_per_node} processes."
            )

    def state_bytes(self, plan: TrainingPlan) -> float:
        block, outer = estimates.parameters(plan.recipe)
        shards = plan.settings.shards(plan.data_parallel_size, plan.recipe.tensor_parallel)
        held = plan.recipe.model.layers * block + outer
        gathered = held if shards == 1 else 2 * block + outer
        return 16 * held / shards + (estimates.value_bytes(plan.settings) + 4) * gathered

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        return JobSpec.module("jobs.training.pretrain", task, env=GPU_VARIABLES if task.gpus else {})


ENGINE = TorchEngine()
