"""Which models and tokenizers each export format can hold, so that the flow can ask before training."""

from collections.abc import Mapping
from typing import Any

from jobs.contract.errors import Mistake

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_GGUF_MODELS: dict[str, dict[str, tuple[object, ...]]] = {
    "gpt2": {
        "activation_function": _TANH_GELU,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": {"hidden_act": ("silu",)},
    "stablelm": {"hidden_act": ("silu",), "qk_layernorm": (False,), "use_parallel_residual": (False,)},
}
"""The values that llama.cpp takes for granted. Each key's default in transformers is among them."""

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RECURRENT = (
    "mamba",
    "rwkv",
    "jamba",
    "zamba",
    "bamba",
    "xlstm",
    "recurrent",
    "falcon_h1",
    "nemotron_h",
    "lfm2",
)
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


def check_onnx_model(config: Mapping[str, Any]) -> None:
    kind = str(config.get("model_type"))
    if any(word in kind for word in _RECURRENT) or set(config.get("layer_types") or ()) - _ATTENTION:
        raise Mistake(
            f"The ONNX export has inputs for a KV cache only, and a {kind} model keeps other state.\n"
            "Set export.formats to huggingface."
        )


def check_gguf_model(config: Mapping[str, Any]) -> None:
    kind = config.get("model_type")
    if kind == "gpt_bigcode" and config.get("multi_query") is False:
        kind = "gpt2"
    if kind not in _GGUF_MODELS:
        raise _no_gguf(f"a {kind} model, only {', '.join(_GGUF_MODELS)}")
    for key, allowed in _GGUF_MODELS[kind].items():
        if config.get(key, allowed[0]) not in allowed:
            raise _no_gguf(f"a {kind} model with {key}: {config[key]}")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise _no_gguf(f"a model with {scaling} scaling of its rotary embeddings")


def gguf_pre_tokenizer(tokenizer: Mapping[str, Any]) -> str:
    """llama.cpp's name for the way this tokenizer.json splits text. It has no way to be told another."""
    model = tokenizer["model"]
    steps = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    is_bpe = "merges" in model and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    if not is_bpe or not steps or steps[-1]["type"] != "ByteLevel":
        raise _no_gguf("this tokenizer, which isn't a byte-level BPE")
    if normalizers := _steps(tokenizer.get("normalizer"), "normalizers"):
        raise _no_gguf(f"this tokenizer, which normalizes text ({normalizers[0]['type']})")
    *splits, last = steps
    rules = (
        [(split.get("pattern"), split.get("behavior"), split.get("invert")) for split in splits],
        last.get("use_regex", True),
        last.get("add_prefix_space", False),
        model.get("ignore_merges", False),
    )
    if rules == ([], True, False, False):
        return "gpt-2"
    if rules == ([({"Regex": _LLAMA3_WORDS}, "Isolated", False)], False, False, True):
        return "llama-bpe"
    raise _no_gguf("this tokenizer, which splits words as neither GPT-2's nor Llama 3's does")


def _steps(part: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    if not part:
        return []
    return list(part[key]) if part["type"] == "Sequence" else [part]


def _no_gguf(what: str) -> Mistake:
    return Mistake(f"The GGUF export can't hold {what}.\nTake gguf out of export.formats.")
