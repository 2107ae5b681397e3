"""The Hydra config that NeMo 1's training script takes, written from a recipe."""

from typing import Any

from jobs.contract.data import Corpus
from jobs.contract.engines import NEMO1_RESULTS, NEMO1_RESUME
from jobs.contract.errors import Mistake
from jobs.contract.recipe import ModelShape, padded_vocabulary
from jobs.contract.train import TrainJob
from tasks.train.engines.base import TrainingPlan
from tasks.train.engines.shared import OURS, flatten, lowest_rate

NEMO_DIR = "nemo_dir"
"""An override that says where the container has NeMo's source."""
START = "exp_manager.resume_from_checkpoint"
"""An override that names a checkpoint of NeMo's own making. It counts until the run has one of its own."""
GPT2_VOCABULARY = 50257

RESERVED = {
    "trainer.num_nodes": "train.nodes",
    "trainer.devices": "train.processes_per_node",
    "trainer.precision": "train.precision",
    "trainer.max_steps": "train.max_steps",
    "trainer.max_time": "train.max_time",
    "trainer.val_check_interval": "train.validate_every",
    "trainer.limit_val_batches": "train.validation_batches",
    "trainer.gradient_clip_val": "train.optimizer.clip",
    "trainer.enable_progress_bar": OURS,
    "exp_manager.explicit_log_dir": OURS,
    "exp_manager.exp_dir": OURS,
    "exp_manager.name": OURS,
    "exp_manager.resume_if_exists": OURS,
    "exp_manager.resume_ignore_no_checkpoint": OURS,
    "exp_manager.create_checkpoint_callback": OURS,
    "exp_manager.create_preemption_callback": OURS,
    "exp_manager.create_fault_tolerance_callback": "train.hang_timeout",
    "exp_manager.fault_tolerance": "train.hang_timeout",
    "exp_manager.create_wandb_logger": "train.wandb",
    "exp_manager.wandb_logger_kwargs": "train.wandb",
    "exp_manager.checkpoint_callback_params.dirpath": OURS,
    "exp_manager.checkpoint_callback_params.filename": OURS,
    "exp_manager.checkpoint_callback_params.save_last": OURS,
    "exp_manager.checkpoint_callback_params.save_top_k": "train.keep_checkpoints",
    "exp_manager.checkpoint_callback_params.every_n_train_steps": "train.checkpoint_every",
    "exp_manager.checkpoint_callback_params.model_parallel_size": OURS,
    "model.mcore_gpt": OURS,
    "model.fsdp": OURS,
    "model.fp8": "train.precision",
    "model.seed": "train.seed",
    "model.resume_from_checkpoint": f"the override {START}",
    "model.restore_from_ckpt": f"the override {START}",
    "model.micro_batch_size": "train.micro_batch_size",
    "model.global_batch_size": "train.global_batch_size",
    "model.tensor_model_parallel_size": "train.tensor_parallel",
    "model.pipeline_model_parallel_size": "train.pipeline_parallel",
    "model.sequence_parallel": "train.sequence_parallel",
    "model.num_layers": "train.model.layers",
    "model.hidden_size": "train.model.hidden",
    "model.ffn_hidden_size": "train.model.ffn",
    "model.num_attention_heads": "train.model.heads",
    "model.num_query_groups": "train.model.kv_heads",
    "model.encoder_seq_length": "train.model.context",
    "model.init_method_std": "train.model.init_std",
    "model.tokenizer": "data.tokenizer",
    "model.optim.lr": "train.optimizer.lr",
    "model.optim.weight_decay": "train.optimizer.weight_decay",
    "model.optim.betas": "train.optimizer.beta1 and beta2",
    "model.optim.sched.warmup_steps": "train.optimizer.warmup_steps",
    "model.optim.sched.constant_steps": "train.optimizer.decay_steps",
    "model.optim.sched.max_steps": "train.optimizer.decay_steps",
    "model.optim.sched.min_lr": "train.optimizer.min_lr_ratio",
    "model.data.data_impl": "data.source",
    "model.data.data_prefix": "data.source",
    "model.data.splits_string": "train.split",
    "model.data.seq_length": "train.model.context",
    "model.data.index_mapping_dir": OURS,
}

_ON = """mcore_gpt transformer_engine megatron_amp_O2 pre_process post_process persist_layer_norm
    apply_query_key_layer_scaling gradient_as_bucket_view grad_div_ar_fusion masked_softmax_fusion
    batch_p2p_comm fp8_hybrid fp8_wgrad"""
_OFF = """fsdp fp8_e4m3 ub_tp_comm_overlap overlap_p2p_comm sharp sync_batch_comm use_cpu_initialization
    onnx_safe fp32_residual_connection fp16_lm_cross_entropy"""
_UNSET = """rampup_batch_size virtual_pipeline_model_parallel_size kv_channels resume_from_checkpoint
    activations_checkpoint_granularity activations_checkpoint_method activations_checkpoint_num_layers
    activations_checkpoint_layers_per_pipeline num_micro_batches_with_partial_activation_checkpoints"""
