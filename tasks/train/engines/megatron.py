"""Megatron Core's training loop, from the megatron-core wheel."""

from typing import Any

from blocks.job import JobSpec
from jobs.contract.engines import MegatronJob
from jobs.contract.recipe import ModelShape, padded_vocabulary
from jobs.contract.train import TrainJob
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.shared import (
    ORDERED_KERNELS,
    OURS,
    NvidiaEngine,
    balancing,
    check_gpus,
    lowest_rate,
    refuse_reserved,
)

_DECIDED_BY = {
    "train.model": """num-layers hidden-size ffn-hidden-size num-attention-heads group-query-attention
        num-query-groups seq-length max-position-embeddings position-embedding-type rotary-base rotary-percent
        normalization norm-epsilon swiglu disable-bias-linear untie-embeddings-and-output-weights
        init-method-std vocab-size padded-vocab-size make-vocab-size-divisible-by""",
    "train.optimizer": """lr min-lr lr-decay-style lr-decay-iters lr-decay-samples lr-warmup-iters
        lr-warmup-samples lr-warmup-fraction decoupled-lr weight-decay start-weight-decay end-weight-decay
        adam-beta1 adam-beta2 adam-eps clip-grad""",
    "train.global_batch_size": "global-batch-size rampup-batch-size step-batch-size-schedule",
    "train.micro_batch_size": "micro-batch-size",
    "train.tensor_parallel": "tensor-model-parallel-size",
    "train.pipeline_parallel": "pipeline-model-parallel-size",
    "train.sequence_parallel": "sequence-parallel",
    "train.precision": "bf16 fp16",
    "train.seed": "seed",
    "train.max_steps": "train-iters train-samples exit-interval",
    "train.max_time": "exit-duration-in-mins",
    "train.checkpoint_every": "save-interval non-persistent-save-interval",
    "train.validate_every": "eval-interval eval-iters",
    "train.resume_from": "load pretrained-checkpoint finetune ckpt-step",
    "train.split": "split",
    "data.source": "data-path train-data-path valid-data-path test-data-path mock-data",
    "data.tokenizer": "tokenizer-type tokenizer-model",
    OURS: """save async-save ckpt-format no-save-optim no-load-optim dataloader-type eod-mask-loss
        reset-position-ids reset-attention-mask exit-signal-handler yaml-cfg""",
}
_RESERVED = {flag: setting for setting, flags in _DECIDED_BY.items() for flag in flags.split()}
_GATED = {"swiglu": True, "disable-bias-linear": True, "position-embedding-type": "rope"}
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt": {"position-embedding-type": "learned_absolute"},
    "gpt_improved": _GATED | {"rotary-percent": 0.5},
    "llama": _GATED | {"normalization": "RMSNorm"},
}
# The job's session feeds the data, validates, checks the loss and decides when to save.
_LEFT_TO_THE_SESSION = {
    "mock-data": True,
    "tokenizer-type": "NullTokenizer",
    "no-save-tokenizer-assets": True,
    "no-create-attention-mask-in-dataloader": True,
    "eval-iters": 0,
    "rerun-mode": "disabled",
    "no-check-for-nan-in-loss-and-grad": True,
    "override-opt-param-scheduler": True,
    "no-one-logger": True,
}
_RECOMPUTED = {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}


class Megatron(NvidiaEngine):
    def check(self, plan: TrainingPlan) -> None:
        overrides = _overrides(plan)
        refuse_reserved(overrides, _RESERVED)
        check_gpus(plan)

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        flags = (
            _model(plan.recipe.model, task.vocab_size)
            | _training(plan)
            | _layout(plan)
            | _LEFT_TO_THE_SESSION
        )
        weight = balancing(plan.settings, "moe-aux-loss-coeff")
        told = MegatronJob(**dict(task), flags=flags | _overrides(plan) | weight)
        return JobSpec.module("jobs.train.engines.megatron.pretrain", told, env=ORDERED_KERNELS)


def _overrides(plan: TrainingPlan) -> dict[str, Any]:
    return {key.lstrip("-").replace("_", "-"): value for key, value in plan.settings.overrides.items()}


def _model(model: ModelShape, vocab_size: int) -> dict[str, Any]:
    is_gpt = model.architecture == "gpt"
    return _ARCHITECTURES[model.architecture] | {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.ffn,
        "num-attention-heads": model.heads,
        "group-query-attention": model.kv_heads != model.heads,
        "num-query-groups": model.kv_heads,
        "seq-length": model.context,
        "max-position-embeddings": model.context,
        "rotary-base": None if is_gpt else round(model.rotary_base),
        "norm-epsilon": model.norm_epsilon,
        "attention-dropout": model.dropout,
        "hidden-dropout": model.dropout if is_gpt else 0,
        "init-method-std": model.init_std,
        "untie-embeddings-and-output-weights": not model.tie_embeddings,
        "vocab-size": vocab_size,
        # Megatron's own padding grows with tensor parallelism, and would tie a checkpoint to its layout.
        "padded-vocab-size": padded_vocabulary(vocab_size),
        "make-vocab-size-divisible-by": 1,
    }


def _training(plan: TrainingPlan) -> dict[str, Any]:
    recipe, optimizer, precision = plan.recipe, plan.recipe.optimizer, plan.settings.precision
    fp8 = {"fp8-format": "hybrid", "fp8-amax-history-len": 1024, "fp8-amax-compute-algo": "max"}
    return {
        "train-iters": recipe.max_steps,
        "global-batch-size": recipe.global_batch_size,
        "micro-batch-size": recipe.micro_batch_size,
        "seed": plan.settings.seed or 2**31,  # Megatron takes no seed of 0.
        "bf16": precision != "fp32",
        **(fp8 if precision == "fp8" else {}),
        "lr": optimizer.lr,
        "min-lr": lowest_rate(plan),
        "lr-decay-style": "cosine",
        "lr-warmup-iters": optimizer.warmup_steps,
        "lr-decay-iters": max(optimizer.decay_steps, optimizer.warmup_steps + 1),
        "weight-decay": optimizer.weight_decay,
        "adam-beta1": optimizer.beta1,
        "adam-beta2": optimizer.beta2,
        "adam-eps": optimizer.epsilon,
        "clip-grad": optimizer.clip,
    }


def _layout(plan: TrainingPlan) -> dict[str, Any]:
    settings, recipe = plan.settings, plan.recipe
    return {
        "tensor-model-parallel-size": recipe.tensor_parallel,
        "pipeline-model-parallel-size": recipe.pipeline_parallel,
        "sequence-parallel": settings.sequence_parallel,
        "use-distributed-optimizer": True,
        "overlap-grad-reduce": True,
        "overlap-param-gather": True,
        **(_RECOMPUTED if settings.activation_checkpointing else {}),
        "ckpt-format": "torch_dist",
        "dist-ckpt-optim-fully-reshardable": True,
        # Longer than the watchdog's allowances, which say more about a hang than a timeout does.
        "distributed-timeout-minutes": round(max(map(settings.allowance, ("starting", "saving"))) / 30) + 1,
    }


ENGINE = Megatron()
