"""A model's shape, and the batch, rate and layout that suit it at some length on some GPUs."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from blocks.parsing import parse_settings
from blocks.provision.shapes import merged
from jobs.contract.errors import Mistake
from jobs.contract.train_settings import AUTO_RECIPE, TrainSettings
from tasks.lineage.hardware import with_gpu
from tasks.planning.capacity import Capacity
from tasks.recipes import rules
from tasks.recipes.shapes import Size, size_of
from tasks.train import estimates
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.plan import fits_memory, make_plan
from tasks.train.recipes import resolve_recipe

Keys = dict[str, Any]
"""Of a run file's `train` section."""
_WIDTHS = [
    *range(128, 1024, 128),
    *range(1024, 2048, 256),
    *range(2048, 4096, 512),
    *range(4096, 32769, 1024),
]
_DEPTHS = (0.8, 0.87, 0.93, 1, 1.07, 1.15, 1.25)
_LARGEST_BATCH = 1 << 24
"""In tokens. It is that of Llama 3 405B."""
_BATCH_BY_LENGTH, _RATE_BY_LENGTH = 0.383, -0.15
_SPLIT_FROM = {2: 20e9, 4: 60e9, 8: 200e9}
"""By tensor-parallel size, the parameters from which sharding alone would leave GPUs waiting."""


def _is_current(given: Keys) -> bool:
    return engine_named(given.get("engine", "torch")).family in ("torch", "megatron")


def shapes(given: Keys) -> Iterator[Keys]:
    """`given` with each model of the family that plans choose from."""
    for hidden, depth in product(_WIDTHS, _DEPTHS):
        heads = hidden // (64 if hidden < 2048 else 128)
        model = {
            "architecture": "qwen3" if _is_current(given) else "llama",
            "layers": round(depth * 12 * (hidden / 768) ** 0.75),
            "hidden": hidden,
            "heads": heads,
            "kv_heads": 8 if heads >= 16 and heads % 8 == 0 else heads // 2,
            "ffn": 3 * hidden,
            "context": 2048 if hidden < 1024 else 4096,
            "tie_embeddings": hidden < 2048,
            "rotary_base": 500000,
            "init_std": 0.02 if hidden < 8192 else 0.01,
        }
        yield given | {"model": model | given.get("model", {})}


def size_by(keys: Keys) -> Size:
    shape = {name: keys[name] for name in ("recipe", "model", "engine") if name in keys}
    return _size_by(json.dumps(shape))


@lru_cache(maxsize=1024)
def _size_by(shape: str) -> Size:
    """A plan asks for each model of the family several times."""
    return size_of(resolve_recipe(parse_settings(TrainSettings, json.loads(shape))).model)


@dataclass(frozen=True)
class Design:
    keys: Keys
    plan: TrainingPlan
    capacity: Capacity

    @property
    def parameters(self) -> int:
        return self.plan.size.parameters.total

    @property
    def tokens(self) -> int:
        return self.plan.recipe.max_steps * self.plan.recipe.tokens_per_step

    @property
    def seconds(self) -> float:
        return self.capacity.duration(_seconds_a_token(self.plan) * self.tokens)


def _seconds_a_token(plan: TrainingPlan) -> float:
    return estimates.seconds_a_step(
        plan.size.flops_per_token, plan.settings, plan.world_size, plan.assumed_mfu
    )


def affordable_tokens(size: Size, given: Keys, capacity: Capacity) -> float:
    """Before there is a layout, which may change the MFU a little."""
    settings = with_gpu(TrainSettings(gpu_tflops=given.get("gpu_tflops", 0)), capacity.gpu)
    mfu = given.get("mfu") or (estimates.EXPERTS_MFU if size.parameters.in_experts else estimates.DENSE_MFU)
    return capacity.stepping_seconds / estimates.seconds_a_step(
        size.flops_per_token, settings, capacity.gpus, mfu
    )


