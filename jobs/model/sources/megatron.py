"""Checkpoints of Megatron Core, which stack all layers in one tensor, and fuse the projections."""

import re
from pathlib import Path

import torch

from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertJob
from jobs.contract.recipe import ModelShape, Recipe
from jobs.model.sources.base import Source
from jobs.model.sources.distributed import DistributedCheckpoint
from jobs.train.model.build import build_on_meta

_OUTSIDE_LAYERS = {
    "transformer.wte": "embedding.word_embeddings",
    "transformer.wpe": "embedding.position_embeddings",
    "transformer.ln_f": "decoder.final_layernorm",
    "model.embed_tokens": "embedding.word_embeddings",
    "model.norm": "decoder.final_layernorm",
    "lm_head": "output_layer",
}
_QKV, _FC1 = "self_attention.linear_qkv.", "mlp.linear_fc1."
_IN_LAYERS = {
    "ln_1": _QKV + "layer_norm_",
    "attn.c_attn": _QKV,
    "attn.c_proj": "self_attention.linear_proj.",
    "ln_2": _FC1 + "layer_norm_",
    "mlp.c_fc": _FC1,
    "mlp.c_proj": "mlp.linear_fc2.",
    "input_layernorm": _QKV + "layer_norm_",
    "self_attn.q_proj": _QKV,
    "self_attn.k_proj": _QKV,
    "self_attn.v_proj": _QKV,
    "self_attn.o_proj": "self_attention.linear_proj.",
    "post_attention_layernorm": _FC1 + "layer_norm_",
    "mlp.gate_proj": _FC1,
    "mlp.up_proj": _FC1,
    "mlp.down_proj": "mlp.linear_fc2.",
}


def open_source(job: ConvertJob) -> Source:
    return megatron_source(job, Path(job.checkpoint.path, f"iter_{job.checkpoint.step:07d}"), "")


def megatron_source(job: ConvertJob, folder: Path, prefix: str) -> Source:
    """`prefix` stands in front of Megatron's own names."""
    if not (folder / ".metadata").is_file():
        raise Mistake(f"{folder} holds no distributed checkpoint. Choose another with convert.checkpoint.")
    stored, shape = DistributedCheckpoint(str(folder)), Recipe.model_validate(job.trained.recipe).model

    def read(name: str) -> torch.Tensor:
        module, _, kind = name.rpartition(".")
        if module in _OUTSIDE_LAYERS:
            return stored.read(f"{prefix}{_OUTSIDE_LAYERS[module]}.{kind}")
        layer, part = re.split(r"\.(\d+)\.", module)[1:]
        return _part_of(
            stored.read(f"{prefix}decoder.layers.{_IN_LAYERS[part]}{kind}", int(layer)), part, shape
        )

    return Source(build_on_meta(shape, job.vocab_size, job.corpus.eod_id).config, read)


def _part_of(fused: torch.Tensor, part: str, shape: ModelShape) -> torch.Tensor:
    if part in ("mlp.gate_proj", "mlp.up_proj"):
        return fused.chunk(2)[part == "mlp.up_proj"]
    if part in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"):
        # Each group of heads has its queries, then its one key and its one value.
        queries = shape.heads // shape.kv_heads
        groups = fused.unflatten(0, (shape.kv_heads, queries + 2, -1))
        return groups.split([queries, 1, 1], dim=1)["qkv".index(part.removeprefix("self_attn.")[0])].flatten(
            0, 2
        )
    return fused
