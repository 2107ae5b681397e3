"""The `train` section of a run file."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveInt, WithJsonSchema

from jobs.contract.alignment import TrlSettings
from jobs.contract.fingerprints import FirstDefault
from jobs.contract.mixture import Phase
from jobs.contract.pace import FIXED_HANG_SECONDS
from jobs.contract.recipe import ModelOverrides, OptimizerOverrides
from jobs.contract.roles import (
    ALL,
    BUILT_IN,
    MEGATRON,
    NOT_NEMO,
    NVIDIA,
    ON_TRANSFORMERS,
    SCRIPT,
    TORCH,
    TRL,
    extent,
    identity,
    operational,
)
from jobs.contract.script import ScriptSettings
from jobs.contract.settings import (
    Bucket,
    CommaSeparated,
    Duration,
    Endpoint,
    SecretReference,
    Settings,
    TimeLimit,
    parse_duration,
)


def _steps_or_duration(value: Any) -> Any:
    if isinstance(value, str) and not value.strip().isdigit():
        if not re.search("[dhms:]", value.lower()) or not parse_duration(value):
            raise ValueError("give a number of steps, or a duration with its unit such as 30m")
        return value
    if isinstance(value, bool) or not isinstance(value, int | str) or int(value) < 0:
        raise ValueError("give a whole number of steps, or a duration with its unit such as 30m")
    return int(value)


def _interval_or_auto(value: Any) -> Any:
    return value if value == "auto" else _steps_or_duration(value)


def _timeout_or_auto(value: Any) -> Any:
    if value != "auto" and not (value := parse_duration(value)):
        raise ValueError("give a duration greater than 0, or auto")
    return value


def _token_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbt]?)", value.strip().lower())):
        raise ValueError("give a number of tokens, such as 500M, 20B or 1.5T")
    return round(float(found[1]) * 1000 ** " kmbt".index(found[2] or " "))


def _as_steps(value: Any) -> Any:
    return [value] if isinstance(value, int) else _as_numbers(value)


def _as_numbers(value: Any) -> Any:
    return [part for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _three_shares(shares: list[float]) -> list[float]:
    if shares and (len(shares) != 3 or not shares[0]):
        raise ValueError("give the shares of training, validation and test data, such as 98,1,1")
    return shares


def _in_order(phases: list[Phase]) -> list[Phase]:
    if len({phase.from_step for phase in phases}) < len(phases):
        raise ValueError("two phases have the same from_step")
    return sorted(phases, key=lambda phase: phase.from_step)


Shares = Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(_as_numbers)]
AUTO_RECIPE = "auto"
RECIPES = (
    "tiny",
    "gpt3/126m",
    "gpt3/5b",
    "gpt3/7b_improved",
    "gpt3/20b",
    "gpt3/175b",
    "llama/180m",
    "llama3/8b",
    "llama3/70b",
    "olmo3/7b",
    "qwen3/0.6b",
    "qwen3/1.7b",
    "qwen3/4b",
    "qwen3/8b",
    "qwen3/30b-a3b",
    "finetune",
)
"""The files of data/recipes, for the Prefect form to offer."""
_NAMED_RECIPES = {"title": "Built in", "type": "string", "enum": [AUTO_RECIPE, *RECIPES]}
RecipeName = Annotated[str, WithJsonSchema({"anyOf": [_NAMED_RECIPES, {"title": "File", "type": "string"}]})]
HangTimeout = Annotated[
    float | Literal["auto"], BeforeValidator(_timeout_or_auto), WithJsonSchema({"type": ["string", "number"]})
]
TokenCount = Annotated[int, BeforeValidator(_token_count), WithJsonSchema({"type": ["string", "integer"]})]
Switch = bool | Literal["auto"]
USUAL_AUX_LOSS = 0.01
"""The weight of the load-balancing loss in Switch Transformers and OLMoE."""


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

    # The recipe's values are identity, and its name isn't.
    recipe: Annotated[RecipeName, FirstDefault("tiny")] = operational(
        AUTO_RECIPE,
        BUILT_IN,
        inherited=False,
        description="A recipe's name, such as gpt3/126m, or the path of your own. auto: a fork's parent's, "
        "finetune with `init_from`, a rule for the size of `model`, or else tiny.",
    )
    model: ModelOverrides = identity(ModelOverrides(), ALL, description="Overrides of the recipe's model.")
    optimizer: OptimizerOverrides = identity(
        OptimizerOverrides(), ALL, description="Overrides of the recipe's optimizer."
    )
    global_batch_size: int = identity(0, ALL, ge=0, description="Sequences in a step. 0: the recipe's.")
    seed: int = identity(
        1234, BUILT_IN, ge=0, lt=2**32, description="Seeds the weights, the data's order and dropout."
    )
    split: Annotated[Shares, AfterValidator(_three_shares)] = identity(
        [], ALL, description="The shares of training, validation and test data. Empty: the recipe's."
    )
    weights: Shares = identity(
        [], BUILT_IN, description="Each shard's weight in the blend, in order. Empty: by size."
    )
    # Phases may change from a step that lies ahead. Each checkpoint holds those that it has passed.
    phases: Annotated[list[Phase], AfterValidator(_in_order)] = operational(
        [], BUILT_IN, max_length=1000, description="Other weights for data.corpora, each from some step on."
    )
    resume_from: str = identity(
        "",
        BUILT_IN,
        inherited=False,
        description="Fork from a checkpoint: a run's name, NAME@STEP, or a folder. "
        "What the fork doesn't set is its parent's.",
    )
    init_from: str = identity(
        "",
        NOT_NEMO + SCRIPT,
        description="Start from a model's weights alone: a hub id, a Hugging Face folder or NAME[@STEP].",
    )
    lora: LoraSettings = identity(
        LoraSettings(), ON_TRANSFORMERS, description="Train adapters on the model of `init_from`."
    )
    document_masking: Annotated[Switch, FirstDefault(False)] = identity(
        "auto", NOT_NEMO, description="Attention and positions stop at document borders. auto: the recipe's."
    )
    z_loss: Annotated[NonNegativeFloat | Literal["auto"], FirstDefault(0)] = identity(
        "auto",
        NOT_NEMO,
        description="The weight of the logits' squared log-sum, such as 1e-4. auto: the recipe's.",
    )
    # "config" is what runs did before there was a usual weight.
    aux_loss: Annotated[NonNegativeFloat | Literal["auto", "config"], FirstDefault("config")] = identity(
        "auto",
        BUILT_IN,
        description="The weight of the experts' load-balancing loss. config: that of the model's config or "
        "the overrides. auto: the same, or 0.01 where those give none.",
    )
    restart_lr: bool = extent(
        False,
        BUILT_IN,
        inherited=False,
        description="Treat a fork's `lr` as new, even if it is its parent's. A sweep over `lr` sets it.",
    )
    skip_batches: int = identity(
        0, BUILT_IN, inherited=False, ge=0, description="Batches to pass over after `resume_from`'s step."
    )
    skips: dict[PositiveInt, PositiveInt] = identity(
        {},
        BUILT_IN,
        description="By step, how many batches to pass over before it, to repeat a run that skipped.",
    )

    max_steps: int = extent(0, ALL, ge=0, description="The step at which training ends. 0: the recipe's.")
    max_tokens: TokenCount = extent(
        0,
        BUILT_IN,
        inherited=False,
        ge=0,
        description="The run's length in tokens, such as 20B, in place of `max_steps`. "
        "A fork counts its parent's too.",
    )
    epochs: float = extent(
        0,
        BUILT_IN,
        inherited=False,
        ge=0,
        description="Passes over the data, in place of `max_steps`. "
        "It is 1 for chats, and for `init_from` with no recipe.",
    )
    max_time: TimeLimit = extent(
        0, BUILT_IN, description="Cool down and end within this much training time. 0: no limit."
    )

    engine: Literal["torch", "megatron", "nemo2", "nemo1", "trl", "script"] = identity(
        "torch", ALL, description="What trains."
    )
    script: ScriptSettings = extent(
        ScriptSettings(), SCRIPT, description="Your own trainer, for `engine: script`."
    )
    trl: TrlSettings = identity(
        TrlSettings(), TRL, description="DPO, a reward model or GRPO, for `engine: trl`."
    )
    overrides: dict[str, Any] = operational(
        {}, NVIDIA + TRL, description="Settings in the engine's own terms. Not for torch."
    )
    python: str = operational("", ALL, description="The engine's own interpreter, in place of the cluster's.")
    image: str = operational(
        "", ALL, description="The engine's own container image, in place of the cluster's."
    )

    nodes: int = operational(2, ALL, ge=1, description="How many nodes train.")
    min_nodes: int = operational(
        0, ALL, ge=0, description="With no spare node, go on with as few as this. 0: wait."
    )
    spares: int = operational(
        0, ALL, ge=0, description="Standby nodes in the same allocation, beside `nodes`."
    )
    restart_in_place: Switch = operational(
        "auto",
        ALL,
        description="Restart within the job after a failure. auto: yes, but nemo1 only with spares.",
    )
    processes_per_node: int = operational(0, ALL, ge=0, description="0: one for each GPU, or one on CPUs.")
    micro_batch_size: int = operational(
        0, BUILT_IN, ge=0, description="Most sequences on a GPU at once. 0: the recipe's."
    )
    data_parallel: Literal["auto", "replicated", "sharded", "hybrid"] = operational(
        "auto",
        ON_TRANSFORMERS,
        description="hybrid shards within a node. auto takes the least sharding that fits.",
    )
    tensor_parallel: int = operational(
        0, BUILT_IN, ge=0, description="GPUs that split each layer. 0: the recipe's."
    )
    pipeline_parallel: int = operational(
        0, BUILT_IN, ge=0, description="Pipeline stages. Not for torch. 0: the recipe's."
    )
    context_parallel: int = operational(
        0, NOT_NEMO, ge=0, description="GPUs that split each sequence. 0: the recipe's."
    )
    expert_parallel: int = operational(
        0, MEGATRON, ge=0, description="GPUs that share out the experts. For megatron. 0: the recipe's."
    )
    sequence_parallel: Switch = operational(
        "auto", NVIDIA, description="Split sequences across tensor-parallel GPUs. Not for torch."
    )
    precision: Literal["auto", "bf16", "fp32", "fp8"] = operational(
        "auto", BUILT_IN, description="auto: bf16 with fp32 master weights on GPUs, fp32 on CPUs."
    )
    compile: Switch = operational("auto", TORCH, description="Use torch.compile. auto: on GPUs.")
    activation_checkpointing: bool | Literal["auto", "selective"] = operational(
        "auto",
        BUILT_IN,
        description="Recompute each block in the backward pass. selective keeps what matrix products and "
        "attention gave. auto: where memory would run out.",
    )
    numa_binding: bool = operational(
        True, BUILT_IN, description="Keep each process on the cores next to its GPU."
    )
    allow_sockets: bool = operational(
        False, BUILT_IN, description="Train on if NCCL uses TCP in place of the fast network."
    )
    gpu_memory_gb: float = operational(
        80, ALL, gt=0, description="A GPU's memory in GiB, for the plan. Left out: the platform's, if known."
    )
    mfu: float = operational(
        0, BUILT_IN, ge=0, le=1, description="The MFU that plans count on, as `tune` writes it. 0: assumed."
    )
    gpu_tflops: float = operational(
        0,
        BUILT_IN,
        ge=0,
        description="A GPU's peak bf16 TFLOP/s, for MFU. 0: the platform's, or by its name.",
    )

    checkpoint_every: Annotated[int | str, BeforeValidator(_interval_or_auto)] = operational(
        0,
        BUILT_IN,
        description="Steps, a duration with its unit, or auto: by cost and failure rate. 0: the recipe's.",
    )
    snapshot_every: Annotated[int | str, BeforeValidator(_interval_or_auto), FirstDefault(0)] = operational(
        "auto",
        TORCH,
        description="Steps or a duration between snapshots in the nodes' memory. For torch. "
        "auto: about each minute, where they fit. 0: none.",
    )
    keep_checkpoints: int = operational(
        3, BUILT_IN, ge=1, description="The newest to keep. The best is kept as well."
    )
    keep_every: int = operational(
        0, BUILT_IN, ge=0, description="Steps between milestones, which are never pruned. 0: none."
    )
    mirror: Bucket = operational(
        "",
        BUILT_IN,
        inherited=False,
        description="An s3://BUCKET/PREFIX for copies of checkpoints, to go on from.",
    )
    restore_steps: Annotated[list[int], BeforeValidator(_as_steps)] = operational(
        [], BUILT_IN, inherited=False, description="Older steps to fetch from the mirror, such as milestones."
    )
    mirror_endpoint: Endpoint = operational(
        "", BUILT_IN, inherited=False, description="The address of an S3-compatible store. Empty: Amazon's."
    )
    save_best: bool = operational(
        True, BUILT_IN, description="Also save whenever a validation gives the lowest loss so far."
    )
    validate_every: int = operational(
        0, BUILT_IN, ge=0, description="Steps between validations. 0: the recipe's."
    )
    validation_batches: int = operational(
        0,
        BUILT_IN,
        ge=0,
        description="Batches in a validation, of the recipe's size and not the run's. 0: the recipe's.",
    )
    hang_timeout: Annotated[HangTimeout, FirstDefault(600.0)] = operational(
        "auto", ALL, description="A job with no step for this long is hung. auto: by the measured step time."
    )
    startup_timeout: Duration = operational(
        1800, ALL, gt=0, description="The allowance to start, load and compile."
    )
    save_timeout: Duration = operational(
        0, ALL, description="The allowance to save. 0: three times `hang_timeout`."
    )
    max_skips: int = operational(
        0, BUILT_IN, ge=0, description="How often batches may be skipped when a bad step recurs."
    )
    on_spike: Literal["notify", "roll_back"] = operational(
        "notify",
        BUILT_IN,
        description="What a lasting spike of the loss leads to. roll_back treats it as a NaN.",
    )
    spike_steps: int = operational(50, BUILT_IN, ge=1, description="For how many steps a spike must last.")
    replace_stragglers: bool = operational(
        True, BUILT_IN, description="Move off a slow node when there is a spare and it pays."
    )
    queue_next: bool = operational(
        True, ALL, description="Keep the job that goes on after a time limit in the queue."
    )
    profile: bool = operational(
        False,
        TORCH,
        inherited=False,
        description="Write a profiler trace of two early steps of each attempt.",
    )
    rehearse: bool = operational(
        False,
        BUILT_IN,
        inherited=False,
        description="Only try a few steps, a save and a resume at full scale.",
    )
    wandb: WandbSettings = operational(
        WandbSettings(), BUILT_IN, inherited=False, description="Send metrics to Weights & Biases."
    )

    @property
    def asks_for_snapshots(self) -> bool:
        return self.snapshot_every not in (0, "auto")

    @property
    def sender(self) -> ScriptSettings | TrlSettings:
        """The section whose files go with the job."""
        return self.trl if self.engine == "trl" else self.script

    @property
    def trains_a_reward_model(self) -> bool:
        return self.engine == "trl" and self.trl.method == "reward"

    def allowance(self, phase: str) -> float:
        """How long a job may go without a sign of life in this phase."""
        least = FIXED_HANG_SECONDS if self.hang_timeout == "auto" else self.hang_timeout
        own = {"starting": self.startup_timeout, "saving": self.save_timeout or 3 * least}
        return max(least, own.get(phase, 0))

    def shards(self, data_size: int, tensor_size: int) -> int:
        """Into how many parts the `data_size` data-parallel ranks cut the model's state."""
        within_node = max(1, self.processes_per_node // tensor_size)
        return {"sharded": data_size, "hybrid": within_node}.get(self.data_parallel, 1)
