"""NeMo 2: a recipe that NeMo's Lightning trainer runs, in NVIDIA's container."""

from typing import Any

from blocks.job import JobSpec
from jobs.contract.engines import Nemo2Job
from jobs.contract.recipe import ModelShape, padded_vocabulary
from jobs.contract.train import TrainJob
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.shared import (
    ORDERED_KERNELS,
    OURS,
    NvidiaEngine,
    balancing,
    check_gpus,
    check_nemo_model,
    flatten,
    refuse_reserved,
)

_SHAPE = """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups seq_length vocab_size
    normalization layernorm_epsilon gated_linear_unit add_bias_linear position_embedding_type rotary_base
    rotary_percent share_embeddings_and_output_weights init_method_std activation_func"""
_RATES = "lr weight_decay adam_beta1 adam_beta2 adam_eps clip_grad"
_RESERVED = {
    **{f"model.config.{name}": "train.model" for name in _SHAPE.split()},
    **{f"optim.config.{name}": "train.optimizer" for name in _RATES.split()},
    "optim.lr_scheduler": "train.optimizer",
    "data": "data.source, train.global_batch_size or train.micro_batch_size",
    "resume": "train.resume_from",
    "log.ckpt": "train.checkpoint_every",
    "log.wandb": "train.wandb",
    "trainer.num_nodes": "train.nodes",
    "trainer.devices": "train.processes_per_node",
    "trainer.max_steps": "train.max_steps",
    "trainer.max_time": "train.max_time",
    "trainer.val_check_interval": "train.validate_every",
    "trainer.limit_val_batches": "train.validation_batches",
    "trainer.plugins.precision": "train.precision",
    "trainer.strategy.tensor_model_parallel_size": "train.tensor_parallel",
    "trainer.strategy.pipeline_model_parallel_size": "train.pipeline_parallel",
    "trainer.strategy.sequence_parallel": "train.sequence_parallel",
    "trainer.strategy.ckpt_save_optimizer": OURS,
    "trainer.strategy.ckpt_load_optimizer": OURS,
    "trainer.strategy.save_ckpt_format": OURS,
    "trainer.enable_checkpointing": OURS,
}
_GATED = {"gated_linear_unit": True, "add_bias_linear": False, "position_embedding_type": "rope"}
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt": {},
    "gpt_improved": _GATED | {"rotary_percent": 0.5},
    "llama": _GATED | {"normalization": "RMSNorm"},
}
_RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class Nemo2(NvidiaEngine):
    def check(self, plan: TrainingPlan) -> None:
        overrides = flatten(plan.settings.overrides)
        refuse_reserved(overrides, _RESERVED)
        check_nemo_model(plan)
        check_gpus(plan)

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        model = _model(plan.recipe.model, task.vocab_size)
        if plan.settings.activation_checkpointing:
            model |= _RECOMPUTED
        recipe = {"model.config": model, "trainer": _trainer(plan), "optim.config": _optimizer(plan)}
        weight = balancing(plan.settings, "model.config.moe_aux_loss_coeff")
        told = Nemo2Job(**dict(task), assignments=flatten(recipe) | flatten(plan.settings.overrides) | weight)
        return JobSpec.module("jobs.train.engines.nemo.v2", told, env=ORDERED_KERNELS)


def _model(model: ModelShape, vocab_size: int) -> dict[str, Any]:
    return _ARCHITECTURES[model.architecture] | {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "seq_length": model.context,
        "vocab_size": padded_vocabulary(vocab_size),
        "rotary_base": round(model.rotary_base),
        "layernorm_epsilon": model.norm_epsilon,
        "attention_dropout": model.dropout,
        "hidden_dropout": model.dropout if model.architecture == "gpt" else 0.0,
        "init_method_std": model.init_std,
        "share_embeddings_and_output_weights": model.tie_embeddings,
        "bias_activation_fusion": True,
        "bias_dropout_fusion": True,
    }


def _trainer(plan: TrainingPlan) -> dict[str, Any]:
    return {
        "accelerator": "gpu" if plan.gpus_per_node else "cpu",
        "num_nodes": plan.nodes,
        "devices": plan.settings.processes_per_node,
        "max_steps": plan.recipe.max_steps,
        # The job's session validates, saves and shows the progress.
        "limit_val_batches": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "logger": False,
        "strategy": {
            "tensor_model_parallel_size": plan.recipe.tensor_parallel,
            "pipeline_model_parallel_size": plan.recipe.pipeline_parallel,
            "context_parallel_size": 1,
            "sequence_parallel": plan.settings.sequence_parallel,
            "ckpt_async_save": True,
            "ckpt_optim_fully_reshardable": True,
            "ddp.check_for_nan_in_grad": False,
        },
    }


def _optimizer(plan: TrainingPlan) -> dict[str, Any]:
    optimizer = plan.recipe.optimizer
    return {
        "bf16": plan.settings.precision != "fp32",
        "lr": optimizer.lr,
        "weight_decay": optimizer.weight_decay,
        "adam_beta1": optimizer.beta1,
        "adam_beta2": optimizer.beta2,
        "adam_eps": optimizer.epsilon,
        "clip_grad": optimizer.clip,
    }


ENGINE = Nemo2()