_FIXED = {
    **dict.fromkeys(_ON.split(), True),
    **dict.fromkeys(_OFF.split(), False),
    **dict.fromkeys(_UNSET.split()),
    "context_parallel_size": 1,
    "make_vocab_size_divisible_by": 128,
    "grad_allreduce_chunk_size_mb": 125,
    "native_amp_init_scale": 2**32,
    "native_amp_growth_interval": 1000,
    "hysteresis": 2,
    "fp8_margin": 0,
    "fp8_interval": 1,
    "fp8_amax_history_len": 1024,
    "fp8_amax_compute_algo": "max",
    "apex_transformer_log_level": 30,
}
_GATED = {"activation": "fast-swiglu", "bias": False, "position_embedding_type": "rope"}
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt": {},
    "gpt_improved": _GATED | {"normalization": "layernorm1p", "rotary_percentage": 0.5},
    "llama": _GATED | {"normalization": "rmsnorm", "rotary_percentage": 1.0, "apply_rope_fusion": True},
}
_FUSIONS = ("gradient_accumulation_fusion", "bias_activation_fusion", "bias_dropout_add_fusion")


def hydra_config(plan: TrainingPlan, task: TrainJob) -> dict[str, Any]:
    """The config by dotted keys, with the run's overrides. As in Hydra, `~KEY` removes a key."""
    sections = {"trainer": _trainer(plan), "exp_manager": _manager(plan, task), "model": _model(plan, task)}
    config = flatten(sections)
    for key, value in flatten(plan.settings.overrides).items():
        name = key.removeprefix("~")
        if name in (NEMO_DIR, START):
            continue
        for other in [other for other in config if _overlap(name, other)]:
            del config[other]
        if key == name:
            config[name] = value
    return config


