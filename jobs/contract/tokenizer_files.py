"""Which files make up a tokenizer. The flow hashes the same ones that the job loads."""

import hashlib
import posixpath
import re
from collections.abc import Collection

from jobs.contract.errors import Mistake

CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
CHAT_TEMPLATE = "chat_template.jinja"
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
PUBLISHED_START = "as published"
"""As a start token, the one that the tokenizer itself puts before a text, if any."""
_PAIRS = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}


def is_hub_id(name: str) -> bool:
    shaped = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?", name)
    return bool(shaped) and not name.lower().endswith((".json", ".txt", ".bpe", ".model", ".tiktoken"))


def is_model_file(name: str) -> bool:
    """Whether it is SentencePiece's or tiktoken's."""
    return name.lower().endswith((".model", ".tiktoken"))


def tokenizer_digest(definition: bytes, eod_id: int) -> str:
    """Hash all that decides the token ids. `definition` is the stored tokenizer.json."""
    return hashlib.sha256(b"%d %s" % (eod_id, definition)).hexdigest()


def choose_files(folder: str, names: Collection[str], named: str = "") -> list[str]:
    """A tokenizer.json or a .model, or a vocabulary and its merges, followed by any of `CONFIGS`.

    `names` are the files in `folder`, and `named` is the one that the user pointed to, if any.
    """
    pairs = [
        [name, merges]
        for name in sorted(names)
        for ending, other in _PAIRS.items()
        if name.endswith(ending) and (merges := name.removesuffix(ending) + other) in names
    ]
    if named:
        chosen = next((pair for pair in pairs if named in pair), [named])
    elif "tokenizer.json" in names:
        chosen = ["tokenizer.json"]
    elif pairs:
        chosen = pairs[0]
    elif len(chosen := list(filter(is_model_file, names))) != 1:
        raise Mistake(
            f"{folder} holds neither a tokenizer.json, nor a vocab.json with a merges.txt, nor one .model."
        )
    return [posixpath.join(folder, name) for name in (*chosen, *CONFIGS) if name in names]
