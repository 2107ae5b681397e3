"""Events and records of training.

One process of each engine's job prints these events, or the engine translates its log to them:

| kind | fields |
|---|---|
| `step` | `step` (from 1), `total`, `loss`; where known `lr`, `grad_norm`, `seconds`, `mfu`, `time` |
| | `seconds_left`, `peak_memory_gib`, and for a mixture of experts `aux_loss`, which is no part of `loss` |
| | from the trl engine its `scores` by name, and the `tokens` that it read |
| `held_out` | `step`, and the trl engine's `scores` on held-out records |
| `resumed` | `step`: the one it goes on from, 0 on a fresh start |
| `validation` | `step`, `loss`, and for a mixture of corpora `by_corpus` |
| `checkpoint` | `step`: a checkpoint is complete, so the attempt has made progress |
| `transport` | `network`: what NCCL uses between nodes |
| `spike` | `step`: the first of a lasting one; `loss`, and the `usual` one before it |
| `batch` | `step`: that of a spike or a NaN, and the first of its `documents`, as rows of a table |
| `straggler` | `node` (or empty), `rank`, `ratio` to the others' time, and if replacing it `pays` |
| `stint` | those of `pace.RoundTiming`, every few seconds |
| `restart` | `round`: it has begun, in the same allocation |
| `phase` | `name`: a sign of life. `starting` and `saving` have their own allowance, until the next |
"""

import os
import re
from typing import Annotated

from pydantic import BaseModel, Field, model_validator

from jobs.contract.alignment import Alignment
from jobs.contract.data import Corpus
from jobs.contract.fingerprints import UNFINGERPRINTED
from jobs.contract.mixture import Mixing, Phase, first_difference
from jobs.contract.optimizers import TimedCooldown
from jobs.contract.paths import MayHoldPaths, RunFolder, StoredPath
from jobs.contract.recipe import Recipe
from jobs.contract.records import FileSizes, Record, SizesByPath
from jobs.contract.spikes import LossTrend
from jobs.contract.train_settings import TrainSettings

OLDEST_TORCH = "2.8"
CHECKPOINT_RECORD = "checkpoint.json"
REFERENCE_FILE = "reference.safetensors"
"""A probe batch's `input_ids`, and the `logits` that the model gave for it."""
LORA_FILE = "lora.json"
"""The `LoraSettings` of a checkpoint that has adapters."""
ROWS_FILE = "trained_rows.json"
"""Its `TrainJob.trained_rows`, if it has any."""
REPLACE_MARKER = "replace"
"""In the attempt's folder: the flow has a spare for the straggler, so the job may save and end."""
_LOSSES_AVERAGED = 10


