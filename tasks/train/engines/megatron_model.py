"""A model as Megatron's flags. The built-in architectures and published models go by the same config keys."""

from typing import Any

from jobs.contract.architectures import config_keys
from jobs.contract.errors import Mistake
from jobs.contract.recipe import ModelShape, padded_vocabulary

Flags = dict[str, Any]
_GATED = {"swiglu": True, "disable-bias-linear": True, "position-embedding-type": "rope"}
_FAMILIES = ("llama", "qwen3", "qwen3_moe")
_TAKEN_FOR_GRANTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_LLAMA3_SCALING = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


class _Config(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise Mistake(f"train.model.config lacks {key}, and the megatron engine takes no default for it.")


def model_flags(model: ModelShape, vocab_size: int) -> Flags:
    """Raises `Mistake` for a model that Megatron would compute otherwise than transformers."""
    is_gpt = model.architecture == "gpt"
    common = {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.ffn,
        "num-attention-heads": model.heads,
        "group-query-attention": model.kv_heads != model.heads,
        "num-query-groups": model.kv_heads,
        "seq-length": model.context,
        "max-position-embeddings": model.context,
        "norm-epsilon": model.norm_epsilon,
        "attention-dropout": model.dropout,
        "hidden-dropout": model.dropout if is_gpt else 0,
        "init-method-std": model.init_std,
        "untie-embeddings-and-output-weights": not model.tie_embeddings,
        "vocab-size": vocab_size,
        # Megatron's own padding grows with tensor parallelism, and would tie a checkpoint to its layout.
        "padded-vocab-size": vocab_size if model.is_pretrained else padded_vocabulary(vocab_size),
        "make-vocab-size-divisible-by": 1,
    }
    if is_gpt:
        return common | {"position-embedding-type": "learned_absolute"}
    if model.architecture == "gpt_improved":
        return common | _GATED | {"rotary-percent": 0.5, "rotary-base": round(model.rotary_base)}
    return common | _GATED | _llama_like(_Config(config_keys(model)))


def _llama_like(config: _Config) -> Flags:
    if (family := config["model_type"]) not in _FAMILIES:
        raise _only_for_torch(f"{family} models, only GPT and {', '.join(_FAMILIES)}")
    for key, usual in _TAKEN_FOR_GRANTED.items():
        if config.get(key) not in (None, usual):
            raise _only_for_torch(f"a model with {key}: {config[key]}")
    flags = {
        "num-layers": config["num_hidden_layers"],
        "hidden-size": config["hidden_size"],
        "num-attention-heads": config["num_attention_heads"],
        "num-query-groups": config["num_key_value_heads"],
        "ffn-hidden-size": config["intermediate_size"],
        "normalization": "RMSNorm",
        "norm-epsilon": config.get("rms_norm_eps", 1e-6),
        "attention-dropout": config.get("attention_dropout", 0),
        "init-method-std": config.get("initializer_range", 0.02),
        "kv-channels": config.get("head_dim") if family == "llama" else config["head_dim"],
        "qk-layernorm": family != "llama",
    }
    return flags | _rotary(config) | (_experts(config) if family == "qwen3_moe" else {})


def _rotary(config: _Config) -> Flags:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = {"rotary-base": round(rope.get("rope_theta") or config.get("rope_theta", 10000))}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3" and _LLAMA3_SCALING.items() <= rope.items():
        return base | {"use-rope-scaling": True, "rope-scaling-factor": rope["factor"]}
    if kind == "yarn" and rope.keys() <= _YARN_KEYS:
        return base | {
            "position-embedding-type": "yarn",
            "rotary-scaling-factor": rope["factor"],
            "yarn-original-max-position-embeddings": _Config(rope)["original_max_position_embeddings"],
        }
    if kind != "default":
        raise _only_for_torch(f"this model's {kind} scaling of its rotary embeddings")
    return base


def _experts(config: _Config) -> Flags:
    return {
        "num-experts": config.get("num_local_experts") or config["num_experts"],
        "moe-router-topk": config["num_experts_per_tok"],
        "moe-ffn-hidden-size": config["moe_intermediate_size"],
        "moe-router-pre-softmax": not config.get("norm_topk_prob"),
        "moe-aux-loss-coeff": config.get("router_aux_loss_coef", 0.001),
        "moe-router-dtype": "fp32",
        "moe-token-dispatcher-type": "alltoall",
        "moe-grouped-gemm": True,
    }


def _only_for_torch(what: str) -> Mistake:
    return Mistake(f"train.engine: megatron doesn't take {what}. Set train.engine to torch.")
