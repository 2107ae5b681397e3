"""What a GGUF file says of its model's shape and of its tokenizer."""

from typing import Any

import gguf

from jobs.contract.limits import gguf_pre_tokenizer


def layer_count(config: dict[str, Any]) -> int:
    return config["n_layer" if config["model_type"] == "gpt2" else "num_hidden_layers"]


def describe_model(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(layer_count(config))
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "gpt2":
        _describe_gpt2(writer, config)
    else:
        _describe_rotary(writer, config)


def _describe_gpt2(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config["n_inner"] or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _describe_rotary(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = config["rope_parameters"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if config["model_type"] == "llama":
        writer.add_rope_dimension_count(head_size)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        writer.add_rope_dimension_count(int(head_size * rope["partial_rotary_factor"]))
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_parallel_residual(False)


def describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], config: dict[str, Any]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(gguf_pre_tokenizer(tokenizer))
    known = {number: (text, gguf.TokenType.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        known[added["id"]] = (
            added["content"],
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED,
        )
    tokens = [known.get(n, (f"[PAD{n}]", gguf.TokenType.UNUSED)) for n in range(config["vocab_size"])]
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    # The stored tokenizer has a template only if training put a token in front of each document.
    writer.add_add_bos_token((tokenizer["post_processor"] or {}).get("type") == "TemplateProcessing")
