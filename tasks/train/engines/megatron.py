"""Megatron Core's training loop, from the megatron-core wheel."""

import math
from typing import Any

from blocks.job import JobSpec
from jobs.contract.engines import MegatronJob
from jobs.contract.errors import Mistake
from jobs.contract.optimizers import MUON_UPDATE_RMS, Optimizer
from jobs.contract.train import TrainJob
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.megatron_model import model_flags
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
    family = "megatron"

    expert_parallel = True

    def with_batches(self, plan: TrainingPlan) -> TrainingPlan:
        """Transformer Engine keeps documents apart in one row. A recipe's experts fit the GPUs at hand."""
        recipe = plan.recipe
        if recipe.document_masking and plan.gpus_per_node:
            if plan.settings.micro_batch_size > 1:
                raise Mistake("With document masking, Megatron takes a train.micro_batch_size of 1.")
            plan = plan.with_recipe(micro_batch_size=1)
        if not plan.settings.expert_parallel:
            plan = plan.with_recipe(
                expert_parallel=math.gcd(
                    recipe.expert_parallel, recipe.model.experts, _room_for_experts(plan)
                )
            )
        elif recipe.model.experts:
            # Before the memory is judged, for which more nodes would be the wrong advice.
            _check_experts(plan, recipe.model.experts)
        return super().with_batches(plan)

    def check(self, plan: TrainingPlan) -> None:
        overrides, recipe = _overrides(plan), plan.recipe
        flags = model_flags(recipe.model, recipe.model.vocab_size)
        refuse_reserved(overrides, _RESERVED | _reserved_where_set(plan, flags))
        check_gpus(plan)
        _optimizer(recipe.optimizer)
        _check_experts(plan, flags.get("num-experts") or overrides.get("num-experts", 0))
        if recipe.document_masking and plan.context_parallel > 1:
            raise Mistake(
                "Megatron takes either document masking or context parallelism. "
                "Set train.document_masking to false, or train.engine to torch."
            )

    def job(self, plan: TrainingPlan, task: TrainJob) -> JobSpec:
        flags = model_flags(plan.recipe.model, task.vocab_size) | _training(plan) | _layout(plan)
        if (rows := flags["padded-vocab-size"]) % plan.recipe.tensor_parallel:
            raise Mistake(
                f"train.tensor_parallel must divide the {rows:,} tokens of train.init_from's model."
            )
        weight = balancing(plan.settings, "moe-aux-loss-coeff", has_experts="num-experts" in flags)
        told = MegatronJob(**dict(task), flags=flags | _LEFT_TO_THE_SESSION | _overrides(plan) | weight)
        return JobSpec.module("jobs.train.engines.megatron.pretrain", told, env=ORDERED_KERNELS)


def _room_for_experts(plan: TrainingPlan) -> int:
    return plan.world_size // (plan.recipe.tensor_parallel * plan.recipe.pipeline_parallel)


def _check_experts(plan: TrainingPlan, experts: int) -> None:
    if (size := plan.recipe.expert_parallel) == 1:
        return
    if not experts:
        raise Mistake("train.expert_parallel needs a model with experts. See train.model.experts.")
    if experts % size or _room_for_experts(plan) % size:
        raise Mistake(
            f"train.expert_parallel ({size}) must divide both the {experts} experts and the "
            f"{_room_for_experts(plan)} processes that tensor and pipeline parallelism leave."
        )


def _reserved_where_set(plan: TrainingPlan, model: dict[str, Any]) -> dict[str, str]:
    """Flags that overrides may give, unless one of our settings has given them."""
    recipe = plan.recipe
    of_model = ("num-experts", "moe-router-topk", "moe-ffn-hidden-size", "qk-layernorm", "kv-channels")
    given = {
        "context-parallel-size": recipe.context_parallel > 1 and "train.context_parallel",
        "expert-model-parallel-size": recipe.expert_parallel > 1 and "train.expert_parallel",
        "optimizer": recipe.optimizer.name != "adamw" and "train.optimizer.name",
        "moe-router-pre-softmax": "num-experts" in model and "train.model",
        **{flag: model.get(flag) and "train.model" for flag in of_model},
    }
    return {flag: setting for flag, setting in given.items() if setting}


def _overrides(plan: TrainingPlan) -> dict[str, Any]:
    return {key.lstrip("-").replace("_", "-"): value for key, value in plan.settings.overrides.items()}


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
        **_optimizer(optimizer),
    }


def _optimizer(optimizer: Optimizer) -> dict[str, Any]:
    """Megatron's Muon is set to the torch engine's, but it orthogonalizes a gate and its partner together."""
    if optimizer.name == "adamw":
        return {}
    if optimizer.kind.name != "muon":
        raise Mistake(f"train.optimizer.name: Megatron has no {optimizer.name}. Set train.engine to torch.")
    return {
        "optimizer": "muon",
        "muon-momentum": optimizer.momentum,
        "muon-nesterov": True,
        "muon-scale-mode": "spectral",
        "muon-extra-scale-factor": MUON_UPDATE_RMS,
        # Of its modes, this one gives the same update in every layout.
        "muon-tp-mode": "duplicated",
    }


def _layout(plan: TrainingPlan) -> dict[str, Any]:
    settings, recipe = plan.settings, plan.recipe
    # Megatron can shard Muon's state only beside weights in bf16.
    is_sharded = recipe.optimizer.name == "adamw" or settings.precision != "fp32"
    return {
        "tensor-model-parallel-size": recipe.tensor_parallel,
        "pipeline-model-parallel-size": recipe.pipeline_parallel,
        "context-parallel-size": recipe.context_parallel,
        "expert-model-parallel-size": recipe.expert_parallel,
        "sequence-parallel": settings.sequence_parallel,
        "use-distributed-optimizer": is_sharded,
        "overlap-grad-reduce": True,
        "overlap-param-gather": is_sharded,
        **(_RECOMPUTED if settings.activation_checkpointing else {}),
        "ckpt-format": "torch_dist",
        "dist-ckpt-optim-fully-reshardable": True,
        # Longer than the watchdog's allowances, which say more about a hang than a timeout does.
        "distributed-timeout-minutes": round(max(map(settings.allowance, ("starting", "saving"))) / 30) + 1,
    }


ENGINE = Megatron()
