"""What an engine has to say for itself. Recipes, data, progress, hang detection and healing are shared."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from blocks.job import JobSpec
from jobs.contract.events import Event, parse_event
from jobs.contract.model import ConvertedModel
from jobs.contract.pace import snapshot_bytes
from jobs.contract.recipe import Recipe
from jobs.contract.roles import Family
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.recipes.shapes import Size, size_of
from tasks.runtime.context import Context
from tasks.runtime.work import Packages
from tasks.settings import RunSettings
from tasks.train import estimates


@dataclass(frozen=True)
class TrainingPlan:
    settings: TrainSettings
    """Their layout has no `auto` left, and `processes_per_node` isn't 0."""
    recipe: Recipe
    nodes: int
    """Those of this attempt, which may be fewer than `settings.nodes`."""
    gpus_per_node: int
    """0 on CPUs."""
    engine: "Engine"
    asked: "TrainingPlan | None" = None
    """The same plan before its layout was settled, from which one for fewer nodes can be made."""

    @property
    def world_size(self) -> int:
        return self.nodes * self.settings.processes_per_node

    @property
    def context_parallel(self) -> int:
        return self.engine.context_parallel(self)

    @property
    def data_parallel_size(self) -> int:
        recipe = self.recipe
        return self.world_size // (recipe.tensor_parallel * recipe.pipeline_parallel * self.context_parallel)

    @property
    def size(self) -> Size:
        return self.engine.size(self)

    @property
    def memory(self) -> estimates.Memory:
        recipe = self.recipe
        rows = min(recipe.micro_batch_size, -(-recipe.global_batch_size // self.data_parallel_size))
        tokens = (
            rows * self.engine.sequences_a_row(self.settings) * recipe.model.context / self.context_parallel
        )
        kept = estimates.activation_bytes(
            self.size.shape, self.settings, recipe.tensor_parallel, tokens, self.engine.fuses_kernels
        )
        return estimates.Memory(self.engine.state_bytes(self), kept + self.engine.loss_bytes(self, tokens))

    @property
    def checkpoint_bytes(self) -> int:
        """The weights and the optimizer's moments, in fp32."""
        counted = self.size.parameters
        return round(
            4 * (counted.total + self.recipe.optimizer.kind.values_kept(counted.in_blocks, counted.outer))
        )

    @property
    def assumed_mfu(self) -> float:
        return self.settings.mfu or self.engine.assumed_mfu(self.size, self.recipe, self.settings)

    @property
    def snapshot_bytes(self) -> float:
        return snapshot_bytes(self.checkpoint_bytes, self.nodes)

    @property
    def host_bytes(self) -> float:
        """What a node needs. `snapshot_every: auto` adds nothing, since it takes none that don't fit."""
        return self.engine.save_bytes(self) + self.snapshot_bytes * self.settings.asks_for_snapshots

    def with_settings(self, **values: Any) -> "TrainingPlan":
        return replace(self, settings=self.settings.model_copy(update=values))

    def with_recipe(self, **values: Any) -> "TrainingPlan":
        return replace(self, recipe=self.recipe.model_copy(update=values))

    def with_vocabulary(self, size: int) -> "TrainingPlan":
        return self.with_recipe(model=self.recipe.model.model_copy(update={"vocab_size": size}))


class Engine(ABC):
    family: ClassVar[Family]
    """Each setting names the families that honour it, and the others refuse it."""
    own_model_format: ClassVar[str] = ""
    """What its checkpoints become, in words, if that isn't a Hugging Face folder."""
    own_image: ClassVar[tuple[str, ...]] = ()
    """The stages that run on the engine's own packages, which newer ones would break."""
    follows_recipe: ClassVar[bool] = True
    """Otherwise the model, its size and its length are unknown, and its checkpoints are its own."""
    pipeline_parallel: ClassVar[bool] = False
    expert_parallel: ClassVar[bool] = False
    sequence_parallel: ClassVar[bool] = False
    shards_weights: ClassVar[bool] = False
    """Data parallelism can shard the weights, so a built-in recipe's tensor parallelism may be needless."""
    fuses_kernels: ClassVar[bool] = False
    """Even uncompiled, it computes norms and activation functions again instead of storing them."""
    orders_data: ClassVar[bool] = False
    """It orders the data itself. So it is given each shard's weight, and it has no phases."""
    takes_chats: ClassVar[bool] = False
    takes_files: ClassVar[bool] = False
    """The user's own go with its job."""
    always_reads_base: ClassVar[bool] = False
    """Each of its jobs needs the model of `init_from`, and not only the first."""
    counts_tokens: ClassVar[bool] = True
    """A step's tokens follow from the batch and the context, so a plan can give them and their time."""
    continues_curve: ClassVar[bool] = False
    """A fork's learning rate can start where its parent's was."""
    takes_snapshots: ClassVar[bool] = False
    cools_down_in_time: ClassVar[bool] = True
    """Its job can begin a cooldown by the clock, for `train.max_time`."""
    scheduler_starts_ranks: ClassVar[bool] = False
    """It expects the scheduler to start each rank, so it restarts in place only if that is asked for."""

    def packages(self, settings: TrainSettings) -> Packages:
        """What its training job imports. By default, its image has all of that."""
        return Packages(apart=True)

    def identity(self, values: dict[str, Any], run_file: RunSettings) -> dict[str, Any]:
        """The values that may not change once its run has begun, given those that are declared so."""
        return values

    @abstractmethod
    def state_bytes(self, plan: TrainingPlan) -> float:
        """Return the memory that weights, gradients and the optimizer's moments take on each GPU."""

    @abstractmethod
    def loss_bytes(self, plan: TrainingPlan, tokens: float) -> float:
        """What the logits and the loss of so many tokens take at once."""

    def save_bytes(self, plan: TrainingPlan) -> float:
        """The most host memory that a node needs for its share of a save. 0 where that isn't known."""
        return 0

    def size(self, plan: TrainingPlan) -> Size:
        return size_of(plan.recipe.model)

    def context_parallel(self, plan: TrainingPlan) -> int:
        """Return over how many GPUs each sequence is split."""
        return plan.recipe.context_parallel

    def assumed_mfu(self, size: Size, recipe: Recipe, settings: TrainSettings) -> float:
        return estimates.EXPERTS_MFU if size.parameters.in_experts else estimates.DENSE_MFU

    def describe_rows(self, settings: TrainSettings) -> str:
        """What a batch holds, in the words between its size and the context."""
        return "sequences of"

    def sequences_a_row(self, settings: TrainSettings) -> int:
        """How many pass through the model for each row of a micro-batch."""
        return 1

    def advice(self, plan: TrainingPlan) -> str:
        """A faster way to train the same, if there is one."""
        return ""

    def with_batches(self, plan: TrainingPlan) -> TrainingPlan:
        """The plan with micro-batches that this engine takes."""
        return plan

    def check_settings(self, settings: TrainSettings) -> None:
        """Refuse what this engine can't do with the settings as given, before `auto` is settled."""
        return None

    @abstractmethod
    def check(self, plan: TrainingPlan) -> None:
        """Raise `Mistake` for what this engine can't do. The sizes that all need are checked already."""

    @abstractmethod
    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        """The command, inputs, tasks a node and variables of an attempt on `plan.nodes` nodes.

        The stage adds nodes, exclusions, GPUs, secrets, `train.python` and `train.image`. The job resumes
        by itself from `task.checkpoints`, and ends by publishing a `TrainedModel`.
        """

    def translate(self, line: str) -> Event | None:
        """The event of `jobs.contract.train` that a log line stands for."""
        return parse_event(line)

    def check_convertible(self, settings: TrainSettings) -> None:
        """Refuse, before training, settings after which no model could be made of a checkpoint."""
        return None

    def convert(self, ctx: Context, trained: TrainedModel, checkpoint: Checkpoint) -> ConvertedModel | None:
        """Make its own kind of model, or return None for the usual Hugging Face folder."""
        return None
