"""One shard of preference pairs or of prompts, for the trl engine.

`PREFIX.records` has a line of JSON for each. The other files are those of chats, with a row for each line.
"""

import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jobs.contract.alignment import RECORDS
from jobs.contract.atomic import output_file
from jobs.contract.shards import Counts, Irregularities, ShardRequest, TokenizedShard, TokenizeRequest
from jobs.data.block_sums import summing
from jobs.data.chat.preferences import RIGHT_ANSWER_FIELDS, Wording, read_pair, read_prompt, shared_length
from jobs.data.chat.records import BadChat
from jobs.data.digest import new_digest
from jobs.data.documents import Reader, replace_surrogates
from jobs.data.indexed import LEARNED, STARTS_CHAT, STARTS_ROW, write_indexed
from jobs.data.input_checks import inputs_unchanged
from jobs.data.progress import ByteProgress, note
from jobs.data.rows import Problem
from jobs.data.vocabulary import Vocabulary

Row = dict[str, Any]
Encode = Callable[[str], list[int]]


def tokenize_records(shard: ShardRequest, request: TokenizeRequest) -> TokenizedShard:
    stored, tokenizer = request.tokenizer, (vocabulary := Vocabulary.stored(request.tokenizer)).tokenizer
    start, end = (
        "" if each is None else str(tokenizer.id_to_token(each)) for each in (stored.start_id, stored.eod_id)
    )
    wording, has_pairs = (
        Wording(request.chat_template, stored.folder, start, end),
        request.reading.format == "pairs",
    )
    word = partial(_pair, wording) if has_pairs else partial(_prompt, wording, request.needs_answers)
    reader = Reader(shard.inputs, request.reading, partial(_as_line, word))
    counts, odd, digest = Counts(), Irregularities(), new_digest()
    progress, size = ByteProgress(reader.size), 0

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    with (
        write_indexed(shard.prefix, vocabulary.size, with_sums=True) as writer,
        summing(f"{shard.prefix}.mask") as mask_sums,
        output_file(Path(f"{shard.prefix}.mask")) as mask,
        summing(shard.prefix + RECORDS) as record_sums,
        output_file(Path(shard.prefix + RECORDS)) as records,
        inputs_unchanged(shard.inputs),
    ):
        for batch in reader.batches():
            # The last rows are held out, and a file may be sorted.
            lines = random.Random(0).sample(batch.texts, len(batch.texts))
            fit = _fit_pair if has_pairs else _fit_prompt
            for row in filter(None, (fit(json.loads(each), encode, request.context, odd) for each in lines)):
                (tokens, flags), line = _as_chat(row), json.dumps(row).encode() + b"\n"
                writer.add(tokens, np.array([len(tokens)]))
                for file, sums, content in ((mask, mask_sums, flags), (records, record_sums, line)):
                    file.write(content)
                    sums.add(content)
                digest.update(line)
                counts.documents, counts.tokens = counts.documents + 1, counts.tokens + len(tokens)
                size += len(line)
            counts.bytes += sum(map(len, lines))
            progress.update(reader.position, counts.bytes)
    for problem in reader.bad.first:
        note(f"Skipped {problem}.")
    return TokenizedShard(
        key=shard.key,
        prefix=shard.prefix,
        counts=counts,
        irregular=reader.irregular.model_copy(update=odd.model_dump(exclude_defaults=True)),
        encoder="tokenizers",
        format_checked=True,
        digest=digest.hexdigest(),
        rows=counts.documents,
        records_size=size,
        is_summed=True,
    ).measured()


def _as_line(word: Callable[[Row], Row], record: Row) -> str:
    try:
        return json.dumps(
            word(json.loads(replace_surrogates(json.dumps(record, ensure_ascii=False, default=str))))
        )
    except BadChat as problem:
        return Problem(problem)


def _pair(wording: Wording, record: Row) -> Row:
    prompt, *answers, is_plain = read_pair(record)
    return {
        "asked": prompt,
        "prompt": wording.prompt(record, prompt, is_plain),
        "wholes": [wording.whole(record, prompt, each, is_plain) for each in answers],
    }


def _prompt(wording: Wording, needs_answer: bool, record: Row) -> Row:
    if needs_answer and all(record.get(name) in (None, "") for name in RIGHT_ANSWER_FIELDS):
        raise BadChat('there is no "answer" or "solution", which the reward named answer checks against')
    prompt = read_prompt(record)
    return {"asked": prompt, "prompt": wording.prompt(record, prompt), "columns": record}


def _fit_pair(pair: Row, encode: Encode, context: int, odd: Irregularities) -> Row | None:
    """Counts in `odd` what it cuts or leaves out."""
    prompt, chosen, rejected = map(encode, (pair["prompt"], *pair["wholes"]))
    # A prompt's last token may merge with the answer's first.
    shared = shared_length(prompt, chosen, rejected)
    if shared >= context:
        odd.unanswered += 1
        return None
    if chosen[:context] == rejected[:context]:
        odd.tied += 1
        return None
    odd.truncated += max(len(chosen), len(rejected)) > context
    answers = {"chosen_ids": chosen[shared:context], "rejected_ids": rejected[shared:context]}
    return {"asked": pair["asked"], "prompt_ids": prompt[:shared]} | answers


def _fit_prompt(row: Row, encode: Encode, context: int, odd: Irregularities) -> Row | None:
    ids = encode(row["prompt"])
    odd.unanswered += len(ids) > context
    return row | {"prompt_ids": ids} if len(ids) <= context else None


def _as_chat(row: Row) -> tuple[np.ndarray, bytes]:
    """The tokens and their flags, by which `evaluate` measures the loss of the chosen answers."""
    tokens = np.array([*row["prompt_ids"], *row.get("chosen_ids", [])], np.int64)
    flags = (LEARNED * (np.arange(len(tokens)) >= len(row["prompt_ids"]))).astype(np.uint8)
    flags[0] = STARTS_CHAT | STARTS_ROW
    return tokens, flags.tobytes()
