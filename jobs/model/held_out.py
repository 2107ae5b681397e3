"""Measures a model's loss on text that it wasn't trained on, and has it write a line."""

import json
import math
import re
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.model import Evaluation, HeldOutJob
from jobs.contract.program import main
from jobs.corpus.indexed import read_tokens
from jobs.model.board import plotted
from jobs.model.loading import input_device, load_tokenizer, loaded_for_scoring, prepare_process
from jobs.training.sequences import token_ranges

_LARGEST_TEXT = 64 << 20
_SAMPLE_TOKENS = 32


def evaluate(job: HeldOutJob) -> Evaluation:
    """Measure loss, perplexity and bits per byte, and sample a line of text."""
    prepare_process()
    has_tokenizer = job.corpus is None or job.corpus.tokenizer_dir
    tokenizer = load_tokenizer(job.model) if has_tokenizer else None
    source, streams = _text_tokens(job.settings.text, tokenizer) if job.settings.text else _held_out(job)
    with loaded_for_scoring(job.model) as model, torch.no_grad():
        context = job.context or model.config.get_text_config().max_position_embeddings
        windows = choose_windows(streams, context, job.settings.max_tokens)
        nats = _total_loss(model, windows, job.batch_size)
        sample = _sample(model, tokenizer, job.settings.prompt, context) if tokenizer else ""
    scored = [window[1:] for window in windows]
    if not (tokens := sum(map(len, scored))):
        return Evaluation(sample=sample)
    loss = nats / tokens
    if not loss < 700:
        raise Mistake(f"The model's loss is {loss}. Choose an earlier step with convert.checkpoint.")
    results = {"loss": loss, "perplexity": math.exp(loss)}
    if tokenizer and (size := count_bytes(tokenizer, scored)):
        results["bits_per_byte"] = nats / math.log(2) / size
    return plotted(Evaluation(results=results, tokens=tokens, source=source, sample=sample), job.board)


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
        if streams := [read_tokens(prefix)[start:stop] for prefix, start, stop in ranges if stop - start > 1]:
            return f"the {part} split", streams
    return "", []


def choose_windows(streams: list[np.ndarray], context: int, max_tokens: int) -> list[np.ndarray]:
    """Up to `context` tokens each, and the one that follows. No token is predicted twice."""
    starts = np.cumsum([0, *(-(-(len(stream) - 1) // context) for stream in streams)])
    count = min(starts[-1], max(1, max_tokens // context)) if max_tokens else starts[-1]
    windows = []
    for number in (step * int(starts[-1]) // int(count) for step in range(count)):
        stream = int(np.searchsorted(starts, number, side="right")) - 1
        first = (number - starts[stream]) * context
        windows.append(streams[stream][first : first + context + 1])
    return windows


def _total_loss(model: PreTrainedModel, windows: list[np.ndarray], batch_size: int) -> float:
    total = 0.0
    for first in range(0, len(windows), batch_size):
        rows = [torch.from_numpy(window.astype(np.int64)) for window in windows[first : first + batch_size]]
        # Padding comes last in a row, where causal attention hides it from the real tokens.
        batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        try:
            logits = model(batch[:, :-1].clamp(min=0).to(input_device(model)), use_cache=False).logits
        except torch.OutOfMemoryError as error:
            raise Mistake("The GPU ran out of memory. Lower evaluate.batch_size.", "out_of_memory") from error
        for row, targets in zip(logits, batch[:, 1:].to(logits.device), strict=True):
            total += torch.nn.functional.cross_entropy(row.float(), targets, reduction="sum").item()
        emit("progress", done=first + len(rows), total=len(windows), unit="sequences")
    return total


def count_bytes(tokenizer: PreTrainedTokenizerBase, runs: list[np.ndarray]) -> int:
    """The UTF-8 size of the text that these tokens stand for. Special tokens stand for none."""
    ids, counts = np.unique(np.concatenate(runs), return_counts=True)
    decoder = json.dumps(json.loads(tokenizer.backend_tokenizer.to_str())["decoder"])
    if not re.search("ByteLevel|ByteFallback|Metaspace", decoder):
        return sum(len(tokenizer.decode(run.tolist(), skip_special_tokens=True).encode()) for run in runs)
    # Decoding would miscount here: a window can begin or end inside a character, or with a space.
    added = tokenizer.added_tokens_decoder

    def size(token: int, piece: str) -> int:
        if token in added:
            return 0 if added[token].special else len(piece.encode())
        if "ByteLevel" in decoder:
            return len(piece)
        return 1 if re.fullmatch("<0x[0-9A-F]{2}>", piece) else len(piece.replace("\u2581", " ").encode())

    pieces = tokenizer.convert_ids_to_tokens(ids.tolist())
    return sum(size(int(i), piece or "") * int(n) for i, piece, n in zip(ids, pieces, counts, strict=True))


def _sample(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, context: int) -> str:
    """Greedy text from a young model repeats one word, so this samples, with a fixed seed."""
    length = min(_SAMPLE_TOKENS, context // 2)
    end = model.config.get_text_config().eos_token_id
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
