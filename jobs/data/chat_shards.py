"""One shard of chats, tokenized and packed into sequences, none of which cuts a chat in two.

The `.bin` and `.idx` hold each chat as a document. `PREFIX.mask` has a byte of flags for each token.
"""

import bisect
import json
import random
from typing import Any, NamedTuple

import numpy as np

from jobs.contract.shards import Irregularities, ShardRequest, TokenizedShard, TokenizeRequest
from jobs.data.chat.masks import mask_chat
from jobs.data.chat.records import BadChat, read_chat
from jobs.data.chat.rendering import Template
from jobs.data.documents import replace_surrogates
from jobs.data.indexed import LEARNED, STARTS_CHAT, STARTS_ROW
from jobs.data.masked_shards import MaskedShard
from jobs.data.rows import Problem
from jobs.data.vocabulary import Vocabulary

_NEVER = 1 << 62


class _Chat(NamedTuple):
    tokens: np.ndarray
    flags: np.ndarray
    origin: int


def tokenize_chats(shard: ShardRequest, request: TokenizeRequest) -> TokenizedShard:
    vocabulary = Vocabulary.stored(request.tokenizer)
    template = Template(request.chat_template, request.tokenizer.folder)
    used = np.zeros(vocabulary.size, bool)
    with MaskedShard(shard, request, lambda record: _rendered(template, record)) as stored:
        for batch in stored.batches():
            rendered = list(map(json.loads, batch.texts))
            chats = _encode(rendered, batch.origins, vocabulary, request.context, stored.irregular)
            # A chat's last token is only a label.
            for row in pack([len(chat.tokens) - 1 for chat in chats], request.context):
                parts, marks, origins = zip(*(chats[number] for number in row), strict=True)
                tokens, flags = np.concatenate(parts), np.concatenate(marks)
                flags[0] |= STARTS_ROW
                used[tokens] = True
                stored.add_row(tokens, flags.tobytes(), list(map(len, parts)), origins)
                stored.digest.update(tokens.tobytes() + flags.tobytes())
            stored.counts.bytes += sum(len(text.encode()) for text, _ in rendered)
    return stored.record(special_ids=sorted(token for token in template.token_ids.values() if used[token]))


def _rendered(template: Template, record: dict[str, Any]) -> str:
    try:
        plain = json.loads(replace_surrogates(json.dumps(record, ensure_ascii=False, default=str)))
        masked = mask_chat(template, read_chat(plain))
    except BadChat as problem:
        return Problem(problem)
    return json.dumps([masked.text, masked.spans])


def _encode(
    rendered: list[Any], origins: list[int], vocabulary: Vocabulary, context: int, odd: Irregularities
) -> list[_Chat]:
    """Counts in `odd` what it cuts or leaves out."""
    encodings = vocabulary.tokenizer.encode_batch([text for text, _ in rendered], add_special_tokens=False)
    chats = []
    for encoding, (_, spans), origin in zip(encodings, rendered, origins, strict=True):
        tokens, (starts, ends) = np.array(encoding.ids, np.int64), np.array(encoding.offsets).reshape(-1, 2).T
        flags = (LEARNED * _overlapping(starts, ends, spans)).astype(np.uint8)
        flags[:1] = STARTS_CHAT
        if not (flags[: context + 1] & LEARNED).any():
            odd.unanswered += 1
            continue
        odd.truncated += len(tokens) > context + 1
        chats.append(_Chat(tokens[: context + 1], flags[: context + 1], origin))
    return chats


def _overlapping(starts: np.ndarray, ends: np.ndarray, spans: list[list[int]]) -> np.ndarray:
    """Which tokens have a character in one of the spans."""
    firsts, stops = np.array([*spans, [_NEVER, _NEVER]]).T
    # Some tokenizers give a space no width, and put it after its own character.
    starts = starts - (starts == ends)
    return ends > firsts[np.searchsorted(stops, starts, side="right")]


def pack(lengths: list[int], room: int) -> list[list[int]]:
    """Which go into each row: the longest first, each where it leaves the least room."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []
    for number in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        place = bisect.bisect_left(gaps, (lengths[number], 0))
        if place == len(gaps):
            gaps.append((room, len(rows)))
            rows.append([])
        gap, row = gaps.pop(place)
        rows[row].append(number)
        bisect.insort(gaps, (gap - lengths[number], row))
    # The last rows are held out, and mustn't be the shortest chats.
    random.Random(0).shuffle(rows)
    return rows
