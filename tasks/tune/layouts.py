"""The layouts in which a run could train, and learn the same."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from jobs.contract.errors import Mistake
from jobs.contract.recipe import Recipe
from jobs.contract.tuning import Layout
from tasks.train import estimates
from tasks.train.engines.base import TrainingPlan
from tasks.train.plan import Training

_SPLITS = (1, 2, 4, 8)
_MICRO_BATCH_SIZES = 6
_MOST_MICRO_BATCH_TOKENS = 1 << 17
_MAY_STILL_FIT = 1.05
"""The estimate is rough, so a layout is left out only if it is this far above a GPU's memory."""


def layout_of(plan: TrainingPlan) -> Layout:
    """The settings that its engine honours, as they were settled."""
    engine, settings, recipe = plan.engine, plan.settings, plan.recipe
    layout: Layout = {"data_parallel": settings.data_parallel} if engine.shards_weights else {}
    layout |= {
        "micro_batch_size": recipe.micro_batch_size,
        "activation_checkpointing": settings.activation_checkpointing,
        "tensor_parallel": recipe.tensor_parallel,
        "context_parallel": recipe.context_parallel,
    }
    layout |= {"pipeline_parallel": recipe.pipeline_parallel} if engine.pipeline_parallel else {}
    return layout | ({"expert_parallel": recipe.expert_parallel} if engine.expert_parallel else {})


def layouts_of(training: Training, vocab_size: int) -> list[TrainingPlan]:
    """The run's own first, and then those that could fit. Of any that do the same, only the first is kept."""
    own = training.plan.with_vocabulary(vocab_size)
    found = {_what_it_does(own): own}
    for values in _choices(own):
        of_recipe = {key: value for key, value in values.items() if key in Recipe.model_fields}
        settings, recipe = (
            training.settings.model_copy(update=values),
            own.recipe.model_copy(update=of_recipe),
        )
        with suppress(Mistake):
            plan = replace(training, settings=settings, recipe=recipe).plan
            is_needed = plan.recipe.micro_batch_size <= _rows_of_a_copy(plan)
            if (
                is_needed
                and plan.memory.total <= _MAY_STILL_FIT * plan.settings.gpu_memory_gb * estimates.GIB
            ):
                found.setdefault(_what_it_does(plan), plan)
    return list(found.values())


def _choices(own: TrainingPlan) -> Iterator[dict[str, Any]]:
    recipe, settings, layout = own.recipe, own.settings, layout_of(own)
    most = min(recipe.global_batch_size, max(1, _MOST_MICRO_BATCH_TOKENS // recipe.model.context))
    sizes = [2**power for power in range(most.bit_length())]
    nearest = sorted(
        sizes, key=lambda size: max(size / recipe.micro_batch_size, recipe.micro_batch_size / size)
    )
    axes: dict[str, Any] = {
        "data_parallel": ("replicated", "hybrid", "sharded"),
        "micro_batch_size": sorted(nearest[:_MICRO_BATCH_SIZES]),
        "activation_checkpointing": (False, "selective", True),
        # Between nodes it is never the fastest.
        "tensor_parallel": [size for size in _SPLITS if settings.processes_per_node % size == 0],
        "context_parallel": _SPLITS,
        "pipeline_parallel": _SPLITS,
        "expert_parallel": (*_SPLITS, 16),
    }
    if own.size.parameters.in_experts:
        # The experts' load is balanced over the tokens that a GPU sees at once, so that much has to stay.
        axes |= {name: [layout[name]] for name in ("micro_batch_size", "context_parallel")}
    for values in product(*(axes[name] for name in layout)):
        yield dict(zip(layout, values, strict=True))


def _rows_of_a_copy(plan: TrainingPlan) -> int:
    return -(-plan.recipe.global_batch_size // plan.data_parallel_size)


def _what_it_does(plan: TrainingPlan) -> tuple[object, ...]:
    tensor = plan.recipe.tensor_parallel
    effects = {
        "data_parallel": plan.settings.shards(plan.world_size // tensor, tensor),
        "micro_batch_size": min(plan.recipe.micro_batch_size, _rows_of_a_copy(plan)),
    }
    return tuple((layout_of(plan) | effects).items())
