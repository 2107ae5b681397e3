"""DPO, reward models and GRPO, by TRL's trainers."""

import math
from importlib.resources import files
from typing import Any

import yaml

from blocks.job import JobSpec
from jobs.contract.alignment import answer_tokens, rows_a_record
from jobs.contract.errors import Mistake
from jobs.contract.recipe import LOGITS_AT_ONCE
from jobs.contract.suggest import did_you_mean
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.runtime.work import Packages
from tasks.settings import RunSettings
from tasks.train.engines.base import Engine, TrainingPlan
from tasks.train.engines.torch import GPU_VARIABLES

_NOT_TAKEN = (
    *("resume_from", "max_tokens", "rehearse", "document_masking", "z_loss", "aux_loss"),
    *("tensor_parallel", "pipeline_parallel", "context_parallel"),
)
_VALUES_NOT_TAKEN = {"precision": "fp8", "activation_checkpointing": "selective", "data_parallel": "hybrid"}
_FREE_OPTIONS = ("activation_offloading", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode")
"""They change nothing that is learnt."""


def trl_options() -> dict[str, Any]:
    """Those that each method passes on, and under `ours` those that a setting decides."""
    return dict(yaml.safe_load(files("data").joinpath("trl_options.yaml").read_text("utf-8")))


class Trl(Engine):
    family = "trl"
    takes_chats = takes_files = always_reads_base = True
    counts_tokens = False

    def packages(self, settings: TrainSettings) -> Packages:
        extras = {"trl": "trl"} | ({"lora": "peft"} if settings.lora.rank else {})
        return Packages(("torch", "model", "training", "chat"), extras)

    def identity(self, values: dict[str, Any], run_file: RunSettings) -> dict[str, Any]:
        options = {key: value for key, value in run_file.train.overrides.items() if key not in _FREE_OPTIONS}
        return values | {"overrides": options}

    def describe_rows(self, settings: TrainSettings) -> str:
        answers = rows_a_record(settings.trl.method, settings.overrides)
        return f"prompts with {answers} answers each, in a context of" if answers > 1 else "pairs of up to"

    def check_settings(self, settings: TrainSettings) -> None:
        trl = settings.trl
        for name in _NOT_TAKEN:
            if (value := getattr(settings, name)) not in ("auto", "", 0, *[1] * name.endswith("parallel")):
                raise Mistake(f"train.{name} is {value}, and the trl engine doesn't take that. Leave it out.")
        for name, value in _VALUES_NOT_TAKEN.items():
            if getattr(settings, name) == value:
                raise Mistake(f"train.{name} is {value}, and the trl engine doesn't take that. Leave it out.")
        if not settings.init_from:
            raise Mistake("The trl engine aligns a trained model. Name one in train.init_from.")
        if bool(trl.reward) != (trl.method == "grpo"):
            raise Mistake(
                f"train.trl.reward is for method grpo, and train.trl.method is {trl.method}."
                if trl.reward
                else "train.trl.method grpo needs a train.trl.reward, such as rewards.py:correct or answer."
            )
        if trl.method == "grpo" and settings.on_spike == "roll_back":
            raise Mistake("train.on_spike: GRPO's loss stays near 0, so it has no spikes. Leave it out.")
        _check_options(settings)

    def with_batches(self, plan: TrainingPlan) -> TrainingPlan:
        settings, batch = plan.settings, plan.recipe.global_batch_size
        rows = batch * rows_a_record(settings.trl.method, settings.overrides)
        if rows % plan.world_size:
            raise Mistake(
                f"train.global_batch_size ({batch}) must be a multiple of the {plan.world_size} processes."
            )
        own = rows // plan.world_size
        most = min(own, plan.recipe.micro_batch_size)
        return plan.with_recipe(micro_batch_size=next(size for size in range(most, 0, -1) if own % size == 0))

    def check(self, plan: TrainingPlan) -> None:
        settings, recipe = plan.settings, plan.recipe
        if recipe.optimizer.name != "adamw" or recipe.document_masking or recipe.z_loss:
            raise Mistake("The trl engine takes AdamW, and no recipe for pretraining. Leave those out.")
        if settings.data_parallel == "sharded" and not plan.gpus_per_node:
            raise Mistake(
                "train.data_parallel is sharded, and TRL shards only on GPUs: on CPUs it would silently "
                "replicate the model. Leave it out."
            )
        context = recipe.model.context
        if settings.trl.method == "grpo" and answer_tokens(settings.overrides, context) >= context:
            raise Mistake(
                f"train.overrides: max_completion_length leaves the prompt nothing of the {context:,} tokens "
                "of train.model.context."
            )

    def state_bytes(self, plan: TrainingPlan) -> float:
        """In fp32: the weights, and without LoRA their gradients, two moments and the reference model."""
        settings = plan.settings
        copies = 1 if settings.lora.rank else 4 if settings.trains_a_reward_model else 5
        shards = plan.world_size if settings.data_parallel == "sharded" else 1
        return 4 * copies * plan.size.parameters.total / shards

    def loss_bytes(self, plan: TrainingPlan, tokens: float) -> float:
        return 12 * min(tokens * plan.size.shape.vocab_size, LOGITS_AT_ONCE)

    def sequences_a_row(self, settings: TrainSettings) -> int:
        return 1 if settings.trl.method == "grpo" else 2

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        return JobSpec.module("jobs.train.engines.trl.pretrain", task, env=GPU_VARIABLES if task.gpus else {})


def _check_options(settings: TrainSettings) -> None:
    options, method = trl_options(), settings.trl.method
    known = options[method].split()
    ours = {name: owner for owner, names in options["ours"].items() for name in names.split()}
    for name, value in settings.overrides.items():
        if name in ours:
            raise Mistake(f"train.overrides can't change {name}. Set {ours[name]} instead.")
        if name not in known:
            raise Mistake(
                f'train.overrides: "{name}" is no option of TRL\'s {method} that can be passed on.'
                f"{did_you_mean(name, [*known, *ours])}"
            )
        least = {"num_generations": 2, "max_completion_length": 1}.get(name)
        if least and not (type(value) is int and value >= least):
            raise Mistake(
                f"train.overrides: {name} must be a whole number of {least} or more, not {value!r}."
            )
        if name == "beta" and not (type(value) in (int, float) and 0 <= value < math.inf):
            raise Mistake(f"train.overrides: beta must be a number, such as 0.1, and not {value!r}.")
    weights = settings.overrides.get("reward_weights")
    if weights is not None and not (isinstance(weights, list) and len(weights) == len(settings.trl.reward)):
        raise Mistake("train.overrides: reward_weights needs a number for each of train.trl.reward.")


ENGINE = Trl()