class Checkpoint(Record):
    """`checkpoint.json`, written last into a checkpoint's folder."""

    path: StoredPath
    id: str
    """Differs between any two saves, so that what was made from another save isn't reused."""
    step: int
    engine: str = "torch"
    validation_loss: float | None = None
    validation_bits_per_byte: Annotated[float | None, UNFINGERPRINTED] = None
    validation_by_position: Annotated[dict[str, float], UNFINGERPRINTED] = {}
    """By bands of positions, such as `64-127`. With document masking, those count from a document's start."""
    identity: str = ""
    """The `TrainJob.identity` that it was trained under."""
    first_step: Annotated[int, UNFINGERPRINTED] = 0
    """The step that the run forked from. The losses are those of the steps after it."""
    only_as_best: Annotated[bool, UNFINGERPRINTED] = False
    """It was saved for its validation loss alone, and goes when another has a lower one."""
    cooldown: Annotated[tuple[int, int] | None, UNFINGERPRINTED] = None
    """The `Optimizer.cooldown` that it was trained under."""
    timed_cooldown: Annotated[TimedCooldown | None, UNFINGERPRINTED] = None
    """Set from the step at which the run began to cool down for `train.max_time`."""
    first_loss: float | None = None
    recent_losses: list[float] = []
    seconds: float = 0
    """The training time up to here, over all attempts."""
    skipped_batches: int = 0
    """How far the data's order is ahead of the step."""
    skips: Annotated[dict[int, int], UNFINGERPRINTED] = {}
    """The `TrainJob.skips` that it has passed. `skipped_batches` includes them."""
    trend: Annotated[LossTrend, UNFINGERPRINTED] = LossTrend()
    mixing: Annotated[Mixing | None, UNFINGERPRINTED] = None
    alignment: Annotated[Alignment | None, UNFINGERPRINTED] = None
    averaged: Annotated[dict[str, str], UNFINGERPRINTED] = {}
    """By `NAME@STEP`, the ids of the checkpoints that this is the mean of. It then holds weights alone."""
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
    def is_from_script(self) -> bool:
        """Whether it is a Hugging Face folder that a user's trainer left, of which no recipe tells."""
        return self.engine == "script"

    @property
    def is_reward_model(self) -> bool:
        return bool(self.alignment and self.alignment.method == "reward")

    @property
    def is_cooled(self) -> bool:
        return any(self.step > start for start in self._cooldown_starts)

    @property
    def precedes_cooldown(self) -> bool:
        """Whether it is the last step before one, from which a longer run goes on."""
        return self.step in self._cooldown_starts

    @property
    def _cooldown_starts(self) -> list[int]:
        starts = [self.cooldown[0]] if self.cooldown else []
        return [*starts, self.timed_cooldown.start] if self.timed_cooldown else starts

    def is_cooled_for_another_end(self, recipe: Recipe, max_time: float) -> bool:
        """Whether a run with these limits must go back to a step before this one."""
        timed, scheduled = self.timed_cooldown, self.cooldown
        if timed and self.step > timed.start and not timed.suits(max_time, recipe.max_steps):
            return True
        return bool(scheduled and self.step > scheduled[0] and scheduled != recipe.optimizer.cooldown)

    def lacks(self, skips: dict[int, int]) -> bool:
        """Whether it was trained on batches that are now to be skipped."""
        passed = (step for step in skips if self.first_step < step <= self.step)
        return any(self.skips.get(step, 0) < skips[step] for step in passed)

    def phases_problem(self, phases: list[Phase]) -> str:
        """Empty unless they would change steps that it has taken."""
        own = self.mixing.phases if self.mixing else []
        step = first_difference(own, phases, self.first_step) if own and phases else None
        if step is None or step >= self.step:
            return ""
        return f"the weights after step {step:,} differ from those that it had up to step {self.step:,}"

    def advance(self, step: int, loss: float, skipped: int = 0) -> None:
        """Count a step, in the draft that training keeps of its next checkpoint."""
        if skipped:
            self.skips, self.skipped_batches = self.skips | {step: skipped}, self.skipped_batches + skipped
        self.trend.add(step, loss)
        self.step, self.validation_loss, self.validation_bits_per_byte = step, None, None
        self.validation_by_position = {}
        self.first_loss = loss if self.first_loss is None else self.first_loss
        self.recent_losses = [*self.recent_losses, loss][-_LOSSES_AVERAGED:]

    @classmethod
    def found_in(cls, folder: str, content: bytes) -> "Checkpoint | None":
        """The record of a folder, which may have been moved since. None if it is damaged."""
        checkpoint = cls.if_whole(content, folder)
        return checkpoint.model_copy(update={"path": folder}) if checkpoint else None


class VerifyJob(BaseModel):
    checkpoints: list[Checkpoint]


class Verified(Record):
    damage: dict[str, str] = {}
    """By the folder of each checkpoint that isn't as it was written."""


def checkpoint_folder(checkpoints: str, step: int) -> str:
    return f"{checkpoints}/step-{step:08d}"


def pin_path(checkpoint: str, reader: str) -> str:
    """Return the path of a pin. While that file exists, the checkpoint isn't pruned."""
    folder, _, name = checkpoint.rpartition("/")
    return f"{folder}/.pin-{name}-{reader}"


def is_checkpoint_name(name: str) -> bool:
    return bool(re.fullmatch(r"step-\d{8,}", name))


class Milestones(BaseModel):
    """The steps that are kept for good."""

    every: int = 0
    earlier: dict[int, int] = {}
    """By each value that `train.keep_every` had before, the step that the run had saved by then."""

    def __contains__(self, step: int) -> bool:
        return any(
            every and step <= last and step % every == 0
            for every, last in [(self.every, step), *self.earlier.items()]
        )

    def changed_to(self, every: int, saved: int) -> "Milestones":
        """With another interval after the step `saved`. What was a milestone stays one."""
        ended = {self.every: max(saved, self.earlier.get(self.every, 0))}
        return Milestones(every=every, earlier=self.earlier | (ended if self.every not in (0, every) else {}))


class StartingWeights(Record):
    """The model of `train.init_from`, ready to be read a tensor at a time."""

    reference: StoredPath
    """The file with the logits that it gives."""
    tensors: dict[str, tuple[StoredPath, str]] = {}
    """By its name in the model, each one's safetensors file and its key there."""
    file_sizes: SizesByPath = {}

    @property
    def folder(self) -> str:
        """transformers can load it."""
        return os.path.dirname(next(iter(self.file_sizes), self.reference))

    def paths(self) -> list[str]:
        return list(self.file_sizes)

    def sizes(self) -> dict[str, int | None]:
        return dict(self.file_sizes)


class RewardModel(BaseModel):
    """A run of method reward, ready to score answers."""

    weights: StartingWeights
    corpus: Corpus
    """Its tokenizer and its template."""
    context: int


class Allowance(BaseModel):
    """What the run's budget leaves one job, by the clock from when it got its nodes."""

    seconds: float
    grace: float
    """How much longer it may take to finish its cooldown, as after a restart."""


