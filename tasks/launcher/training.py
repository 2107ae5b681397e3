"""The `train` section that stands for a launcher's `training` group."""

from typing import Any

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.launcher.conf import Conf
from tasks.recipes.files import recipe_names
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.nemo1_config import RESERVED, START, hydra_config
from tasks.train.engines.shared import OURS, owner_of
from tasks.train.recipes import resolve_recipe

_SAME_SCRIPT = "gpt3 llama baichuan2 chatglm falcon grok mistral mixtral nemotron qwen2 starcoder2"
_NEAREST_RECIPE = {"gpt": "gpt3/5b", "gpt_improved": "gpt3/7b_improved", "llama": "llama3/8b"}
_MODEL = "training.model"
_MANAGER = "training.exp_manager"
_SAVING = f"{_MANAGER}.checkpoint_callback_params"


def train_section(conf: Conf, weights: list[float]) -> dict[str, Any]:
    """All but the overrides."""
    choice = conf.choices.get("training") or ""
    if choice.partition("/")[0] not in _SAME_SCRIPT.split():
        raise Mistake(
            f"training is {choice or 'not chosen'}, and only these can be imported: {_SAME_SCRIPT}."
        )
    model = _model(conf)
    steps = conf.number("training.trainer.max_steps")
    validate_every = _count(conf, "training.trainer.val_check_interval")
    return {
        "engine": "nemo1",
        "recipe": choice if choice in recipe_names() else _NEAREST_RECIPE[model["architecture"]],
        "nodes": conf.take("training.trainer.num_nodes"),
        "processes_per_node": conf.take("training.trainer.devices"),
        "max_steps": steps,
        "max_time": str(conf.take("training.trainer.max_time", "")),
        "model": model,
        "optimizer": _optimizer(conf, steps),
        "global_batch_size": conf.take(f"{_MODEL}.global_batch_size"),
        "micro_batch_size": conf.take(f"{_MODEL}.micro_batch_size"),
        "tensor_parallel": conf.take(f"{_MODEL}.tensor_model_parallel_size", 1),
        "pipeline_parallel": conf.take(f"{_MODEL}.pipeline_model_parallel_size", 1),
        "sequence_parallel": _sequence_parallel(conf),
        "activation_checkpointing": False,
        "precision": _precision(conf),
        "seed": conf.take(f"{_MODEL}.seed", 1234),
        "split": _split(conf),
        "weights": weights,
        "validate_every": validate_every,
        "validation_batches": _count(conf, "training.trainer.limit_val_batches"),
        "checkpoint_every": conf.take(f"{_SAVING}.every_n_train_steps", validate_every),
        "wandb": _wandb(conf),
    }


def overrides(conf: Conf, settings: TrainSettings, gpus_per_node: int) -> dict[str, Any]:
    """What makes the config that we write from `settings` the same as the launcher's."""
    # Unchecked, so that a size which the run will be refused for can still be fixed in the imported file.
    plan = TrainingPlan(
        settings, resolve_recipe(settings), settings.nodes, gpus_per_node, engine_named(settings.engine)
    )
    no_data = Corpus(
        fingerprint="",
        prefixes=[],
        shard_tokens=[],
        documents=0,
        tokens=0,
        tokenizer_dir="",
        vocab_size=0,
        eod_id=0,
    )
    ours = hydra_config(plan, TrainJob(folder="", recipe=plan.recipe, corpus=no_data))
    theirs = {key: value for key, value in conf.section("training").items() if not key.startswith("run.")}
    _explain_differences(conf)
    found = {}
    for key, value in theirs.items():
        if (owner := owner_of(key, RESERVED)) is not None:
            _account_for(conf, key, ours.get(key), owner)
        elif not key.startswith("hydra."):
            conf.skip(f"training.{key}")
            if ours.get(key) != value and key != START:
                found[key] = value
    absent = (key for key in ours if key not in theirs and key != START and owner_of(key, RESERVED) is None)
    return _start(conf) | found | {f"~{key}": True for key in absent if ours[key] is not None}


def _account_for(conf: Conf, key: str, ours: Any, owner: str) -> None:
    """A key that no override may change is listed, unless it was taken or we agree with it."""
    name, theirs = f"training.{key}", conf.values[f"training.{key}"]
    if theirs == ours or not (theirs or ours):
        conf.skip(name)
    elif conf.is_unused(name):
        conf.leave_out(name, "Runs save and resume in their own way." if owner == OURS else f"See {owner}.")


def _explain_differences(conf: Conf) -> None:
    for key in ("hydra", "run.dependency", "exp_manager.name", "exp_manager.resume_if_exists"):
        conf.skip(f"training.{key}")
    for key in (
        f"{_MANAGER}.resume_ignore_no_checkpoint",
        f"{_MANAGER}.explicit_log_dir",
        f"{_SAVING}.filename",
    ):
        conf.skip(key)
    conf.leave_out(
        "training.run.results_dir",
        f"Checkpoints there aren't resumed by themselves. To go on from one, add the override {START}.",
    )
    conf.leave_out_if_set(
        f"{_SAVING}.save_top_k", "The newest train.keep_checkpoints are kept, and the best."
    )
    conf.leave_out_if_set(f"{_MODEL}.data.index_mapping_dir", "The index is kept in the run's folder.")
    conf.leave_out_if_set(
        f"{_MODEL}.fsdp", "Its checkpoints can't be resumed here. Training is without FSDP."
    )
    conf.leave_out_if_set(f"{_MODEL}.nsys_profile.enabled", "The job isn't started under nsys.")
    conf.leave_out_if_set(
        f"{_MODEL}.rampup_batch_size", "The batch ramps up, but the number of nodes doesn't."
    )


