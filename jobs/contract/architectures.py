"""The built-in architectures, as configs of transformers' own classes."""

import re
from typing import Any

from jobs.contract.recipe import FULL_ATTENTION_EVERY, ModelShape, yarn_keys

Keys = dict[str, Any]
POSITION_KEY = re.compile(r"rope_(theta|scaling|parameters)|rotary_emb_base|max_position_embeddings")
"""A config's keys for its context and its rotary embeddings."""
_QWEN3_AUX_LOSS = 0.001


def config_keys(shape: ModelShape) -> Keys:
    """The keys of the model's config, apart from its vocabulary and its special tokens."""
    if isinstance(shape.config, dict):
        return dict(shape.config)
    own = {"gpt": _gpt, "gpt_improved": _stablelm, "llama": _llama, "qwen3": _qwen3, "olmo3": _olmo3}
    common = {"initializer_range": shape.init_std, "tie_word_embeddings": shape.tie_embeddings}
    return {"model_type": shape.family, **common, **own[shape.architecture](shape)}


def _gpt(shape: ModelShape) -> Keys:
    """GPT-2 with nn.Linear in place of Conv1D, which tensor parallelism can't split."""
    return {
        "multi_query": False,
        "n_layer": shape.layers,
        "n_embd": shape.hidden,
        "n_head": shape.heads,
        "n_inner": shape.ffn,
        "n_positions": shape.context,
        "layer_norm_epsilon": shape.norm_epsilon,
        **dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], shape.dropout),
    }


def _sizes(shape: ModelShape) -> Keys:
    stretched = round(shape.yarn_factor * shape.yarn_context) if shape.yarn_factor > 1 else 0
    return {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.ffn,
        "max_position_embeddings": max(shape.context, stretched),
        "attention_dropout": shape.dropout,
    }


def _plain_rope(shape: ModelShape) -> Keys:
    return {"rope_type": "default", "rope_theta": shape.rotary_base}


def _stablelm(shape: ModelShape) -> Keys:
    rope = _plain_rope(shape) | {"partial_rotary_factor": 0.5}
    return _sizes(shape) | {"layer_norm_eps": shape.norm_epsilon, "rope_parameters": rope}


def _llama(shape: ModelShape) -> Keys:
    yarn = yarn_keys(shape.yarn_factor, shape.yarn_context) if shape.yarn_factor > 1 else {}
    heads = {"head_dim": shape.head_dim} if shape.head_dim else {}
    return (
        _sizes(shape)
        | heads
        | {"rms_norm_eps": shape.norm_epsilon, "rope_parameters": _plain_rope(shape) | yarn}
    )


def _qwen3(shape: ModelShape) -> Keys:
    experts = {
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.experts_per_token,
        "moe_intermediate_size": shape.ffn,
        "intermediate_size": shape.ffn * shape.experts_per_token,
        # The weight of a lone expert would always be 1, and its router would never learn.
        "norm_topk_prob": shape.experts_per_token > 1,
        "router_aux_loss_coef": _QWEN3_AUX_LOSS,
    }
    return _llama(shape) | {"head_dim": shape.head_width} | (experts if shape.experts else {})


def _olmo3(shape: ModelShape) -> Keys:
    """Only the layers that see the whole sequence are stretched."""
    keys = _llama(shape)
    is_windowed = (
        shape.sliding_window and layer % FULL_ATTENTION_EVERY for layer in range(1, shape.layers + 1)
    )
    return keys | {
        "sliding_window": shape.sliding_window or keys["max_position_embeddings"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_windowed],
        "rope_parameters": {
            "sliding_attention": _plain_rope(shape),
            "full_attention": keys["rope_parameters"],
        },
    }
