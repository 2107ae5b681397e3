"""GPT trains as GPTBigCode, whose plain linear layers split across GPUs, and is published as GPT-2."""

import torch
from transformers import GPT2Config, PretrainedConfig

from jobs.model.sources.base import Source

_SHARED_KEYS = (
    "vocab_size",
    "n_positions",
    "n_embd",
    "n_layer",
    "n_head",
    "n_inner",
    "activation_function",
    "resid_pdrop",
    "embd_pdrop",
    "attn_pdrop",
    "layer_norm_epsilon",
    "initializer_range",
    "scale_attn_weights",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
)


def is_gpt2(config: PretrainedConfig) -> bool:
    return bool(config.model_type == "gpt_bigcode" and not config.multi_query)


def by_projection(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    """From q, k and v for each head in turn, to all of q, all of k and all of v."""
    return tensor.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)


def as_gpt2(source: Source) -> Source:
    """The same model as GPT-2, if it is one."""
    if not is_gpt2(source.config):
        return source
    config = GPT2Config(**{key: getattr(source.config, key) for key in _SHARED_KEYS})

    def read(name: str) -> torch.Tensor:
        tensor = source.read(name)
        if ".c_attn." in name:
            tensor = by_projection(tensor, config.n_head)
        return tensor.T if name.startswith("transformer.h.") and tensor.ndim == 2 else tensor

    return Source(config, read)
