"""Settings, events and records of training.

One process of each engine's job prints these events, or the engine translates its log to them:

| kind | fields |
|---|---|
| `step` | `step` (from 1), `total`, `loss`; where known `lr`, `grad_norm`, `seconds`, `mfu`, `time` |
| | and `peak_memory_gib`, and for a mixture of experts `aux_loss`, which is no part of `loss` |
| `resumed` | `step`: the one it goes on from, 0 on a fresh start |
| `validation` | `step`, `loss` |
| `checkpoint` | `step`: a checkpoint is complete, so the attempt has made progress |
| `transport` | `network`: what NCCL uses between nodes |
| `spike` | `step`: the first of a lasting one; `loss`, and the `usual` one before it |
| `straggler` | `node` (or empty), `rank`, `ratio` to the others' time, and if replacing it `pays` |
| `phase` | `name`: a sign of life. `starting` and `saving` have their own allowance, until the next |
"""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PositiveInt, WithJsonSchema

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.recipe import ModelOverrides, OptimizerOverrides, Recipe
from jobs.contract.records import UNFINGERPRINTED, FileSizes, Record
from jobs.contract.script import ScriptSettings
from jobs.contract.settings import (
    Bucket,
    CommaSeparated,
    Duration,
    Endpoint,
    SecretReference,
    Settings,
    parse_duration,
)
from jobs.contract.spikes import LossTrend

OLDEST_TORCH = "2.8"
CHECKPOINT_RECORD = "checkpoint.json"
REFERENCE_FILE = "reference.safetensors"
"""A probe batch's `input_ids`, and the `logits` that the model gave for it."""
LORA_FILE = "lora.json"
"""The `LoraSettings` of a checkpoint that has adapters."""
REPLACE_MARKER = "replace"
"""In the attempt's folder: the flow has a spare for the straggler, so the job may save and end."""
_LOSSES_AVERAGED = 10


def _steps_or_duration(value: Any) -> Any:
    if isinstance(value, str) and not value.strip().isdigit():
        if not re.search("[dhms:]", value.lower()) or not parse_duration(value):
            raise ValueError("give a number of steps, or a duration with its unit such as 30m")
        return value
    if isinstance(value, bool) or not isinstance(value, int | str) or int(value) < 0:
        raise ValueError("give a whole number of steps, or a duration with its unit such as 30m")
    return int(value)


def _as_numbers(value: Any) -> Any:
    return [part for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _three_shares(shares: list[float]) -> list[float]:
    if shares and (len(shares) != 3 or not shares[0]):
        raise ValueError("give the shares of training, validation and test data, such as 98,1,1")
    return shares


Shares = Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(_as_numbers)]
RECIPES = (
    "tiny",
    "gpt3/126m",
    "gpt3/5b",
    "gpt3/7b_improved",
    "gpt3/20b",
    "gpt3/175b",
    "llama/180m",
    "llama3/8b",
    "finetune",
)
"""The files of data/recipes, for the Prefect form to offer."""
_BUILT_IN = {"title": "Built in", "type": "string", "enum": list(RECIPES)}
RecipeName = Annotated[str, WithJsonSchema({"anyOf": [_BUILT_IN, {"title": "File", "type": "string"}]})]
Switch = bool | Literal["auto"]


class WandbSettings(Settings):
    """Weights & Biases."""

    project: str = Field("", description="The project that takes the metrics. Empty: none are sent.")
    entity: str = Field("", description="The team or user that owns the project.")
    api_key: SecretReference = Field("", description="Where the API key is: env:, file: or block:NAME.")


class LoraSettings(Settings):
    """Low-rank adapters, which are trained in place of the model's own weights."""

    rank: int = Field(0, ge=0, description="The adapters' rank. 0: all weights are trained.")
    alpha: int = Field(0, ge=0, description="They count `alpha / rank` times. 0: twice the rank.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on their input.")
    targets: Annotated[list[str], CommaSeparated] = Field(
        [], description="The layers' names, such as q_proj. Empty: every linear layer but the output."
    )


