"""One shard of preference pairs or of prompts, for the trl engine.

`PREFIX.records` has a line of JSON for each. The other files are those of chats, with a row for each line.
"""

import json
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jobs.contract.alignment import RECORDS
from jobs.contract.shards import Irregularities, ShardRequest, TokenizedShard, TokenizeRequest
from jobs.data.chat.preferences import RIGHT_ANSWER_FIELDS, Wording, read_pair, read_prompt, shared_length
from jobs.data.chat.records import BadChat
from jobs.data.documents import replace_surrogates
from jobs.data.indexed import LEARNED, STARTS_CHAT, STARTS_ROW
from jobs.data.masked_shards import MaskedShard, summed_file
from jobs.data.rows import Problem
from jobs.data.vocabulary import Vocabulary

Row = dict[str, Any]
Encode = Callable[[str], list[int]]


def tokenize_records(shard: ShardRequest, request: TokenizeRequest) -> TokenizedShard:
    stored, tokenizer = request.tokenizer, Vocabulary.stored(request.tokenizer).tokenizer
    start, end = (
        "" if each is None else str(tokenizer.id_to_token(each)) for each in (stored.start_id, stored.eod_id)
    )
    wording, has_pairs = (
        Wording(request.chat_template, stored.folder, start, end),
        request.reading.format == "pairs",
    )
    word = partial(_pair, wording) if has_pairs else partial(_prompt, wording, request.needs_answers)
    fit, size = _fit_pair if has_pairs else _fit_prompt, 0

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    with (
        MaskedShard(shard, request, partial(_as_line, word)) as rows,
        summed_file(shard.prefix + RECORDS) as write,
    ):
        for batch in rows.batches():
            # The last rows are held out, and a file may be sorted.
            for place in random.Random(0).sample(range(len(batch.texts)), len(batch.texts)):
                if row := fit(json.loads(batch.texts[place]), encode, request.context, rows.irregular):
                    (tokens, flags), line = _as_chat(row), json.dumps(row).encode() + b"\n"
                    rows.add_row(tokens, flags, [len(tokens)], [batch.origins[place]])
                    write(line)
                    rows.digest.update(line)
                    size += len(line)
            rows.counts.bytes += sum(map(len, batch.texts))
    return rows.record(records_size=size)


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