def design(given: Keys, capacity: Capacity, most_tokens: float, is_exact: bool = False) -> Design:
    """The run that trains this model for as long as the budget and `most_tokens` allow.

    With `is_exact` it takes no fewer than those. Raises `Mistake` if there is no such run.
    """
    size = size_by(given)
    tokens = min(most_tokens, affordable_tokens(size, given, capacity))
    keys, plan = _laid_out(
        given | {"nodes": capacity.nodes}, size, capacity, most_tokens if is_exact else tokens
    )
    affordable, batch = capacity.stepping_seconds / _seconds_a_token(plan), plan.recipe.tokens_per_step
    steps = math.ceil(most_tokens / batch) if is_exact else int(min(most_tokens, affordable) / batch)
    if not 0 < steps * batch <= affordable:
        raise Mistake(
            f"plan: the budget pays for {affordable:,.0f} tokens of this model, and it needs "
            f"{max(1, steps) * batch:,}. Raise the budget, or fix less."
        )
    course: Keys = {"max_steps": steps, "checkpoint_every": "auto"}
    warmup = min(math.ceil(size.parameters.in_blocks / batch), max(1, steps // 10))
    if keys.get("recipe", AUTO_RECIPE) == AUTO_RECIPE:
        course |= {"validate_every": rules.rule_validate_every(steps), "optimizer": {"warmup_steps": warmup}}
    else:
        course["optimizer"] = {"warmup_steps": rules.fitted_warmup(plan.recipe.optimizer.warmup_steps, steps)}
    keys = keys | merged(course, keys)
    return Design(keys, _plan_of(keys, capacity), capacity)


def _plan_of(keys: Keys, capacity: Capacity) -> TrainingPlan:
    return make_plan(with_gpu(parse_settings(TrainSettings, keys), capacity.gpu), capacity.gpus_per_node)


def _laid_out(given: Keys, size: Size, capacity: Capacity, tokens: float) -> tuple[Keys, TrainingPlan]:
    """The least splitting that fits, needs no recomputation, and leaves the batch near its best size."""
    found, error = (
        [],
        Mistake(f"plan: {size.parameters.total:,} parameters don't fit {capacity.gpus:,} GPUs."),
    )
    least = max((split for split, start in _SPLIT_FROM.items() if size.parameters.total >= start), default=1)
    best = _batch_tokens(size, tokens)
    for tensor, rows in product((1, 2, 4, 8), dict.fromkeys([max(1, 8192 // size.shape.context), 1])):
        if capacity.gpus_per_node % tensor:
            continue
        layout = {"tensor_parallel": tensor, "micro_batch_size": rows}
        keys = given | merged(_hyperparameters(given, size, capacity.gpus // tensor, tokens) | layout, given)
        try:
            plan = _plan_of(keys, capacity)
            plan.engine.check(plan)
        except Mistake as refusal:
            error = refusal if tensor == 1 else error
            continue
        if fits_memory(plan):
            excess = max(1.5, plan.recipe.tokens_per_step / best) if "recipe" not in given else 0
            recomputes = bool(plan.settings.activation_checkpointing)
            found.append(((excess, recomputes, tensor < least, tensor, -rows), keys, plan))
    if not found:
        raise error
    return min(found, key=lambda each: each[0])[1:]


def _length(size: Size, tokens: float) -> float:
    """As a multiple of the length that the rule is for."""
    return tokens / (rules.TOKENS_A_PARAMETER * (size.parameters.total - size.parameters.idle))


def _batch_tokens(size: Size, tokens: float) -> float:
    usual = rules.rule_batch_tokens(size.parameters.in_blocks - size.parameters.idle)
    return float(min(_LARGEST_BATCH, usual * _length(size, tokens) ** _BATCH_BY_LENGTH))


def _hyperparameters(given: Keys, size: Size, copies: int, tokens: float) -> Keys:
    """Empty for a named recipe, which has its own."""
    if given.get("recipe", AUTO_RECIPE) != AUTO_RECIPE:
        return {}
    active, context = size.parameters.in_blocks - size.parameters.idle, size.shape.context
    batch = given.get("global_batch_size") or copies * max(
        1, round(_batch_tokens(size, tokens) / context / copies)
    )
    smaller = min(1.0, batch * context / rules.rule_batch_tokens(active))
    rate = rules.rule_rate(active) * math.sqrt(smaller) * max(1.0, _length(size, tokens)) ** _RATE_BY_LENGTH
    optimizer = {
        "lr": float(f"{min(rate, rules.HIGHEST_RATE):.2g}"),
        "beta2": rules.rule_beta2(batch * context),
    }
    if not _is_current(given):
        return {"global_batch_size": batch, "optimizer": optimizer}
    options = {} if size.shape.config or size.shape.dropout else {"document_masking": True, "z_loss": 1e-5}
    return {
        "global_batch_size": batch,
        "optimizer": optimizer | {"schedule": "wsd", "min_lr_ratio": 0},
    } | options


def first_that_works(
    candidates: list[Keys], capacity: Capacity, most_tokens: float, is_exact: bool
) -> Design | None:
    for keys in candidates:
        with suppress(Mistake):
            return design(keys, capacity, most_tokens, is_exact)
    return None