def nested(config: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in config.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def vocabulary_folder(task: TrainJob) -> str:
    """GPT-2's tokenizer goes to NeMo as its two original files, which a .nemo file then holds too."""
    corpus = task.corpus
    is_gpt2 = corpus.tokenizer_dir and (corpus.vocab_size, corpus.eod_id + 1) == (GPT2_VOCABULARY,) * 2
    return f"{task.folder}/nemo1/bpe" if is_gpt2 else ""


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _literal(text: str) -> str:
    return text.replace("${", "\\${")


def _trainer(plan: TrainingPlan) -> dict[str, Any]:
    recipe = plan.recipe
    return {
        "num_nodes": plan.nodes,
        "devices": plan.settings.processes_per_node,
        "accelerator": "gpu",
        "precision": "bf16",
        "logger": False,
        "enable_checkpointing": False,
        "use_distributed_sampler": False,
        "max_epochs": None,
        "max_steps": recipe.max_steps,
        # The job keeps train.max_time. Lightning's clock would run on from that of a forked checkpoint.
        "max_time": None,
        "log_every_n_steps": 10,
        "val_check_interval": min(recipe.validate_every, recipe.max_steps),
        "limit_val_batches": recipe.validation_batches,
        "limit_test_batches": recipe.validation_batches,
        "accumulate_grad_batches": 1,
        "gradient_clip_val": recipe.optimizer.clip,
    }


def _manager(plan: TrainingPlan, task: TrainJob) -> dict[str, Any]:
    """NeMo saves into the attempt's own folder. The job moves whole checkpoints out of it."""
    recipe, wandb = plan.recipe, plan.settings.wandb
    every = recipe.checkpoint_every
    # Whatever else it is told, NeMo saves after each validation.
    between = isinstance(every, int) and every % recipe.validate_every != 0
    return {
        "explicit_log_dir": f"${{oc.env:{NEMO1_RESULTS}}}",
        "name": "megatron_gpt",
        "resume_if_exists": False,
        "resume_from_checkpoint": f"${{oc.env:{NEMO1_RESUME},null}}",
        "create_wandb_logger": bool(wandb.project),
        "wandb_logger_kwargs": {
            "project": _literal(wandb.project) or None,
            "entity": _literal(wandb.entity) or None,
            "name": _literal(task.name),
        },
        "create_checkpoint_callback": True,
        "create_preemption_callback": True,
        "checkpoint_callback_params": {
            "monitor": "val_loss",
            "mode": "min",
            "save_top_k": 0,
            "save_last": True,
            "always_save_nemo": False,
            "save_nemo_on_train_end": False,
            "filename": "megatron_gpt--{val_loss:.4f}-{step}-{consumed_samples}",
            "model_parallel_size": recipe.tensor_parallel * recipe.pipeline_parallel,
            **({"every_n_train_steps": every, "every_n_epochs": 0} if between else {}),
        },
        "log_step_timing": True,
        "step_timing_kwargs": {"sync_cuda": True, "buffer_size": 5},
    }


def _model(plan: TrainingPlan, task: TrainJob) -> dict[str, Any]:
    settings, recipe = plan.settings, plan.recipe
    recomputed = {
        "activations_checkpoint_granularity": "full",
        "activations_checkpoint_method": "uniform",
        "activations_checkpoint_num_layers": 1,
    }
    return {
        **_FIXED,
        **_shape(recipe.model),
        **(recomputed if settings.activation_checkpointing else {}),
        **_tokenizer(task),
        "micro_batch_size": recipe.micro_batch_size,
        "global_batch_size": recipe.global_batch_size,
        "tensor_model_parallel_size": recipe.tensor_parallel,
        "pipeline_model_parallel_size": recipe.pipeline_parallel,
        "sequence_parallel": settings.sequence_parallel,
        "fp8": settings.precision == "fp8",
        "seed": settings.seed,
        "optim": _optimizer(plan),
        "data": _data(plan, task),
    }


def _shape(model: ModelShape) -> dict[str, Any]:
    is_gpt = model.architecture == "gpt"
    return {
        **_ARCHITECTURES[model.architecture],
        **dict.fromkeys(_FUSIONS, model.architecture != "gpt_improved"),
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_query_groups": None if model.kv_heads == model.heads else model.kv_heads,
        "encoder_seq_length": model.context,
        "max_position_embeddings": model.context,
        "init_method_std": model.init_std,
        "attention_dropout": model.dropout,
        "hidden_dropout": model.dropout if is_gpt else 0.0,
        "layernorm_epsilon": model.norm_epsilon,
        # NeMo's own defaults are a tied output layer and a base of 10,000.
        **({} if model.tie_embeddings else {"share_embeddings_and_output_weights": False}),
        **({} if is_gpt or model.rotary_base == 10000 else {"rotary_base": model.rotary_base}),
    }


def _tokenizer(task: TrainJob) -> dict[str, Any]:
    folder = _literal(vocabulary_folder(task))
    if task.corpus.tokenizer_dir and not folder:
        tokenizer = {"library": "huggingface", "type": _literal(task.corpus.tokenizer_dir), "use_fast": True}
        return {"tokenizer": tokenizer}
    gpt2 = {
        "library": "megatron",
        "type": "GPT2BPETokenizer",
        "model": None,
        "delimiter": None,
        "vocab_file": f"{folder}/vocab.json" if folder else None,
        "merge_file": f"{folder}/merges.txt" if folder else None,
    }
    if task.vocab_size == GPT2_VOCABULARY:
        return {"tokenizer": gpt2}
    if task.vocab_size < GPT2_VOCABULARY:
        raise Mistake(f"train.model.vocab_size must be at least {GPT2_VOCABULARY} for NeMo 1's mock data.")
    return {"tokenizer": gpt2, "override_vocab_size": padded_vocabulary(task.vocab_size)}


def _optimizer(plan: TrainingPlan) -> dict[str, Any]:
    optimizer, steps = plan.recipe.optimizer, plan.recipe.max_steps
    return {
        "name": "mcore_distributed_optim",
        "lr": optimizer.lr,
        "weight_decay": optimizer.weight_decay,
        "betas": [optimizer.beta1, optimizer.beta2],
        "overlap_grad_sync": True,
        "overlap_param_sync": True,
        "sched": {
            "name": "CosineAnnealing",
            "warmup_steps": optimizer.warmup_steps,
            "constant_steps": max(0, steps - optimizer.decay_steps),
            "min_lr": lowest_rate(plan),
            **({"max_steps": optimizer.decay_steps} if optimizer.decay_steps > steps else {}),
        },
    }


def _data(plan: TrainingPlan, task: TrainJob) -> dict[str, Any]:
    return {
        "data_impl": "mmap" if task.corpus.prefixes else "mock",
        "data_prefix": _blend(task.corpus, plan.settings.weights),
        "splits_string": _whole_shares(plan.recipe.split),
        "seq_length": plan.recipe.model.context,
        # NeMo would put its index beside the data, which may be read-only or shared by other runs.
        "index_mapping_dir": _literal(f"{task.folder}/nemo1/index"),
        "skip_warmup": True,
        "num_workers": 2,
        "dataloader_type": "single",
        "reset_position_ids": False,
        "reset_attention_mask": False,
        "eod_mask_loss": False,
    }


def _blend(corpus: Corpus, weights: list[float]) -> list[Any]:
    total = sum(corpus.shard_tokens) or 1
    shares = weights or [tokens / total for tokens in corpus.shard_tokens]
    pairs = zip(shares, corpus.prefixes, strict=False)  # A dry run's placeholder may have fewer shards.
    return [item for share, prefix in pairs if share for item in (share, _literal(prefix))]


def _whole_shares(split: list[float]) -> str:
    """Megatron would read `8e-05` as two numbers."""
    scales = (10**digits / sum(split) for digits in range(2, 10))
    for scale in scales:
        if all(abs(share * scale - round(share * scale)) < 1e-6 for share in split):
            break
    return ",".join(str(round(share * scale)) for share in split)
