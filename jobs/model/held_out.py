"""Measures a model's loss on text that it wasn't trained on, and has it write a line."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

from jobs.contract.data import Corpus, share_of
from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.model import Evaluation, HeldOutJob
from jobs.contract.program import main
from jobs.data.indexed import checked_tokens
from jobs.data.text_size import TextSize
from jobs.model.tensorboard import log_to_tensorboard
from jobs.train.data.chat_rows import IGNORED, ChatShard
from jobs.train.data.sequences import token_ranges
from jobs.train.model.loading import (
    input_device,
    load_tokenizer,
    loaded_for_scoring,
    prepare_process,
    usable_context,
)

_LARGEST_TEXT = 64 << 20
_SAMPLE_TOKENS = 32
Window = tuple[np.ndarray, np.ndarray]
"""Tokens, and the same with `IGNORED` for those that aren't scored."""


class _Share(NamedTuple):
    """The windows of one corpus or shard, and its weight in training."""

    windows: list[Window]
    weight: float = 1

    @property
    def scored(self) -> list[np.ndarray]:
        return [labels[1:][labels[1:] != IGNORED] for _, labels in self.windows]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.scored))


def evaluate(job: HeldOutJob) -> Evaluation:
    """Measure loss, perplexity and bits per byte, and sample a line of text."""
    prepare_process()
    has_tokenizer = job.corpus is None or job.corpus.tokenizer_dir
    tokenizer = load_tokenizer(job.model) if has_tokenizer else None
    if tokenizer and job.corpus and not (job.settings.text or job.is_baseline):
        _require_same_tokens(tokenizer, job.corpus)
    with loaded_for_scoring(job.model) as model, torch.no_grad():
        context = usable_context(job.model, job.context)
        source, shares = _held_out_shares(job, tokenizer, context)
        nats = [_total_loss(model, each.windows, job.batch_size) for each in shares]
        sample = _sample(model, tokenizer, job.settings.prompt, context) if tokenizer else ""
    if not shares:
        return Evaluation(sample=sample)
    weights, counts = [each.weight for each in shares], np.array([each.tokens for each in shares])
    loss, tokens = float(np.average(nats / counts, weights=weights)), int(counts.sum())
    if not loss < 700:
        raise Mistake(f"The model's loss is {loss}. Choose an earlier step with convert.checkpoint.")
    results = {"loss": loss, "perplexity": math.exp(loss)}
    if tokenizer:
        measure = TextSize(tokenizer.backend_tokenizer.to_str())
        sizes = [measure.of(each.scored) for each in shares]
        if bytes_a_token := float(np.average(sizes / counts, weights=weights)):
            results["bits_per_byte"] = loss / math.log(2) / bytes_a_token
    return log_to_tensorboard(
        Evaluation(results=results, tokens=tokens, source=source, sample=sample), job.tensorboard
    )


def _require_same_tokens(tokenizer: PreTrainedTokenizerBase, corpus: Corpus) -> None:
    """A user's own trainer may have left a model with another tokenizer than the run's."""
    if not load_tokenizer(corpus.tokenizer_dir).get_vocab().items() <= tokenizer.get_vocab().items():
        raise Mistake(
            "The model has another tokenizer than the run's data, so it can't read the held-out tokens.\n"
            "Set data.tokenizer to the model's, or give evaluate.text."
        )


def _held_out_shares(
    job: HeldOutJob, tokenizer: PreTrainedTokenizerBase, context: int
) -> tuple[str, list[_Share]]:
    """Return a description of the held-out data, and its parts as training weighed them."""
    source, shares = "", list[_Share]()
    for part, weight in _weighed_parts(job):
        own_source, windows = _windows(part, tokenizer, context)
        if (share := _Share(windows, weight)).tokens:
            source, shares = source or own_source, [*shares, share]
    return source, shares


def _weighed_parts(job: HeldOutJob) -> Iterator[tuple[HeldOutJob, float]]:
    if not (job.corpus and job.weights) or job.settings.text:
        yield job, 1
        return
    corpora = list(job.corpus.by_name().values()) or job.corpus.by_shard()
    for corpus, weight in zip(corpora, job.weights, strict=True):
        if weight:
            most = math.ceil(job.settings.max_tokens * weight / sum(job.weights))
            settings = job.settings.model_copy(update={"max_tokens": most})
            yield job.model_copy(update={"corpus": corpus, "settings": settings}), weight


