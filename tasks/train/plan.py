"""What a run will train, and its layout on the nodes. Sizes that can't work are refused before any job."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from jobs.contract.errors import Mistake
from jobs.contract.mixture import Phase
from jobs.contract.recipe import Recipe
from jobs.contract.train import Checkpoint
from jobs.contract.train_settings import AUTO_RECIPE, LoraSettings, TrainSettings
from tasks.lineage.training_state import Identity
from tasks.recipes.files import recipe_names
from tasks.recipes.rules import Fitted
from tasks.recipes.shapes import size_of
from tasks.train import estimates
from tasks.train.engines import engine_named
from tasks.train.engines.base import Engine, TrainingPlan
from tasks.train.engines.refusals import refuse_ignored_settings
from tasks.train.recipes import resolve_recipe

_COMFORTABLE = 0.8
"""The share of a GPU's memory that `auto` plans to use, since the estimate is rough."""
_LONG_CONTEXT = 8192


@dataclass(frozen=True)
class Training:
    """What `resolve` gives. The checks, the identity, the job and the report all read it."""

    settings: TrainSettings
    """With the base model's shape, the steps that the epochs take, and the digests of a script's files."""
    recipe: Recipe
    gpus_per_node: int
    epochs: float = 0
    phases: list[Phase] = field(default_factory=list)
    """A mixture's phases, with its first weights in front."""
    shard_weights: list[float] = field(default_factory=list)
    """The same mixture by shard, for an engine that orders the data itself."""
    origins: dict[str, str] = field(default_factory=dict)
    """Where each of the recipe's values comes from, by its key under `train`."""
    fork: Checkpoint | None = None
    """The checkpoint that it starts from, which is known once it is `under` an identity."""
    fitted: Fitted = field(default_factory=Fitted)
    sequences: int = 0
    """How many the data has to train on. It is 0 until that is known, and an estimate in a dry run."""
    limit: str = "train.max_time"
    """What `settings.max_time` stands for, which may be the budget."""
    has_model: bool = True
    """False in a dry run that can't see the model of `train.init_from`."""

    @property
    def engine(self) -> Engine:
        return engine_named(self.settings.engine)

    @cached_property
    def plan(self) -> TrainingPlan:
        """The layout, or a `Mistake`. A flow that only converts never asks, so its cluster needn't fit."""
        plan = self.unchecked_plan()
        self.engine.check(plan)
        return plan

    def unchecked_plan(self) -> TrainingPlan:
        """The layout, without the engine's own checks of it and of the cluster."""
        settings, engine = self.settings, self.engine
        refuse_ignored_settings(settings, self.recipe, engine)
        engine.check_settings(settings)
        if self.shard_weights:
            settings = settings.model_copy(update={"weights": self.shard_weights})
        return _lay_out(TrainingPlan(settings, self.recipe, settings.nodes, self.gpus_per_node, engine))

    def steps_in_time(self) -> int:
        """The step at which it is likely to end. Only on GPUs can the plan tell what `max_time` allows."""
        settings, recipe = self.settings, self.recipe
        if not (settings.max_time and self.gpus_per_node and self.has_model):
            return recipe.max_steps
        size = size_of(recipe.model)
        flops = size.flops_per_token * recipe.tokens_per_step
        mfu = settings.mfu or self.engine.assumed_mfu(size, recipe, settings)
        gpus = settings.nodes * (settings.processes_per_node or self.gpus_per_node)
        allowed = max(1, int(settings.max_time / estimates.seconds_a_step(flops, settings, gpus, mfu)))
        return min(recipe.max_steps, (self.fork.step if self.fork else 0) + allowed)

    @property
    def tokens(self) -> int:
        """How many it is likely to train on, after the fork's step."""
        return (self.steps_in_time() - (self.fork.step if self.fork else 0)) * self.recipe.tokens_per_step

    @property
    def passes(self) -> float:
        """How many epochs those are. 0 where the data's size isn't known."""
        return self.tokens / (self.sequences * self.recipe.model.context) if self.sequences else 0

    def under(self, identity: Identity) -> "Training":
        """The same training, from the fork and on the learning rate's curve that the run began with."""
        changed = {f"optimizer.{key}": "the parent run" for key in identity.curve}
        recipe = identity.applied_to(self.recipe)
        return replace(self, recipe=recipe, fork=identity.fork, origins=self.origins | changed)


