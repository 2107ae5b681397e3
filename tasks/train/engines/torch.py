"""The built-in engine: transformers' model classes on torchrun, FSDP2 and torch.distributed.checkpoint."""

import math

from blocks.job import JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.recipe import LOGITS_AT_ONCE, Recipe, padded_vocabulary
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.recipes.shapes import Size
from tasks.runtime.work import Packages
from tasks.train import estimates
from tasks.train.engines.base import Engine, TrainingPlan

# Without this, memory that a shard's gather frees is often too broken up to use again.
GPU_VARIABLES = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}

_STATE_BYTES = 16
_SENT_BYTES = 8
"""For each sharded parameter in a micro-batch: two gathers in bf16, and its gradient in fp32."""
_WORTH_A_CHANGE = 1.25
_SPLITS_SEQUENCES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "olmo3", "stablelm")


class TorchEngine(Engine):
    family = "torch"
    shards_weights = takes_chats = continues_curve = takes_snapshots = True

    def packages(self, settings: TrainSettings) -> Packages:
        extras = {"lora": "peft"} if settings.lora.rank else {}
        extras |= {"fp8": "torchao"} if settings.precision == "fp8" else {}
        return Packages(("torch", "model", "training"), extras)

    def check(self, plan: TrainingPlan) -> None:
        settings, shape, tensor = plan.settings, plan.recipe.model, plan.recipe.tensor_parallel
        if tensor > 1 and shape.config and not shape.is_llama_like:
            raise Mistake(
                "train.tensor_parallel needs a train.model.architecture or a Llama-like family, whose "
                "layers it knows. For this model, set it to 1 and use train.data_parallel=sharded."
            )
        if tensor > 1 and (shape.experts or shape.architecture == "olmo3"):
            raise Mistake(
                f"train.tensor_parallel: the torch engine can't split the layers of {shape.family}. "
                "Set it to 1, and use train.data_parallel=sharded."
            )
        _check_context_parallel(plan.recipe)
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
        shards, value = _shards(plan), estimates.value_bytes(plan.settings)
        held, kind = counted.in_blocks / tensor + counted.outer, plan.recipe.optimizer.kind
        # A frozen weight has no gradient and no moments.
        own = 4 * (
            held
            if plan.settings.lora.rank
            else 2 * held + kind.values_kept(held - counted.outer, counted.outer)
        )
        if shards == 1:
            return own + value * held
        # The outer weights stay gathered, and so do a block's and the next one's.
        return own / shards + value * (counted.outer + 2 * counted.in_blocks / tensor / shape.layers)

    def assumed_mfu(self, size: Size, recipe: Recipe, settings: TrainSettings) -> float:
        """Sharded experts all travel for every micro-batch, though each token uses only a few."""
        mfu, counted = super().assumed_mfu(size, recipe, settings), size.parameters
        if not counted.in_experts or _STATE_BYTES * counted.total < settings.gpu_memory_gb * estimates.GIB:
            return mfu
        tokens = recipe.micro_batch_size * recipe.model.context // recipe.context_parallel
        computing = estimates.seconds_a_step(size.flops_per_token * tokens, settings, 1, mfu)
        return mfu * computing / (computing + _SENT_BYTES * counted.total / estimates.NETWORK_BYTES_A_SECOND)

    def advice(self, plan: TrainingPlan) -> str:
        gain = estimates.EXPERTS_MFU / self.assumed_mfu(plan.size, plan.recipe, plan.settings)
        if not plan.gpus_per_node or gain < _WORTH_A_CHANGE or plan.recipe.model.family != "qwen3_moe":
            return ""
        return (
            f"train.engine: megatron with train.expert_parallel would be about {gain:.1f} times as fast, "
            "since sharding sends all experts' weights for every micro-batch"
        )

    def save_bytes(self, plan: TrainingPlan) -> float:
        counted = plan.size.parameters
        shards, whole = _shards(plan), plan.checkpoint_bytes
        # Replicas share a save tensor by tensor, so some nodes also get the embeddings, which are large.
        return min(whole, whole * (1 / plan.nodes + counted.outer / counted.total / shards))

    def loss_bytes(self, plan: TrainingPlan, tokens: float) -> float:
        shape, value = plan.size.shape, estimates.value_bytes(plan.settings)
        vocabulary = padded_vocabulary(shape.vocab_size)
        if not plan.recipe.takes_chunked_loss:
            return tokens * vocabulary * (value + 8)
        chunk = tokens * vocabulary / math.ceil(tokens * vocabulary / LOGITS_AT_ONCE)
        # Compiled, only the logits and their gradient exist. The output layer's gradient is made here too.
        return chunk * (2 * value + (0 if plan.settings.compile else 13)) + value * vocabulary * shape.hidden

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        return JobSpec.module(
            "jobs.train.engines.torch.pretrain", task, env=GPU_VARIABLES if task.gpus else {}
        )


def _shards(plan: TrainingPlan) -> int:
    return plan.settings.shards(plan.data_parallel_size * plan.context_parallel, plan.recipe.tensor_parallel)


def _check_context_parallel(recipe: Recipe) -> None:
    shape, size = recipe.model, recipe.context_parallel
    if size == 1:
        return
    if shape.family not in _SPLITS_SEQUENCES:
        raise Mistake(
            f"train.context_parallel takes {', '.join(_SPLITS_SEQUENCES)} models, and not {shape.family}."
        )
    if shape.context % size:
        raise Mistake(f"train.context_parallel ({size}) must divide train.model.context ({shape.context}).")
    if shape.heads % (size * recipe.tensor_parallel):
        raise Mistake(
            f"train.context_parallel ({size}) times train.tensor_parallel ({recipe.tensor_parallel}) must "
            f"divide the model's {shape.heads} heads."
        )


ENGINE = TorchEngine()
