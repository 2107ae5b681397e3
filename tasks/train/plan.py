"""Settle a run's recipe and layout, and refuse sizes that can't work, before anything is submitted."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jobs.contract.errors import Mistake
from jobs.contract.recipe import Recipe
from jobs.contract.train import TrainSettings
from tasks.train import estimates
from tasks.train.recipes import resolve_recipe

_COMFORTABLE = 0.8
"""The share of a GPU's memory that `auto` plans to use, since the estimate is rough."""


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    """No `auto` is left in them, and `processes_per_node` isn't 0."""
    recipe: Recipe
    nodes: int
    """Those of this attempt, which may be fewer than `settings.nodes`."""
    gpus_per_node: int
    """0 on CPUs."""

    @property
    def world_size(self) -> int:
        return self.nodes * self.settings.processes_per_node

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // (self.recipe.tensor_parallel * self.recipe.pipeline_parallel)

    @property
    def memory(self) -> estimates.Memory:
        return estimates.memory(self.recipe, self.settings, self.data_parallel_size)

    def with_settings(self, **values: Any) -> "Plan":
        return replace(self, settings=self.settings.model_copy(update=values))

    def with_recipe(self, **values: Any) -> "Plan":
        return replace(self, recipe=self.recipe.model_copy(update=values))


def make_plan(settings: TrainSettings, gpus_per_node: int, nodes: int = 0) -> Plan:
    """The plan for `nodes` nodes, or for as many as the settings ask."""
    recipe = resolve_recipe(settings)
    automatic = {
        "precision": "bf16" if gpus_per_node else "fp32",
        "compile": bool(gpus_per_node),
        "sequence_parallel": settings.engine != "torch" and recipe.tensor_parallel > 1 and gpus_per_node > 0,
    }
    plan = Plan(settings, recipe, nodes or settings.nodes, gpus_per_node).with_settings(
        processes_per_node=settings.processes_per_node or gpus_per_node or 1,
        **{name: value for name, value in automatic.items() if getattr(settings, name) == "auto"},
    )
    _check_counts(plan)
    _check_layout(plan)
    return _fit_memory(plan if settings.engine == "torch" else _with_even_batches(plan))


def _check_counts(plan: Plan) -> None:
    settings = plan.settings
    if settings.min_nodes > settings.nodes:
        raise Mistake(f"train.min_nodes ({settings.min_nodes}) is more than train.nodes ({settings.nodes}).")
    if 0 < plan.gpus_per_node < settings.processes_per_node:
        raise Mistake(
            f"train.processes_per_node is {settings.processes_per_node}, and a node has "
            f"{plan.gpus_per_node} GPUs. Leave it out for one process a GPU."
        )
    if settings.skip_batches and not settings.resume_from:
        raise Mistake("train.skip_batches counts from a fork's step. Set train.resume_from as well.")
    if settings.weights and not any(settings.weights):
        raise Mistake("train.weights are all 0, so there is nothing to train on.")


def _check_layout(plan: Plan) -> None:
    recipe, shape = plan.recipe, plan.recipe.model
    tensor, pipeline = recipe.tensor_parallel, recipe.pipeline_parallel
    if pipeline > 1 and plan.settings.engine == "torch":
        raise Mistake(
            "train.pipeline_parallel: pipeline parallelism belongs to the Megatron engine. "
            "Set train.engine to megatron, or leave it out and the torch engine shards the model instead."
        )
    if plan.world_size % (tensor * pipeline):
        raise Mistake(
            f"train.tensor_parallel ({tensor}) times train.pipeline_parallel ({pipeline}) must divide the "
            f"job's {plan.world_size} processes on {plan.nodes} nodes."
        )
    for name in ("heads", "kv_heads", "ffn"):
        if getattr(shape, name) % tensor:
            raise Mistake(
                f"train.tensor_parallel ({tensor}) must divide train.model.{name} ({getattr(shape, name)})."
            )
    if shape.layers % pipeline:
        raise Mistake(
            f"train.pipeline_parallel ({pipeline}) must divide train.model.layers ({shape.layers})."
        )
    if recipe.global_batch_size < plan.data_parallel_size:
        raise Mistake(
            f"train.global_batch_size ({recipe.global_batch_size}) is less than the "
            f"{plan.data_parallel_size} copies of the model. Raise it, or lower train.nodes."
        )


def _with_even_batches(plan: Plan) -> Plan:
    """NVIDIA's engines need whole micro-batches. A recipe's own size gives way, and the user's doesn't."""
    batch, copies, given = (
        plan.recipe.global_batch_size,
        plan.data_parallel_size,
        plan.settings.micro_batch_size,
    )
    if batch % (copies * (given or 1)):
        raise Mistake(
            f"train.global_batch_size ({batch}) must be a multiple of the {copies} copies of the model times "
            f"train.micro_batch_size ({given or 1}). Only the torch engine takes an uneven batch."
        )
    return plan.with_recipe(micro_batch_size=math.gcd(plan.recipe.micro_batch_size, batch // copies))


def _fit_memory(plan: Plan) -> Plan:
    """Take the fastest of the choices left to `auto` that fits, or else the smallest."""
    settings, room = plan.settings, plan.settings.gpu_memory_gb * estimates.GIB
    layouts: list[str] = [settings.data_parallel]
    if settings.data_parallel == "auto":
        within_node = settings.processes_per_node % plan.recipe.tensor_parallel == 0
        layouts = ["replicated", "hybrid", "sharded"] if within_node else ["replicated", "sharded"]
    recomputing = (
        [False, True] if settings.activation_checkpointing == "auto" else [settings.activation_checkpointing]
    )
    choices = [
        plan.with_settings(data_parallel=layout, activation_checkpointing=recompute)
        for recompute in recomputing
        for layout in layouts
    ]
    if not plan.gpus_per_node:
        return choices[0]
    chosen = next((each for each in choices if each.memory.total <= _COMFORTABLE * room), choices[-1])
    if chosen.memory.state > room:
        raise Mistake(
            f"weights and optimizer alone need {chosen.memory.state / estimates.GIB:,.0f} GiB on "
            f"each of {plan.world_size} GPUs, and train.gpu_memory_gb is {settings.gpu_memory_gb:g}.\n"
            "Use more nodes or more sharding, or correct that setting."
        )
    return chosen