class TrainJob(BaseModel):
    """What an engine's program is told. Sizes and values that a recipe has are read from `recipe`."""

    name: str = "run"
    """The run's name."""
    folder: RunFolder
    """Takes `checkpoints/` and `tensorboard/`."""
    settings: TrainSettings = TrainSettings()
    """Their layout has no `auto` left, and `processes_per_node` isn't 0."""
    recipe: Recipe
    corpus: Corpus
    phases: list[Phase] = []
    """A mixture's, in order, with its first weights as a phase from step 0."""
    identity: str = ""
    """A hash of the settings and data that may never change within a run."""
    gpus: bool = False
    fork: Checkpoint | None = None
    """Where to start while the run has no checkpoint of its own."""
    first_weights: Annotated[StartingWeights | None, UNFINGERPRINTED] = None
    """The weights of step 0, in place of random ones."""
    reward_models: Annotated[dict[str, RewardModel], UNFINGERPRINTED] = {}
    """By their names in `train.trl.reward`."""
    trained_rows: Annotated[list[int], UNFINGERPRINTED] = []
    """The tokens whose rows of the embedding and the output layer are trained beside LoRA's adapters."""
    reached: Annotated[int, UNFINGERPRINTED] = 0
    """The newest step that the flow knows was saved in `folder`. Above 0, training may not start over."""
    skips: Annotated[dict[int, int], UNFINGERPRINTED] = {}
    """By step, how many batches to pass over before it: the user's, and those after bad steps."""
    failures: Annotated[int, UNFINGERPRINTED] = 0
    """How many had sent the run back to a checkpoint before this job, for `checkpoint_every: auto`."""
    evaluate_every: Annotated[int, UNFINGERPRINTED] = 0
    """Those steps are saved, and pinned until the flow has evaluated them."""
    earlier_milestones: Annotated[dict[int, int], UNFINGERPRINTED] = {}
    """As `Milestones.earlier`."""
    fork_pin: Annotated[StoredPath, UNFINGERPRINTED] = ""
    """What keeps `fork` from being pruned, until the run has a checkpoint of its own."""
    allowance: Annotated[Allowance | None, UNFINGERPRINTED] = None
    rehearsal: bool = False
    """Time each rank as well."""
    flops_per_token: Annotated[int, UNFINGERPRINTED] = 0
    """For MFU, as the plan counts them. 0: by the recipe's shape."""
    network_fix: Annotated[str, UNFINGERPRINTED] = ""
    """What to do if NCCL falls back to sockets. Empty where they are expected."""
    local_disk: Annotated[str, UNFINGERPRINTED] = ""
    """Where each node keeps a copy of the shards. `{node}` stands for its name."""
    shared_prefixes: list[str] = Field([], exclude=True)
    """Set by a job that reads such copies: the prefixes of the originals."""
    optimizer_class: Annotated[str, UNFINGERPRINTED] = ""
    """As `module:Class`. The flow fills it in, so that the job needs no registration of its own."""

    @model_validator(mode="after")
    def _with_optimizer_class(self) -> "TrainJob":
        self.optimizer_class = self.optimizer_class or self.recipe.optimizer.kind.implementation
        return self

    @property
    def checkpoints(self) -> str:
        return f"{self.folder}/checkpoints"

    @property
    def milestones(self) -> Milestones:
        return Milestones(every=self.settings.keep_every, earlier=self.earlier_milestones)

    def skipped_before(self, step: int) -> int:
        """How many batches lie between those of this step and the one before."""
        is_first = self.fork is not None and step == self.fork.step + 1
        return self.skips.get(step, 0) + self.settings.skip_batches * is_first

    def must_save(self, step: int) -> bool:
        cooldown, intervals = self.recipe.optimizer.cooldown, (self.settings.keep_every, self.evaluate_every)
        return bool(cooldown and step == cooldown[0]) or any(
            every and step % every == 0 for every in intervals
        )

    @property
    def vocab_size(self) -> int:
        """The vocabulary's size before padding."""
        return vocabulary_of(self.recipe, self.corpus)


def vocabulary_of(recipe: Recipe, corpus: Corpus) -> int:
    """A published model may have more rows than its tokenizer has tokens, and grows for added ones."""
    if recipe.model.is_pretrained:
        return max([recipe.model.vocab_size, *(token + 1 for token in corpus.added_ids)])
    return corpus.vocab_size if corpus.has_vocabulary else recipe.model.vocab_size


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
    recipe: dict[str, MayHoldPaths]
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
            tokens_seen=checkpoint.alignment.tokens
            if checkpoint.alignment
            else (checkpoint.step - checkpoint.first_step) * recipe.tokens_per_step,
            split=recipe.split,
            recipe=recipe.model_dump(mode="json"),
        )
