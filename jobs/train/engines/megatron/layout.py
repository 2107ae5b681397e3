"""Where a transformers model's tensors lie in Megatron's, which stacks layers and fuses projections."""

import torch

from jobs.contract.recipe import ModelShape

OUTSIDE_LAYERS = {
    "transformer.wte": "embedding.word_embeddings",
    "transformer.wpe": "embedding.position_embeddings",
    "transformer.ln_f": "decoder.final_layernorm",
    "model.embed_tokens": "embedding.word_embeddings",
    "model.norm": "decoder.final_layernorm",
    "lm_head": "output_layer",
}
LAYERS = "decoder.layers."
_QKV, _FC1 = "self_attention.linear_qkv.", "mlp.linear_fc1."
IN_LAYERS = {
    "ln_1.": _QKV + "layer_norm_",
    "attn.c_attn.": _QKV,
    "attn.c_proj.": "self_attention.linear_proj.",
    "ln_2.": _FC1 + "layer_norm_",
    "mlp.c_fc.": _FC1,
    "mlp.c_proj.": "mlp.linear_fc2.",
    "input_layernorm.": _QKV + "layer_norm_",
    "self_attn.q_proj.": _QKV,
    "self_attn.k_proj.": _QKV,
    "self_attn.v_proj.": _QKV,
    "self_attn.q_norm.": "self_attention.q_layernorm.",
    "self_attn.k_norm.": "self_attention.k_layernorm.",
    "self_attn.o_proj.": "self_attention.linear_proj.",
    "post_attention_layernorm.": _FC1 + "layer_norm_",
    "mlp.gate_proj.": _FC1,
    "mlp.up_proj.": _FC1,
    "mlp.down_proj.": "mlp.linear_fc2.",
    "mlp.gate.": "mlp.router.",
}
"""The starts of the names within a layer. `weight` or `bias` follows. Fused parts are in their order."""
EXPERTS = {
    "mlp.experts.gate_up_proj": "mlp.experts.experts.linear_fc1.weight",
    "mlp.experts.down_proj": "mlp.experts.experts.linear_fc2.weight",
}
NORM_BEFORE_EXPERTS = (_FC1 + "layer_norm_weight", "pre_mlp_layernorm.weight")
"""Its name without Transformer Engine, and with it."""


def name_in_layer(theirs: str) -> str:
    """Megatron's name for what transformers calls this within a layer."""
    module, _, kind = theirs.rpartition(".")
    return EXPERTS.get(theirs) or IN_LAYERS[f"{module}."] + kind


def part_of(fused: torch.Tensor, theirs: str, shape: ModelShape) -> torch.Tensor:
    part = theirs.rpartition(".")[0]
    if part in ("mlp.gate_proj", "mlp.up_proj"):
        return fused.chunk(2)[part == "mlp.up_proj"]
    if part in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"):
        # Each group of heads has its queries, then its one key and its one value.
        queries = shape.heads // shape.kv_heads
        groups = fused.unflatten(0, (shape.kv_heads, queries + 2, -1)).split([queries, 1, 1], dim=1)
        return groups["qkv".index(part.removeprefix("self_attn.")[0])].flatten(0, 2)
    return fused


def fuse(parts: list[torch.Tensor], shape: ModelShape) -> torch.Tensor:
    """The reverse of `part_of`, for one tensor, a gate and its partner, or queries, keys and values."""
    if len(parts) == 3:
        return torch.cat([each.unflatten(0, (shape.kv_heads, -1)) for each in parts], dim=1).flatten(0, 1)
    return torch.cat(parts)
