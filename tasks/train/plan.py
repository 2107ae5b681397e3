"""Settle a run's recipe and layout, and refuse sizes that can't work, before anything is submitted."""

from contextlib import suppress

from jobs.contract.errors import Mistake
from jobs.contract.train_settings import LoraSettings, TrainSettings
from tasks.lineage.recipe_files import recipe_names
from tasks.runtime.run import Run
from tasks.train import estimates
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.script import check_settings
from tasks.train.recipes import resolve_recipe
from tasks.train.settled import training_settings

_COMFORTABLE = 0.8
"""The share of a GPU's memory that `auto` plans to use, since the estimate is rough."""


def plan_for(run: Run, nodes: int = 0) -> TrainingPlan:
    """A plan that the engine accepts, for `nodes` nodes or for as many as the run asks."""
    gpus = 0 if run.cluster.simulated else run.resources("train").gpus_per_node
    plan = make_plan(training_settings(run), gpus, nodes)
    plan.engine.check(plan)
    return plan


def make_plan(settings: TrainSettings, gpus_per_node: int, nodes: int = 0) -> TrainingPlan:
    """The plan for `nodes` nodes, or for as many as the settings ask."""
    check_settings(settings)
    inherited = settings.recipe in recipe_names() and not settings.tensor_parallel
    if inherited and gpus_per_node and engine_named(settings.engine).shards_weights:
        # A built-in recipe's tensor parallelism is Megatron's. Sharding alone is faster, where it fits.
        with suppress(Mistake):
            plan = _plan(settings.model_copy(update={"tensor_parallel": 1}), gpus_per_node, nodes)
            recomputes_unasked = (
                settings.activation_checkpointing == "auto" and plan.settings.activation_checkpointing
            )
            if _fits(plan) and not recomputes_unasked:
                return plan
    return _plan(settings, gpus_per_node, nodes)


def _plan(settings: TrainSettings, gpus_per_node: int, nodes: int) -> TrainingPlan:
    recipe, engine = resolve_recipe(settings), engine_named(settings.engine)
    automatic = {
        "precision": "bf16" if gpus_per_node else "fp32",
        "compile": bool(gpus_per_node),
        "sequence_parallel": engine.sequence_parallel and recipe.tensor_parallel > 1 and gpus_per_node > 0,
    }
    plan = TrainingPlan(settings, recipe, nodes or settings.nodes, gpus_per_node, engine).with_settings(
        processes_per_node=settings.processes_per_node or gpus_per_node or 1,
        **{name: value for name, value in automatic.items() if getattr(settings, name) == "auto"},
    )
    _check_counts(plan)
    if engine.follows_recipe:
        _check_layout(plan)
    return _fit_memory(engine.with_batches(plan))


def _check_counts(plan: TrainingPlan) -> None:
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
    if settings.lora.rank and not (settings.init_from or settings.resume_from):
        raise Mistake("train.lora adapts a trained model. Name one in train.init_from.")
    if settings.lora != LoraSettings() and not settings.lora.rank:
        raise Mistake("train.lora needs a rank, such as 16.")
    if settings.weights and not any(settings.weights):
        raise Mistake("train.weights are all 0, so there is nothing to train on.")


def _check_layout(plan: TrainingPlan) -> None:
    recipe, shape = plan.recipe, plan.recipe.model
    tensor, pipeline = recipe.tensor_parallel, recipe.pipeline_parallel
    if pipeline > 1 and not plan.engine.pipeline_parallel:
        raise Mistake(
            "train.pipeline_parallel: pipeline parallelism belongs to the Megatron engine. "
            "Set train.engine to megatron, or leave it out and the torch engine shards the model instead."
        )
    if plan.world_size % (tensor * pipeline):
        raise Mistake(
            f"train.tensor_parallel ({tensor}) times train.pipeline_parallel ({pipeline}) must divide the "
            f"job's {plan.world_size} processes on {plan.nodes} nodes."
        )
    if plan.world_size % (replica := tensor * pipeline * plan.context_parallel):
        raise Mistake(
            f"train.overrides: with a context parallel size of {plan.context_parallel}, a copy of the model "
            f"takes {replica} processes. Those must divide the job's {plan.world_size}."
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


def _fits(plan: TrainingPlan) -> bool:
    return plan.memory.total <= _COMFORTABLE * plan.settings.gpu_memory_gb * estimates.GIB


def _fit_memory(plan: TrainingPlan) -> TrainingPlan:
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
    chosen = next((each for each in choices if _fits(each)), choices[-1])
    if chosen.memory.state > room:
        raise Mistake(
            f"weights and optimizer alone need {chosen.memory.state / estimates.GIB:,.0f} GiB on "
            f"each of {plan.world_size} GPUs, and train.gpu_memory_gb is {settings.gpu_memory_gb:g}.\n"
            "Use more nodes or more sharding, or correct that setting."
        )
    return chosen
