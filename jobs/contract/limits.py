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
    "mistral": {"hidden_act": ("silu",)},
    "qwen2": {"hidden_act": ("silu",), "use_sliding_window": (False,)},
    "qwen3": {"hidden_act": ("silu",), "use_sliding_window": (False,), "attention_bias": (False,)},
    "qwen3_moe": {
        "hidden_act": ("silu",),
        "use_sliding_window": (False,),
        "attention_bias": (False,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": (None, []),
    },
    "olmo3": {"hidden_act": ("silu",), "attention_bias": (False,)},
    "stablelm": {"hidden_act": ("silu",), "qk_layernorm": (False,), "use_parallel_residual": (False,)},
}
"""The values that llama.cpp takes for granted. Each key's default in transformers is among them."""

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_WORDS = _LLAMA3_WORDS.replace("{1,3}", "")
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS = {
    ((), True, False): "gpt-2",
    (("digits",), True, False): "smollm",
    ((_LLAMA3_WORDS,), False, True): "llama-bpe",
    ((_LLAMA3_WORDS,), False, False): "smaug-bpe",
    ((_QWEN2_WORDS,), False, False): "qwen2",
    ((_TEKKEN_WORDS,), False, True): "tekken",
}
"""By its splits, whether GPT-2's rule follows them, and whether a word in the vocabulary skips the merges."""
SENTENCEPIECE = "default"
_SCALINGS = {"default", "linear", "llama3", "yarn"}
_OWN_YARN_KEYS = ("attention_factor", "mscale", "mscale_all_dim")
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
    if kind == "qwen3_moe" and not config.get("norm_topk_prob"):
        raise _no_gguf("a qwen3_moe model without norm_topk_prob")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if kind == "olmo3":
        rope = _olmo3_rope(config, rope)
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) not in _SCALINGS:
        raise _no_gguf(f"a model with {scaling} scaling of its rotary embeddings")
    usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, **dict.fromkeys(_OWN_YARN_KEYS)}
    if key := next((key for key, value in usual.items() if rope.get(key) not in (None, value)), ""):
        raise _no_gguf(f"a model whose rotary embeddings have {key}: {rope[key]}")


def _olmo3_rope(config: Mapping[str, Any], rope: Mapping[str, Any]) -> Mapping[str, Any]:
    """That of the layers that see all. For llama.cpp those are every fourth, and the others aren't scaled."""
    kinds = config.get("layer_types") or []
    whole = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
    if len(whole) < len(kinds) and whole != list(range(4, len(kinds) + 1, 4)):
        raise _no_gguf("an olmo3 model with layer_types of its own")
    full = rope.get("full_attention", rope)
    plain = {"rope_type": "default", "rope_theta": full.get("rope_theta")}
    if not plain.items() <= rope.get("sliding_attention", plain).items():
        raise _no_gguf("an olmo3 model whose sliding layers have rotary embeddings of their own")
    return dict(full)


def gguf_pre_tokenizer(tokenizer: Mapping[str, Any]) -> str:
    """llama.cpp's name for the way this tokenizer.json splits text. It has no way to be told another."""
    model = tokenizer["model"]
    steps = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    is_bpe = "merges" in model and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    normalizers = {each["type"] for each in _steps(tokenizer.get("normalizer"), "normalizers")}
    is_spaced = [each["type"] for each in steps] in ([], ["Metaspace"]) and normalizers <= {
        "Prepend",
        "Replace",
    }
    if is_bpe and model.get("byte_fallback") and is_spaced:
        return SENTENCEPIECE
    if not is_bpe or not steps or steps[-1]["type"] != "ByteLevel":
        raise _no_gguf(
            "this tokenizer, which is neither a byte-level BPE nor SentencePiece's with byte fallback"
        )
    # llama.cpp doesn't normalize for Qwen's own files either, and typed text is nearly always in NFC.
    if others := sorted(normalizers - {"NFC"}):
        raise _no_gguf(f"this tokenizer, which normalizes text ({others[0]})")
    *splits, last = steps
    rules = (tuple(map(_split_rule, splits)), last.get("use_regex", True), model.get("ignore_merges", False))
    if rules not in _PRE_TOKENIZERS or last.get("add_prefix_space"):
        raise _no_gguf(
            "this tokenizer, which splits words as none of GPT-2, Llama 3, Qwen, Mistral and SmolLM do"
        )
    return _PRE_TOKENIZERS[rules]


def _split_rule(step: Mapping[str, Any]) -> str:
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    is_plain = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return step["pattern"].get("Regex", "") if is_plain else ""


def _steps(part: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    if not part:
        return []
    return list(part[key]) if part["type"] == "Sequence" else [part]


def _no_gguf(what: str) -> Mistake:
    return Mistake(f"The GGUF export can't hold {what}.\nTake gguf out of export.formats.")