class TrainSettings(Settings):
    """What to train, and how."""

    recipe: RecipeName = Field(
        "tiny", description="A recipe's name, such as gpt3/126m, or the path of your own."
    )
    model: ModelOverrides = Field(ModelOverrides(), description="Overrides of the recipe's model.")
    optimizer: OptimizerOverrides = Field(
        OptimizerOverrides(), description="Overrides of the recipe's optimizer."
    )
    global_batch_size: int = Field(0, ge=0, description="Sequences in a step. 0: the recipe's.")
    seed: int = Field(1234, ge=0, lt=2**32, description="Seeds the weights, the data's order and dropout.")
    split: Annotated[Shares, AfterValidator(_three_shares)] = Field(
        [], description="The shares of training, validation and test data. Empty: the recipe's."
    )
    weights: Shares = Field([], description="Each shard's weight in the blend, in order. Empty: by size.")
    resume_from: str = Field("", description="Fork from a checkpoint: a run's name, NAME@STEP, or a folder.")
    init_from: str = Field(
        "", description="Start from a model's weights alone: a hub id, a Hugging Face folder or NAME[@STEP]."
    )
    lora: LoraSettings = Field(LoraSettings(), description="Train adapters on the model of `init_from`.")
    document_masking: bool = Field(False, description="Attention and positions stop at document borders.")
    z_loss: float = Field(0, ge=0, description="The weight of the logits' squared log-sum, such as 1e-4.")
    skip_batches: int = Field(0, ge=0, description="Batches to pass over after `resume_from`'s step.")
    skips: dict[PositiveInt, PositiveInt] = Field(
        {}, description="By step, how many batches to pass over before it, to repeat a run that skipped."
    )

    max_steps: int = Field(0, ge=0, description="The step at which training ends. 0: the recipe's.")
    epochs: float = Field(0, ge=0, description="Passes over the data, in place of `max_steps`. For chats, 1.")
    max_time: Duration = Field(0, description="End for good after this much training time. 0: no limit.")

    engine: Literal["torch", "megatron", "nemo2", "nemo1", "script"] = Field(
        "torch", description="What trains."
    )
    script: ScriptSettings = Field(ScriptSettings(), description="Your own trainer, for `engine: script`.")
    overrides: dict[str, Any] = Field({}, description="Settings in the engine's own terms. Not for torch.")
    python: str = Field("", description="The engine's own interpreter, in place of the cluster's.")
    image: str = Field("", description="The engine's own container image, in place of the cluster's.")

    nodes: int = Field(2, ge=1, description="How many nodes train.")
    min_nodes: int = Field(0, ge=0, description="With no spare node, go on with as few as this. 0: wait.")
    processes_per_node: int = Field(0, ge=0, description="0: one for each GPU, or one on CPUs.")
    micro_batch_size: int = Field(0, ge=0, description="Most sequences on a GPU at once. 0: the recipe's.")
    data_parallel: Literal["auto", "replicated", "sharded", "hybrid"] = Field(
        "auto", description="hybrid shards within a node. auto takes the least sharding that fits."
    )
    tensor_parallel: int = Field(0, ge=0, description="GPUs that split each layer. 0: the recipe's.")
    pipeline_parallel: int = Field(0, ge=0, description="Pipeline stages. Not for torch. 0: the recipe's.")
    sequence_parallel: Switch = Field(
        "auto", description="Split sequences across tensor-parallel GPUs. Not for torch."
    )
    precision: Literal["auto", "bf16", "fp32", "fp8"] = Field(
        "auto", description="auto: bf16 with fp32 master weights on GPUs, fp32 on CPUs."
    )
    compile: Switch = Field("auto", description="Use torch.compile. auto: on GPUs.")
    activation_checkpointing: bool | Literal["auto", "selective"] = Field(
        "auto",
        description="Recompute each block in the backward pass. selective keeps what matrix products and "
        "attention gave. auto: where memory would run out.",
    )
    numa_binding: bool = Field(True, description="Keep each process on the cores next to its GPU.")
    allow_sockets: bool = Field(False, description="Train on if NCCL uses TCP in place of the fast network.")
    gpu_memory_gb: float = Field(80, gt=0, description="A GPU's memory in GiB, for the plan.")
    gpu_tflops: float = Field(0, ge=0, description="A GPU's peak bf16 TFLOP/s, for MFU. 0: by its name.")

    checkpoint_every: Annotated[int | str, BeforeValidator(_steps_or_duration)] = Field(
        0, description="Steps, or a duration with its unit. 0: the recipe's."
    )
    keep_checkpoints: int = Field(3, ge=1, description="The newest to keep. The best is kept as well.")
    keep_every: int = Field(0, ge=0, description="Steps between milestones, which are never pruned. 0: none.")
    mirror: Bucket = Field("", description="An s3://BUCKET/PREFIX for copies of checkpoints, to go on from.")
    mirror_endpoint: Endpoint = Field(
        "", description="The address of an S3-compatible store. Empty: Amazon's."
    )
    save_best: bool = Field(True, description="Also save whenever a validation gives the lowest loss so far.")
    validate_every: int = Field(0, ge=0, description="Steps between validations. 0: the recipe's.")
    validation_batches: int = Field(0, ge=0, description="Batches in a validation. 0: the recipe's.")
    hang_timeout: Duration = Field(600, gt=0, description="A job with no step for this long is hung.")
    startup_timeout: Duration = Field(1800, gt=0, description="The allowance to start, load and compile.")
    save_timeout: Duration = Field(0, description="The allowance to save. 0: three times `hang_timeout`.")
    max_skips: int = Field(0, ge=0, description="How often batches may be skipped when a bad step recurs.")
    on_spike: Literal["notify", "roll_back"] = Field(
        "notify", description="What a lasting spike of the loss leads to. roll_back treats it as a NaN."
    )
    spike_steps: int = Field(50, ge=1, description="For how many steps a spike must last.")
    replace_stragglers: bool = Field(
        True, description="Move off a slow node when there is a spare and it pays."
    )
    queue_next: bool = Field(True, description="Keep the job that goes on after a time limit in the queue.")
    profile: bool = Field(False, description="Write a profiler trace of two early steps of each attempt.")
    rehearse: bool = Field(False, description="Only try a few steps, a save and a resume at full scale.")
    wandb: WandbSettings = Field(WandbSettings(), description="Send metrics to Weights & Biases.")

    def allowance(self, phase: str) -> float:
        """How long a job may go without a sign of life in this phase."""
        own = {"starting": self.startup_timeout, "saving": self.save_timeout or 3 * self.hang_timeout}
        return max(self.hang_timeout, own.get(phase, 0))

    def shards(self, data_size: int, tensor_size: int) -> int:
        """Into how many parts the `data_size` data-parallel ranks cut the model's state."""
        within_node = max(1, self.processes_per_node // tensor_size)
        return {"sharded": data_size, "hybrid": within_node}.get(self.data_parallel, 1)


class Checkpoint(Record):
    """`checkpoint.json`, written last into a checkpoint's folder."""

    path: str
    id: str
    """Differs between any two saves, so that what was made from another save isn't reused."""
    step: int
    engine: str = "torch"
    validation_loss: float | None = None
    identity: str = ""
    """The `TrainJob.identity` that it was trained under."""
    first_step: Annotated[int, UNFINGERPRINTED] = 0
    """The step that the run forked from. The losses are those of the steps after it."""
    only_as_best: Annotated[bool, UNFINGERPRINTED] = False
    """It was saved for its validation loss alone, and goes when another has a lower one."""
    cooldown: Annotated[tuple[int, int] | None, UNFINGERPRINTED] = None
    """The `Optimizer.cooldown` that it was trained under."""
    first_loss: float | None = None
    recent_losses: list[float] = []
    seconds: float = 0
    """The training time up to here, over all attempts."""
    skipped_batches: int = 0
    """How far the data's order is ahead of the step."""
    skips: Annotated[dict[int, int], UNFINGERPRINTED] = {}
    """The `TrainJob.skips` that it has passed. `skipped_batches` includes them."""
    trend: Annotated[LossTrend, UNFINGERPRINTED] = LossTrend()
    files: dict[str, tuple[int, int]] = {}
    """Each file's size and CRC-32, by its name in the folder."""
    file_sizes: FileSizes = {}
    """In place of `files`, where one process adopts what many wrote and can't read it all."""

    def paths(self) -> list[str]:
        return [self.path]

    def sizes(self) -> dict[str, int | None]:
        summed = {name: size for name, (size, _) in self.files.items()}
        by_name = {**self.file_sizes, **summed, CHECKPOINT_RECORD: None}
        return {f"{self.path}/{name}": size for name, size in by_name.items()}

    @property
    def is_cooled(self) -> bool:
        return bool(self.cooldown and self.step > self.cooldown[0])

    def lacks(self, skips: dict[int, int]) -> bool:
        """Whether it was trained on batches that are now to be skipped."""
        passed = (step for step in skips if self.first_step < step <= self.step)
        return any(self.skips.get(step, 0) < skips[step] for step in passed)

    def advance(self, step: int, loss: float, skipped: int = 0) -> None:
        """Count a step, in the draft that training keeps of its next checkpoint."""
        if skipped:
            self.skips, self.skipped_batches = self.skips | {step: skipped}, self.skipped_batches + skipped
        self.trend.add(step, loss)
        self.step, self.validation_loss = step, None
        self.first_loss = loss if self.first_loss is None else self.first_loss
        self.recent_losses = [*self.recent_losses, loss][-_LOSSES_AVERAGED:]

    @classmethod
    def found_in(cls, folder: str, content: bytes) -> "Checkpoint | None":
        """The record of a folder, which may have been moved since. None if it is damaged."""
        try:
            return cls.decode(content, folder).model_copy(update={"path": folder})
        except Mistake as error:
            # Only damage has a cause. A newer format is no reason to pass a checkpoint over.
            if error.__cause__ is None:
                raise
            return None


def checkpoint_folder(checkpoints: str, step: int) -> str:
    return f"{checkpoints}/step-{step:08d}"


def pin_path(checkpoint: str, reader: str) -> str:
    """While this file exists, the checkpoint in that folder isn't pruned."""
    folder, _, name = checkpoint.rpartition("/")
    return f"{folder}/.pin-{name}-{reader}"


def is_checkpoint_name(name: str) -> bool:
    return bool(re.fullmatch(r"step-\d{8,}", name))


class StartingWeights(Record):
    """The model of `train.init_from`, ready to be read a tensor at a time."""

    reference: str
    """The file with the logits that it gives."""
    tensors: dict[str, tuple[str, str]] = {}
    """By its name in the model, each one's safetensors file and its key there."""
    file_sizes: FileSizes = {}
    """By path."""

    def paths(self) -> list[str]:
        return list(self.file_sizes)

    def sizes(self) -> dict[str, int | None]:
        return dict(self.file_sizes)


class TrainJob(BaseModel):
    """What an engine's program is told. Sizes and values that a recipe has are read from `recipe`."""

    name: str = "run"
    """The run's name."""
    folder: str
    """Takes `checkpoints/` and `tensorboard/`."""
    settings: TrainSettings = TrainSettings()
    """No `auto` is left in them, and `processes_per_node` isn't 0."""
    recipe: Recipe
    corpus: Corpus
    identity: str = ""
    """A hash of the settings and data that may never change within a run."""
    gpus: bool = False
    fork: Checkpoint | None = None
    """Where to start while the run has no checkpoint of its own."""
    first_weights: Annotated[StartingWeights | None, UNFINGERPRINTED] = None
    """The weights of step 0, in place of random ones."""
    reached: Annotated[int, UNFINGERPRINTED] = 0
    """The newest step that the flow knows was saved in `folder`. Above 0, training may not start over."""
    skips: Annotated[dict[int, int], UNFINGERPRINTED] = {}
    """By step, how many batches to pass over before it: the user's, and those after bad steps."""
    evaluate_every: Annotated[int, UNFINGERPRINTED] = 0
    """Those steps are saved, and pinned until the flow has evaluated them."""
    fork_pin: Annotated[str, UNFINGERPRINTED] = ""
    """What keeps `fork` from being pruned, until the run has a checkpoint of its own."""
    rehearsal: bool = False
    """Time each rank as well."""
    flops_per_token: Annotated[int, UNFINGERPRINTED] = 0
    """For MFU, as the plan counts them. 0: by the recipe's shape."""
    network_fix: Annotated[str, UNFINGERPRINTED] = ""
    """What to do if NCCL falls back to sockets. Empty where they are expected."""
    local_disk: Annotated[str, UNFINGERPRINTED] = ""
    """Where each node keeps a copy of the shards. `{node}` stands for its name."""

    @property
    def checkpoints(self) -> str:
        return f"{self.folder}/checkpoints"

    def must_save(self, step: int) -> bool:
        cooldown, intervals = self.recipe.optimizer.cooldown, (self.settings.keep_every, self.evaluate_every)
        return bool(cooldown and step == cooldown[0]) or any(
            every and step % every == 0 for every in intervals
        )

    @property
    def vocab_size(self) -> int:
        """Before padding."""
        return vocabulary_of(self.recipe, self.corpus)


def vocabulary_of(recipe: Recipe, corpus: Corpus) -> int:
    """A published model may have more rows than its tokenizer has tokens."""
    by_tokenizer = corpus.has_vocabulary and not recipe.model.is_pretrained
    return corpus.vocab_size if by_tokenizer else recipe.model.vocab_size


class TrainedModel(Record):
    """Training that has reached its end."""

    checkpoint: Checkpoint
    steps: int
    """The last step."""
    first_step: int = 0
    """The step that the run forked from. The losses and `tokens_seen` are those of the steps after it."""
    first_loss: float
    final_loss: float
    tokens_seen: int
    split: list[float]
    """The shares of training, validation and test data."""
    recipe: dict[str, object]
    """The resolved settings, for the model card."""
    tokens_per_second: float = 0
    rank_seconds: dict[str, float] = {}
    """In a rehearsal: how long each rank took over the same work, done alone."""
    record_size: Annotated[int | None, UNFINGERPRINTED] = None
    """Of `checkpoint.json`, which can't hold its own."""

    def paths(self) -> list[str]:
        return self.checkpoint.paths()

    def sizes(self) -> dict[str, int | None]:
        return self.checkpoint.sizes() | {f"{self.checkpoint.path}/{CHECKPOINT_RECORD}": self.record_size}

    def measured(self) -> "TrainedModel":
        size = os.path.getsize(f"{self.checkpoint.path}/{CHECKPOINT_RECORD}")
        return self.model_copy(update={"record_size": size})

    @classmethod
    def at(cls, checkpoint: Checkpoint, recipe: Recipe) -> "TrainedModel":
        """Training that ended with this checkpoint."""
        losses = checkpoint.recent_losses or [float("nan")]
        return cls(
            checkpoint=checkpoint,
            steps=checkpoint.step,
            first_step=checkpoint.first_step,
            first_loss=losses[0] if checkpoint.first_loss is None else checkpoint.first_loss,
            final_loss=sum(losses) / len(losses),
            tokens_seen=(checkpoint.step - checkpoint.first_step) * recipe.tokens_per_step,
            split=recipe.split,
            recipe=recipe.model_dump(mode="json"),
        )
