"""SentencePiece's and tiktoken's `.model` files as `tokenizers`, through transformers' converters."""

import os
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from jobs.contract.errors import Mistake
from jobs.contract.tiktoken_rules import TiktokenRule, find_rule, is_tiktoken

_END_OF_TEXT = "<|endoftext|>"
_LLAMA_3_SPECIALS = ["<|begin_of_text|>", "<|end_of_text|>"]
_BPE, _UNKNOWN, _CONTROL = 2, 2, 3
_PROBES = [
    "Hello, world! It's 2024; we'll pay $1,234.56.",
    "  Two spaces  and a\ttab.\n\nA new paragraph. ",
    "camelCase and HTTPServer's 1234567 items/day",
    "naïve café, Привет, 你好",
]


def convert_model(path: str, configs: list[dict[str, Any]], rule: TiktokenRule | None = None) -> Tokenizer:
    """`configs` are the tokenizer_config.json and its like. A `rule` is looked for if none is given."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not is_tiktoken(Path(path).read_bytes()):
        return _from_sentencepiece(path)
    folder = Path(path).parent
    rule = rule or find_rule(path, os.listdir(folder), lambda name: (folder / name).read_bytes())
    return _from_tiktoken(path, configs, rule)


def _from_tiktoken(path: str, configs: list[dict[str, Any]], rule: TiktokenRule) -> Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    # tiktoken would keep a copy by the path alone, and take that for any later file there.
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    added = rule.special_tokens | {
        int(n): token["content"] for c in configs for n, token in c.get("added_tokens_decoder", {}).items()
    }
    specials = _in_order(added) or ([_END_OF_TEXT] if rule.pattern else _LLAMA_3_SPECIALS)
    pattern = {"pattern": rule.pattern} if rule.pattern else {}
    tokenizer: Tokenizer = TikTokenConverter(path, extra_special_tokens=specials, **pattern).converted()
    if wrong := [token for number, token in added.items() if tokenizer.token_to_id(token) != number]:
        raise Mistake(
            f"{path}: the id of {wrong[0]} doesn't follow its own. Give the model's tokenizer.json."
        )
    if rule.pattern:
        _require_same_ids(path, tokenizer, rule.pattern)
    if rule.normalizes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _in_order(added: dict[int, str]) -> list[str]:
    """Some configs leave out the ids that are reserved."""
    numbers = range(min(added), max(added) + 1) if added else ()
    return [added.get(number, f"<|reserved_token_{number}|>") for number in numbers]


def _require_same_ids(path: str, tokenizer: Tokenizer, pattern: str) -> None:
    """The two libraries have different dialects of regular expressions."""
    from tiktoken import Encoding
    from tiktoken.load import load_tiktoken_bpe

    original = Encoding("", pat_str=pattern, mergeable_ranks=load_tiktoken_bpe(path), special_tokens={})
    if any(tokenizer.encode(text).ids != original.encode(text) for text in _PROBES):
        raise Mistake(f"{path} gives other ids once it is converted. Give the model's tokenizer.json.")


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
