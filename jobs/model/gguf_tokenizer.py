"""What a GGUF file says of text: the vocabulary, the tokens that start and stop it, the chat template."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
from transformers import PreTrainedTokenizerFast

from jobs.contract.limits import SENTENCEPIECE, gguf_pre_tokenizer
from jobs.train.model.loading import load_tokenizer

_BYTE = re.compile("<0x[0-9A-F]{2}>")
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_SAMPLING = {
    "temperature": (gguf.GGUFWriter.add_sampling_temp, float),
    "top_k": (gguf.GGUFWriter.add_sampling_top_k, int),
    "top_p": (gguf.GGUFWriter.add_sampling_top_p, float),
    "min_p": (gguf.GGUFWriter.add_sampling_min_p, float),
    "repetition_penalty": (gguf.GGUFWriter.add_sampling_penalty_repeat, float),
}


def describe_tokenizer(writer: gguf.GGUFWriter, folder: Path, vocab_size: int) -> None:
    generation = json.loads((folder / "generation_config.json").read_bytes())
    tokenizer = load_tokenizer(folder)
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    _describe_vocabulary(writer, definition, vocab_size, bool(tokenizer.chat_template))
    _describe_start(writer, tokenizer)
    _describe_stops(writer, tokenizer, generation.get("eos_token_id"))
    if isinstance(template := tokenizer.chat_template, str):
        # Only transformers knows this tag. Another in its place keeps the whitespace around it the same.
        writer.add_chat_template(
            _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], template)
        )
    for key, (add, kind) in _SAMPLING.items():
        if generation.get(key) is not None:
            add(writer, kind(generation[key]))


def _describe_vocabulary(
    writer: gguf.GGUFWriter, definition: dict[str, Any], size: int, is_for_chats: bool
) -> None:
    model, splitting = definition["model"], gguf_pre_tokenizer(definition)
    is_sentencepiece = splitting == SENTENCEPIECE
    known = {
        number: (
            text,
            gguf.TokenType.BYTE if is_sentencepiece and _BYTE.fullmatch(text) else gguf.TokenType.NORMAL,
        )
        for text, number in model["vocab"].items()
    }
    for added in definition["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    tokens = [known.get(number, (f"[PAD{number}]", gguf.TokenType.UNUSED)) for number in range(size)]
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    if not is_sentencepiece:
        writer.add_token_merges([" ".join(each) for each in merges] or [" "])
        return
    # SentencePiece merges the pair with the highest score, which is the one whose merge comes first.
    ranks = {"".join(each): rank for rank, each in reversed(list(enumerate(merges)))}
    writer.add_token_scores([-float(ranks.get(text, len(merges))) for text, _ in tokens])
    spacing = json.dumps([definition["normalizer"], definition["pre_tokenizer"]])
    # llama.cpp's space also follows every special token. A chat would get many where training had none.
    schemes = "always" if is_for_chats else "first|always"
    writer.add_add_space_prefix(bool(re.search(f'"Prepend"|"prepend_scheme": "({schemes})"', spacing)))


def _describe_start(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerFast) -> None:
    """llama.cpp puts the start token before a chat too, where transformers leaves that to the template."""
    starts = tokenizer.encode("")[:1]
    template = tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else "bos_token"
    is_added = bool(starts) and ("bos_token" in template or tokenizer.decode(starts) in template)
    writer.add_add_bos_token(is_added)
    writer.add_add_eos_token(False)
    # Without one it would take a number that suits another vocabulary.
    writer.add_bos_token_id(
        next(n for n in (*starts, tokenizer.bos_token_id, tokenizer.eos_token_id) if n is not None)
    )


def _describe_stops(
    writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerFast, stops: int | list[int] | None
) -> None:
    """A template's `eos_token` must stay the tokenizer's own. The file has room for two more."""
    writer.add_eos_token_id(tokenizer.eos_token_id)
    others = [
        each
        for each in (stops if isinstance(stops, list) else [stops])
        if each not in (None, tokenizer.eos_token_id)
    ]
    in_template = str(tokenizer.chat_template or "")
    others.sort(key=lambda token: tokenizer.decode([token]) not in in_template)
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