def _start(conf: Conf) -> dict[str, str]:
    keys = (f"training.{START}", f"{_MODEL}.resume_from_checkpoint", f"{_MODEL}.restore_from_ckpt")
    paths = [path for key in keys if (path := conf.take(key, ""))]
    return {START: paths[0]} if paths else {}


def _model(conf: Conf) -> dict[str, Any]:
    given = conf.section(_MODEL)
    heads = conf.take(f"{_MODEL}.num_attention_heads")
    kv_heads = conf.take(f"{_MODEL}.num_query_groups", heads)
    # The nearest of ours that can have these sizes. Overrides make up the rest.
    architecture = "gpt"
    if str(given.get("activation")).endswith("glu") or kv_heads != heads:
        architecture = "llama" if str(given.get("normalization")).lower() == "rmsnorm" else "gpt_improved"
    return {
        "architecture": architecture,
        "layers": conf.take(f"{_MODEL}.num_layers"),
        "hidden": conf.take(f"{_MODEL}.hidden_size"),
        "heads": heads,
        "kv_heads": kv_heads,
        "ffn": conf.take(f"{_MODEL}.ffn_hidden_size", 0),
        "context": conf.take(f"{_MODEL}.data.seq_length", 0) or conf.take(f"{_MODEL}.encoder_seq_length"),
        "dropout": conf.take(f"{_MODEL}.attention_dropout", 0.1),
        "init_std": conf.take(f"{_MODEL}.init_method_std", 0.02),
        "rotary_base": conf.take(f"{_MODEL}.rotary_base", 10000),
        "norm_epsilon": conf.take(f"{_MODEL}.layernorm_epsilon", 1e-5),
        "tie_embeddings": conf.take(f"{_MODEL}.share_embeddings_and_output_weights", True),
    }


def _optimizer(conf: Conf, steps: int) -> dict[str, Any]:
    optim = f"{_MODEL}.optim"
    rate = conf.number(f"{optim}.lr")
    betas = conf.take(f"{optim}.betas", [0.9, 0.999])
    if not isinstance(betas, list) or len(betas) != 2:
        raise Mistake(f"{optim}.betas is {betas!r} in the launcher's config, and must be two numbers.")
    warmup = round(conf.number(f"{optim}.sched.warmup_steps", 0))
    if warmup > steps:
        conf.leave_out(
            f"{optim}.sched.warmup_steps", "It outlasts the run, so it is now a tenth of max_steps."
        )
        warmup = steps // 10
    decay = conf.number(f"{optim}.sched.max_steps", steps) - conf.number(f"{optim}.sched.constant_steps", 0)
    if decay < 1:
        reason = "It leaves no step for the decay, which now lasts until max_steps."
        conf.leave_out(f"{optim}.sched.constant_steps", reason)
    return {
        "lr": rate,
        "min_lr_ratio": float(f"{conf.number(f'{optim}.sched.min_lr', 0) / (rate or 1):.14g}"),
        "warmup_steps": warmup,
        "decay_steps": max(decay, 0),
        "weight_decay": conf.take(f"{optim}.weight_decay", 0),
        "beta1": betas[0],
        "beta2": betas[1],
        "clip": conf.take("training.trainer.gradient_clip_val", 0),
    }


def _count(conf: Conf, key: str) -> int | None:
    """Lightning reads a fraction as a share of the data set."""
    value = conf.take(key, None)
    if value is None or (isinstance(value, int) and value > 0):
        return value
    conf.leave_out(key, "It must be a whole number above 0. The recipe's is used.")
    return None


def _sequence_parallel(conf: Conf) -> bool:
    """NeMo switches it off where there is nothing to split across."""
    wanted = conf.take(f"{_MODEL}.sequence_parallel", False)
    return bool(wanted and conf.number(f"{_MODEL}.tensor_model_parallel_size", 1) > 1)


def _precision(conf: Conf) -> str:
    if not str(conf.take("training.trainer.precision", "")).startswith("bf16"):
        conf.leave_out("training.trainer.precision", "Training is in bf16.")
    return "fp8" if conf.take(f"{_MODEL}.fp8", False) else "bf16"


def _split(conf: Conf) -> str:
    shares = str(conf.take(f"{_MODEL}.data.splits_string", "")).replace("/", ",").split(",")
    return ",".join([*shares, "0"][:3]) if shares[0] else ""


def _wandb(conf: Conf) -> dict[str, str]:
    key_file = conf.take("wandb_api_key_file", "")
    options = f"{_MANAGER}.wandb_logger_kwargs"
    if not conf.take(f"{_MANAGER}.create_wandb_logger", False):
        conf.skip(options)
        return {}
    return {
        "project": conf.take(f"{options}.project"),
        "entity": conf.take(f"{options}.entity", ""),
        "api_key": key_file and f"file:{key_file}",
    }