def make_plan(settings: TrainSettings, gpus_per_node: int) -> TrainingPlan:
    """The plan of settings that belong to no run."""
    return Training(settings, resolve_recipe(settings), gpus_per_node).unchecked_plan()


def on_fewer_nodes(plan: TrainingPlan, nodes: int) -> TrainingPlan:
    """The same training, laid out anew. Raises `Mistake` if it can't run on so many nodes."""
    smaller = _lay_out(replace(plan.asked or plan, nodes=nodes))
    plan.engine.check(smaller)
    return smaller


def _lay_out(asked: TrainingPlan) -> TrainingPlan:
    settings = asked.settings
    asked = replace(asked, asked=asked)
    inherited = settings.recipe in (AUTO_RECIPE, *recipe_names()) and not settings.tensor_parallel
    if inherited and asked.gpus_per_node and asked.engine.shards_weights:
        # A built-in recipe's tensor parallelism is Megatron's. Sharding alone is faster, where it fits.
        with suppress(Mistake):
            plan = _settle(asked.with_settings(tensor_parallel=1).with_recipe(tensor_parallel=1))
            recomputes_unasked = (
                settings.activation_checkpointing == "auto" and plan.settings.activation_checkpointing
            )
            if fits_memory(plan) and not recomputes_unasked:
                return plan
    return _settle(asked)


def _settle(asked: TrainingPlan) -> TrainingPlan:
    settings, engine, gpus_per_node = asked.settings, asked.engine, asked.gpus_per_node
    automatic = {
        "precision": "bf16" if gpus_per_node else "fp32",
        "compile": bool(gpus_per_node),
        "sequence_parallel": engine.sequence_parallel
        and asked.recipe.tensor_parallel > 1
        and gpus_per_node > 0,
        "snapshot_every": "auto" if engine.takes_snapshots and settings.restart_in_place is not False else 0,
    }
    plan = asked.with_settings(
        processes_per_node=settings.processes_per_node or gpus_per_node or 1,
        **{name: value for name, value in automatic.items() if getattr(settings, name) == "auto"},
    )
    _check_counts(plan)
    if engine.follows_recipe:
        _check_layout(plan)
    return _fit_memory(engine.with_batches(_with_long_rows(plan)))


def _with_long_rows(plan: TrainingPlan) -> TrainingPlan:
    """A recipe's micro-batch is for its own context. With a much longer one, a row is all that fits."""
    own_tokens = plan.recipe.model.context // plan.context_parallel
    if plan.settings.micro_batch_size or own_tokens <= _LONG_CONTEXT:
        return plan
    return plan.with_recipe(micro_batch_size=1)


def _check_counts(plan: TrainingPlan) -> None:
    settings = plan.settings
    if settings.min_nodes > settings.nodes:
        raise Mistake(f"train.min_nodes ({settings.min_nodes}) is more than train.nodes ({settings.nodes}).")
    if 0 < plan.gpus_per_node < settings.processes_per_node:
        raise Mistake(
            f"train.processes_per_node is {settings.processes_per_node}, and a node has "
            f"{plan.gpus_per_node} GPUs. Leave it out for one process a GPU."
        )
    if settings.restore_steps and not settings.mirror:
        raise Mistake("train.restore_steps fetches from the mirror. Set train.mirror as well.")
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
            f"train.{'context_parallel' if recipe.context_parallel > 1 else 'overrides'}: with a context "
            f"parallel size of {plan.context_parallel}, a copy of the model takes {replica} processes. "
            f"Those must divide the job's {plan.world_size}."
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
    # A small set's own batch may leave GPUs idle for its few steps, which only fine-tuning's engine allows.
    may_idle = plan.settings.init_from and not plan.settings.global_batch_size
    if recipe.global_batch_size < plan.data_parallel_size and not may_idle:
        raise Mistake(
            f"train.nodes is {plan.nodes}, and train.global_batch_size ({recipe.global_batch_size}) is less "
            f"than the {plan.data_parallel_size} copies of the model that they hold. "
            "Use fewer nodes, or a larger batch."
        )


def fits_memory(plan: TrainingPlan) -> bool:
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
    chosen = next((each for each in choices if fits_memory(each)), choices[-1])
    if chosen.memory.state > room:
        raise Mistake(
            f"weights and optimizer alone need {chosen.memory.state / estimates.GIB:,.0f} GiB on "
            f"each of {plan.world_size} GPUs, and train.gpu_memory_gb is {settings.gpu_memory_gb:g}.\n"
            "Use more nodes or more sharding, or correct that setting."
        )
    return chosen
