"""What NVIDIA's engines have in common: overrides, limits and variables."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from jobs.contract.errors import Mistake
from jobs.contract.train import TrainSettings
from tasks.train import estimates
from tasks.train.engines.base import Engine, TrainingPlan

OURS = ""
"""In a table of reserved keys: no setting stands for this key, which resuming or the data depend on."""

# Tensor parallelism overlaps its collectives with compute only if kernels start in the order of their launch.
ORDERED_KERNELS = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
# Each gives a model that the transformers classes of our three architectures can't hold.
_RESHAPING = """num-experts num-moe-experts qk-layernorm qk-l2-norm multi-latent-attention mtp-num-layers
    add-qkv-bias apply-layernorm-1p layernorm-zero-centered-gamma rotary-interleaved use-rope-scaling
    rotary-seq-len-interpolation-factor seq-len-interpolation-factor no-rope-freq kv-channels window-size
    softmax-type softmax-scale squared-relu quick-geglu attention-output-gate experimental-attention-variant
    apply-residual-connection-post-layernorm spec"""


class NvidiaEngine(Engine):
    own_image: ClassVar[tuple[str, ...]] = ("train",)
    pipeline_parallel = sequence_parallel = True

    def state_bytes(self, plan: TrainingPlan) -> float:
        recipe, (block, outer) = plan.recipe, estimates.parameters(plan.recipe)
        held = recipe.model.layers * block / recipe.pipeline_parallel + outer / recipe.tensor_parallel
        # Megatron's distributed optimizer shards the master weights and the moments.
        return held * (estimates.value_bytes(plan.settings) + 4 + 12 / plan.data_parallel_size)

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
            if value and key.rpartition(".")[2].lstrip("-").replace("_", "-") in _RESHAPING.split():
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


def whole_number(overrides: Mapping[str, Any], key: str) -> int:
    """A parallel size among the overrides, which is 1 unless it is given."""
    value = overrides.get(key) or 1
    if type(value) is not int or value < 1:
        raise Mistake(f"train.overrides: {key} must be a whole number above 0, not {value!r}.")
    return value


def check_plan(plan: TrainingPlan, context_parallel: int) -> None:
    settings, recipe = plan.settings, plan.recipe
    if recipe.model.config:
        raise Mistake(
            f"train.model.config is for the torch engine. With {settings.engine}, "
            "describe the model by train.model.architecture and its sizes."
        )
    replica = recipe.tensor_parallel * recipe.pipeline_parallel * context_parallel
    at_once = plan.world_size // replica * recipe.micro_batch_size
    if plan.world_size % replica or recipe.global_batch_size % at_once:
        raise Mistake(
            f"train.overrides: with a context parallel size of {context_parallel}, a copy of the model takes "
            f"{replica} processes. Those must divide the job's {plan.world_size}, and the copies' "
            f"micro-batches the global batch of {recipe.global_batch_size}."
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
