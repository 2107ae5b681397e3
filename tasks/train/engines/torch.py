"""The built-in engine: transformers' model classes on torchrun, FSDP2 and torch.distributed.checkpoint."""

import math

from blocks.job import JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.recipe import LOGITS_AT_ONCE, padded_vocabulary
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.runtime.work import Packages
from tasks.train import estimates
from tasks.train.engines.base import Engine, TrainingPlan

# Without this, memory that a shard's gather frees is often too broken up to use again.
GPU_VARIABLES = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class TorchEngine(Engine):
    family = "torch"
    shards_weights = takes_chats = continues_curve = takes_snapshots = True

    def packages(self, settings: TrainSettings) -> Packages:
        extras = {"lora": "peft"} if settings.lora.rank else {}
        extras |= {"fp8": "torchao"} if settings.precision == "fp8" else {}
        return Packages(("torch", "model", "training"), extras)

    def check(self, plan: TrainingPlan) -> None:
        settings, tensor = plan.settings, plan.recipe.tensor_parallel
        if tensor > 1 and plan.recipe.model.config and not plan.recipe.model.is_llama_like:
            raise Mistake(
                "train.tensor_parallel needs a train.model.architecture or a Llama-like family, whose "
                "layers it knows. For this model, set it to 1 and use train.data_parallel=sharded."
            )
        if settings.lora.rank and (tensor > 1 or settings.precision == "fp8"):
            raise Mistake(
                "train.lora takes neither tensor parallelism nor FP8. Use train.data_parallel=sharded."
            )
        if settings.data_parallel == "hybrid" and settings.processes_per_node % tensor:
            raise Mistake(
                f"train.data_parallel=hybrid shards within a node, so train.tensor_parallel ({tensor}) "
                f"must divide a node's {settings.processes_per_node} processes."
            )

    def state_bytes(self, plan: TrainingPlan) -> float:
        (shape, counted, _), tensor = plan.size, plan.recipe.tensor_parallel
        shards, value = (
            plan.settings.shards(plan.data_parallel_size, tensor),
            estimates.value_bytes(plan.settings),
        )
        held = counted.in_blocks / tensor + counted.outer
        # A frozen weight has no gradient and no moments.
        each = 4 if plan.settings.lora.rank else 8 + 4 * plan.recipe.optimizer.kind.moments
        if shards == 1:
            return (each + value) * held
        # The outer weights stay gathered, and so do a block's and the next one's.
        return each * held / shards + value * (counted.outer + 2 * counted.in_blocks / tensor / shape.layers)

    def save_bytes(self, plan: TrainingPlan) -> float:
        counted = plan.size.parameters
        shards = plan.settings.shards(plan.data_parallel_size, plan.recipe.tensor_parallel)
        whole = plan.checkpoint_bytes
        # Replicas share a save tensor by tensor, so some nodes also get the embeddings, which are large.
        return min(whole, whole * (1 / plan.nodes + counted.outer / counted.total / shards))

    def loss_bytes(self, plan: TrainingPlan, tokens: float) -> float:
        shape, value = plan.size.shape, estimates.value_bytes(plan.settings)
        vocabulary = padded_vocabulary(shape.vocab_size)
        if not shape.takes_chunked_loss(plan.recipe.tensor_parallel):
            return tokens * vocabulary * (value + 8)
        chunk = tokens * vocabulary / math.ceil(tokens * vocabulary / LOGITS_AT_ONCE)
        # Compiled, only the logits and their gradient exist. The output layer's gradient is made here too.
        return chunk * (2 * value + (0 if plan.settings.compile else 13)) + value * vocabulary * shape.hidden

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        return JobSpec.module(
            "jobs.train.engines.torch.pretrain", task, env=GPU_VARIABLES if task.gpus else {}
        )


ENGINE = TorchEngine()
