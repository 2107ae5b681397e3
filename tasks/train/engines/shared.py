"""What NVIDIA's engines have in common: overrides, limits and variables."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from jobs.contract.errors import Mistake
from jobs.contract.recipe import padded_vocabulary
from jobs.contract.roles import Family
from jobs.contract.train_settings import USUAL_AUX_LOSS, TrainSettings
from tasks.recipes.shapes import Size, size_of
from tasks.train import estimates
from tasks.train.engines.base import Engine, TrainingPlan
from tasks.train.estimates import with_experts

OURS = ""
"""In a table of reserved keys: no setting stands for this key, which resuming or the data depend on."""

# Tensor parallelism overlaps its collectives with compute only if kernels start in the order of their launch.
ORDERED_KERNELS = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
# Each gives a model that the transformers classes of our architectures can't hold.
_RESHAPING = """num-experts num-moe-experts qk-layernorm qk-l2-norm multi-latent-attention mtp-num-layers
    add-qkv-bias apply-layernorm-1p layernorm-zero-centered-gamma rotary-interleaved use-rope-scaling
    rotary-seq-len-interpolation-factor seq-len-interpolation-factor no-rope-freq kv-channels window-size
    softmax-type softmax-scale squared-relu quick-geglu attention-output-gate experimental-attention-variant
    apply-residual-connection-post-layernorm spec"""
_USUAL_TOP_K = 2
_BALANCING = ("moe-aux-loss-coeff", "moe-router-load-balancing-type", "moe-router-enable-expert-bias")


class NvidiaEngine(Engine):
    family: ClassVar[Family] = "nemo"
    own_image: ClassVar[tuple[str, ...]] = ("train",)
    pipeline_parallel = sequence_parallel = fuses_kernels = True

    def check_settings(self, settings: TrainSettings) -> None:
        if settings.activation_checkpointing == "selective":
            raise Mistake(
                "train.activation_checkpointing=selective is for the torch engine. "
                f"With {settings.engine}, see train.overrides."
            )

    def context_parallel(self, plan: TrainingPlan) -> int:
        return _override(plan.settings, "context-parallel-size") or plan.recipe.context_parallel

    def size(self, plan: TrainingPlan) -> Size:
        shape, settings = plan.recipe.model, plan.settings
        if not (experts := _experts(settings)):
            return size_of(shape)
        top_k = min(experts, _override(settings, "moe-router-topk") or _USUAL_TOP_K)
        return with_experts(shape, experts, top_k, _override(settings, "moe-ffn-hidden-size") or shape.ffn)

    def state_bytes(self, plan: TrainingPlan) -> float:
        recipe, counted = plan.recipe, plan.size.parameters
        spread = _override(plan.settings, "expert-model-parallel-size") or recipe.expert_parallel
        layers = counted.in_blocks - counted.in_experts * (1 - 1 / spread)
        held = (layers / recipe.pipeline_parallel + counted.outer) / recipe.tensor_parallel
        # Megatron's distributed optimizer shards the master weights and the moments over all copies.
        return held * (estimates.value_bytes(plan.settings) + 4) + plan.checkpoint_bytes / plan.world_size

    def loss_bytes(self, plan: TrainingPlan, tokens: float) -> float:
        logits = tokens * padded_vocabulary(plan.recipe.model.vocab_size) / plan.recipe.tensor_parallel
        return logits * (estimates.value_bytes(plan.settings) + 4)

    def with_batches(self, plan: TrainingPlan) -> TrainingPlan:
        """They need whole micro-batches. A recipe's own size gives way, and the user's doesn't."""
        batch, copies, given = (
            plan.recipe.global_batch_size,
            plan.data_parallel_size,
            plan.settings.micro_batch_size,
        )
        if batch % (copies * (given or 1)):
            raise Mistake(
                f"train.global_batch_size ({batch}) must be a multiple of the {copies} copies of the model "
                f"times train.micro_batch_size ({given or 1}). Only the torch engine takes an uneven batch."
            )
        return plan.with_recipe(micro_batch_size=math.gcd(plan.recipe.micro_batch_size, batch // copies))

    def check_convertible(self, settings: TrainSettings) -> None:
        for key, value in flatten(settings.overrides).items():
            if value and _as_flag(key) in _RESHAPING.split():
                raise Mistake(
                    f"with {key} in train.overrides, the model can't be converted.\n"
                    "Remove it, or end the stages at train."
                )


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys, however the tree mixes them with nesting."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def owner_of(key: str, reserved: Mapping[str, str]) -> str | None:
    """What decides `key`, if that is reserved, lies in a reserved section or holds a reserved key."""
    if key in reserved:
        return reserved[key]
    if any(name.startswith(f"{key}.") for name in reserved):
        return OURS
    return next((owner for name, owner in reserved.items() if key.startswith(f"{name}.")), None)


def refuse_reserved(overrides: Mapping[str, Any], reserved: Mapping[str, str]) -> None:
    """An override behind a setting's back would make the plan, the records and the conversion wrong."""
    for key in overrides:
        if (owner := owner_of(key.removeprefix("~"), reserved)) is not None:
            advice = f"Set {owner} instead." if owner else "Resuming or the data depend on it, so remove it."
            raise Mistake(f"train.overrides can't change {key}. {advice}")


def _as_flag(key: str) -> str:
    """The three engines have Megatron's names, as flags or as the last part of a path."""
    return key.rpartition(".")[2].lstrip("-").replace("_", "-")


def _override(settings: TrainSettings, flag: str) -> int:
    """A size among the overrides, or 0."""
    for key, value in flatten(settings.overrides).items():
        if value and _as_flag(key) == flag and not key.startswith("~"):
            if type(value) is not int or value < 1:
                raise Mistake(f"train.overrides: {key} must be a whole number above 0, not {value!r}.")
            return value
    return 0


def _experts(settings: TrainSettings) -> int:
    return _override(settings, "num-experts") or _override(settings, "num-moe-experts")


def balancing(settings: TrainSettings, key: str, has_experts: bool = False) -> dict[str, float]:
    """`train.aux_loss` under the engine's own `key`. Megatron's default is 0, which balances nothing.

    `has_experts` is for a model that has them without overrides, and so has a weight of its own.
    """
    weight = settings.aux_loss
    if not (has_experts or _experts(settings)) or weight == "config":
        return {}
    if weight != "auto":
        return {key: float(weight)}
    has_own = any(_as_flag(each) in _BALANCING for each in flatten(settings.overrides))
    return {} if has_own or has_experts else {key: USUAL_AUX_LOSS}


def check_nemo_model(plan: TrainingPlan) -> None:
    if (architecture := plan.recipe.model.architecture) not in ("gpt", "gpt_improved", "llama"):
        raise Mistake(
            f"train.engine: {plan.settings.engine} doesn't take the {architecture} architecture. "
            "Set train.engine to torch, or for qwen3 to megatron."
        )


def check_gpus(plan: TrainingPlan) -> None:
    """An interpreter of the user's own may be one that stands in for them."""
    if not (plan.gpus_per_node or plan.settings.python):
        raise Mistake(
            f"train.engine: {plan.settings.engine} needs GPUs, and this cluster gives training none. "
            "Choose the torch engine, or a cluster with gpus_per_node."
        )


def lowest_rate(plan: TrainingPlan) -> float:
    optimizer = plan.recipe.optimizer
    return float(f"{optimizer.lr * optimizer.min_lr_ratio:.12g}")
