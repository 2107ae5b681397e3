"""SentencePiece's and tiktoken's `.model` files as `tokenizers`, through transformers' converters."""

import os
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from jobs.contract.errors import Mistake

_RANKS = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
_LLAMA_3_SPECIALS = ["<|begin_of_text|>", "<|end_of_text|>"]
_BPE, _UNKNOWN, _CONTROL = 2, 2, 3
_PROBES = [
    "Hello, world! It's 2024; we'll pay $1,234.56.",
    "  Two spaces  and a\ttab.\n\nA new paragraph. ",
    "naïve café, Привет, 你好",
]


def convert_model(path: str, configs: list[dict[str, Any]]) -> Tokenizer:
    """`configs` are the tokenizer_config.json and its like, where those lie beside it."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return (
        _from_tiktoken(path, configs) if _RANKS.match(Path(path).read_bytes()) else _from_sentencepiece(path)
    )


def _from_tiktoken(path: str, configs: list[dict[str, Any]]) -> Tokenizer:
    """The file holds neither special tokens nor the rule for splitting, so those are Llama 3's."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    # tiktoken would keep a copy by the path alone, and take that for any later file there.
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    added = {
        int(n): token["content"] for c in configs for n, token in c.get("added_tokens_decoder", {}).items()
    }
    specials = [added[number] for number in sorted(added)] or _LLAMA_3_SPECIALS
    tokenizer: Tokenizer = TikTokenConverter(path, extra_special_tokens=specials).converted()
    if wrong := [token for number, token in added.items() if tokenizer.token_to_id(token) != number]:
        raise Mistake(
            f"{path}: the id of {wrong[0]} doesn't follow its own. Give the model's tokenizer.json."
        )
    return tokenizer


def _from_sentencepiece(path: str) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor
    from transformers.convert_slow_tokenizer import SentencePieceExtractor, SpmConverter

    original, model = SentencePieceProcessor(model_file=path), SentencePieceExtractor(path).proto
    scored = [(piece.piece, piece.score) for piece in model.pieces]
    ids = {piece: number for number, (piece, _) in enumerate(scored)}
    tokenizer: Tokenizer = SpmConverter.build_tokenizer_from_spm_proto(
        model, ids if model.trainer_spec.model_type == _BPE else scored
    )
    specials = [piece.piece for piece in model.pieces if piece.type in (_UNKNOWN, _CONTROL)]
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False, special=True) for piece in specials])
    if any(tokenizer.encode(text).ids != original.encode(text) for text in _PROBES):
        raise Mistake(f"{path} gives other ids once it is converted. Give the model's tokenizer.json.")
    return tokenizer