def _windows(job: HeldOutJob, tokenizer: PreTrainedTokenizerBase, context: int) -> tuple[str, list[Window]]:
    """Return a description of the held-out data, and the windows to score."""
    if job.corpus and job.corpus.shard_rows and not job.settings.text:
        return _held_out_chats(job.corpus, job.split, -(-job.settings.max_tokens // context))
    source, streams = _text_tokens(job.settings.text, tokenizer) if job.settings.text else _held_out(job)
    if job.is_baseline and job.corpus and not job.settings.text:
        # The very text that the run is scored on.
        theirs = choose_windows(streams, job.context, job.settings.max_tokens)
        windows = choose_windows(_retokenized(theirs, job.corpus, tokenizer, job.model), context, 0)
    else:
        windows = choose_windows(streams, context, job.settings.max_tokens)
    start = _start_token(tokenizer) if job.is_baseline else []
    return source, [_after(start, each, context) for each in windows]


def _retokenized(
    windows: list[np.ndarray], corpus: Corpus, tokenizer: PreTrainedTokenizerBase, model: str
) -> list[np.ndarray]:
    theirs = load_tokenizer(corpus.tokenizer_dir)
    if theirs.get_vocab().items() <= tokenizer.get_vocab().items():
        return windows
    end = tokenizer.eos_token_id
    end = np.ravel(AutoConfig.from_pretrained(model).eos_token_id or [])[:1] if end is None else [end]

    def encoded(document: np.ndarray) -> list[int]:
        text = theirs.decode(document.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
        return [*ids, *(end if len(document) and document[-1] == corpus.eod_id else ())]

    documents = (np.split(each, np.flatnonzero(each == corpus.eod_id) + 1) for each in windows)
    streams = (np.array([token for each in own for token in encoded(each)]) for own in documents)
    return [each for each in streams if len(each) > 1]


def _start_token(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before every text. Some models, such as Gemma, are far worse without it."""
    plain, marked = (tokenizer("a", add_special_tokens=each).input_ids for each in (False, True))
    return marked[:1] if marked[0] != plain[0] else []


def _after(start: list[int], window: np.ndarray, context: int) -> Window:
    """The same tokens are scored, but for a full window's last one, which makes room for `start`."""
    if not start:
        return window, window
    ids, labels = np.array([*start, *window]), np.array([IGNORED, IGNORED, *window[1:]])
    return ids[: context + 1], labels[: context + 1]


def _held_out_chats(corpus: Corpus, split: list[float], most_rows: int) -> tuple[str, list[Window]]:
    shards = list(zip(map(ChatShard, corpus.prefixes), corpus.shard_rows, strict=True))
    for part, name in ((2, "test"), (1, "validation")):
        if rows := [(shard, row) for shard, count in shards for row in share_of(count, split, part)]:
            chosen = rows[:: -(-len(rows) // most_rows)] if most_rows else rows
            return f"the {name} split's answers", [chat for shard, row in chosen for chat in shard.chats(row)]
    return "", []


def _text_tokens(path: str, tokenizer: PreTrainedTokenizerBase) -> tuple[str, list[np.ndarray]]:
    try:
        if Path(path).stat().st_size > _LARGEST_TEXT:
            raise Mistake(f"evaluate.text: {path} is over {_LARGEST_TEXT >> 20} MiB. Give a part of it.")
        text = Path(path).read_text(encoding="utf-8-sig")
    except (FileNotFoundError, IsADirectoryError, PermissionError, UnicodeDecodeError) as error:
        raise Mistake(f"evaluate.text: {path} can't be read as UTF-8 text ({error}).") from error
    ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
    if len(ids) < 2:
        raise Mistake(f"evaluate.text: {path} holds too little text to score.")
    return path, [np.array(ids)]


def _held_out(job: HeldOutJob) -> tuple[str, list[np.ndarray]]:
    """The test split comes first, as the validation split has helped to choose the best checkpoint."""
    for part in ("test", "validation"):
        ranges = token_ranges(job.corpus, job.split, part) if job.corpus else []
        if streams := [
            checked_tokens(prefix)[start:stop] for prefix, start, stop in ranges if stop - start > 1
        ]:
            return f"the {part} split", streams
    return "", []


def choose_windows(streams: list[np.ndarray], context: int, max_tokens: int) -> list[np.ndarray]:
    """Choose windows of up to `context` tokens and the one that follows. No token is predicted twice."""
    starts = np.cumsum([0, *(-(-(len(stream) - 1) // context) for stream in streams)])
    count = min(starts[-1], max(1, max_tokens // context)) if max_tokens else starts[-1]
    windows = []
    for number in (step * int(starts[-1]) // int(count) for step in range(count)):
        stream = int(np.searchsorted(starts, number, side="right")) - 1
        first = (number - starts[stream]) * context
        windows.append(streams[stream][first : first + context + 1])
    return windows


def _total_loss(model: PreTrainedModel, windows: list[Window], batch_size: int) -> float:
    total = 0.0
    for first in range(0, len(windows), batch_size):
        rows = windows[first : first + batch_size]
        # Padding comes last in a row, where causal attention hides it from the real tokens.
        batch, labels = (
            pad_sequence([torch.from_numpy(each.astype(np.int64)) for each in part], True, IGNORED)
            for part in zip(*rows, strict=True)
        )
        try:
            logits = model(batch[:, :-1].clamp(min=0).to(input_device(model)), use_cache=False).logits
        except torch.OutOfMemoryError as error:
            raise Mistake(
                "The GPU ran out of memory. Lower evaluate.batch_size.", Cause.OUT_OF_MEMORY
            ) from error
        for row, targets in zip(logits, labels[:, 1:].to(logits.device), strict=True):
            total += torch.nn.functional.cross_entropy(row.float(), targets, reduction="sum").item()
        emit("progress", done=first + len(rows), total=len(windows), unit="sequences")
    return total


def _sample(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, context: int) -> str:
    """Greedy text from a young model repeats one word, so this samples, with a fixed seed."""
    length = min(_SAMPLE_TOKENS, context // 2)
    end = tokenizer.eos_token_id
    ids = tokenizer(prompt, add_special_tokens=False).input_ids[length - context :] or [end]
    start = torch.tensor([ids], device=input_device(model))
    torch.manual_seed(0)
    written = model.generate(
        start,
        attention_mask=torch.ones_like(start),
        do_sample=True,
        temperature=0.8,
        top_k=40,
        min_new_tokens=length,
        max_new_tokens=length,
        pad_token_id=end,
    )
    text = tokenizer.decode(written[0], skip_special_tokens=True)
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


if __name__ == "__main__":
    main(HeldOutJob, evaluate)
