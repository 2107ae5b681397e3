"""A TRL trainer for a job, on records that are tokenized and ordered already."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset

from jobs.contract.alignment import Method, answer_tokens, rows_a_record
from jobs.contract.errors import Mistake
from jobs.contract.train import TrainJob
from jobs.train.engines.trl.rewards import Reward, Row
from jobs.train.engines.trl.start import tokenizer_of
from jobs.train.world import World

_NAMES = {"dpo": "DPO", "reward": "Reward", "grpo": "GRPO"}
_BETA_FOR_CHECKS, _BETA_FOR_MODELS = 0.001, 0.04
"""DeepSeek's weights of the divergence. A learnt reward can be gamed, so the model must stay nearer."""


class Rows(torch.utils.data.Dataset):
    """Records by number, each as its method's trainer takes it."""

    def __init__(self, method: Method, count: int, record: Callable[[int], Row]) -> None:
        self._method, self._count, self._record = method, count, record

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Row:
        record = self._record(number)
        if self._method == "grpo":
            return {"prompt": record["prompt"], "record": record}
        if self._method == "dpo":
            return record
        return {name: record["prompt_ids"] + record[name] for name in ("chosen_ids", "rejected_ids")}


def build_trainer(job: TrainJob, world: World, start: Path, rewards: list[Reward]) -> Any:
    """Its `train_dataset` and `eval_dataset` are yet to be set."""
    settings, name = job.settings, _NAMES[job.settings.trl.method]
    own = type(name, (getattr(trl, f"{name}Trainer"),), {"_prepare_dataset": lambda self, rows, *more: rows})
    try:
        arguments = getattr(trl, f"{name}Config")(**_arguments(job, world, start) | settings.overrides)
        trainer = own(
            model=str(start),
            args=arguments,
            train_dataset=Dataset.from_list([{"prompt": "", "chosen": "", "rejected": ""}]),
            processing_class=tokenizer_of(job.corpus),
            peft_config=_adapters(job),
            **({"reward_funcs": rewards} if rewards else {}),
        )
    except (ValueError, TypeError, NotImplementedError) as error:
        raise Mistake(f"TRL {trl.__version__} refuses these settings: {error}") from error
    if settings.trains_a_reward_model:
        trainer.model.score.requires_grad_(True)
    return trainer


def _arguments(job: TrainJob, world: World, start: Path) -> dict[str, Any]:
    settings, recipe, optimizer = job.settings, job.recipe, job.recipe.optimizer
    answers = rows_a_record(settings.trl.method, settings.overrides)
    arguments = {
        "output_dir": str(Path.cwd()),
        "model_init_kwargs": {"dtype": torch.float32, "device_map": None},
        "use_cpu": not job.gpus,
        "bf16": settings.precision == "bf16",
        "gradient_checkpointing": bool(settings.activation_checkpointing),
        "seed": settings.seed,
        "max_steps": recipe.max_steps,
        "per_device_train_batch_size": recipe.micro_batch_size,
        "per_device_eval_batch_size": answers * max(1, recipe.micro_batch_size // answers),
        "gradient_accumulation_steps": recipe.global_batch_size
        * answers
        // (recipe.micro_batch_size * world.size),
        "optim": "adamw_torch_fused" if job.gpus else "adamw_torch",
        "lr_scheduler_type": "constant",
        "weight_decay": optimizer.weight_decay,
        "adam_beta1": optimizer.beta1,
        "adam_beta2": optimizer.beta2,
        "adam_epsilon": optimizer.epsilon,
        "max_grad_norm": optimizer.clip,
        "ddp_find_unused_parameters": bool(job.recipe.model.experts),
        "remove_unused_columns": False,
        "dataloader_pin_memory": job.gpus,
        "save_strategy": "no",
        "logging_steps": 1,
        # It would otherwise report the mean of the last losses in place of a NaN.
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": "none",
        **({"fsdp": True, "fsdp_config": {"version": 2}} if settings.data_parallel == "sharded" else {}),
    }
    if settings.trl.method != "grpo":
        return arguments | {"max_length": None, "train_sampling_strategy": "sequential"}
    return arguments | {
        "shuffle_dataset": False,
        "num_generations": answers,
        "max_completion_length": answer_tokens(settings.overrides, recipe.model.context),
        "beta": _BETA_FOR_MODELS if job.reward_models else _BETA_FOR_CHECKS,
        "use_vllm": job.gpus and find_spec("vllm") is not None,
        "vllm_max_model_length": recipe.model.context,
    }


def _adapters(job: TrainJob) -> Any:
    if not (lora := job.settings.lora).rank:
        return None
    import peft

    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        exclude_modules=["score"] if job.settings.trains_a_reward_model else None,
    )
