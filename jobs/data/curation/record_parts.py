"""A chat, a pair or a prompt as a text for curation, in parts that are compared one by one.

Otherwise a long system prompt would make near duplicates of all its chats, and one prompt of all its pairs.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from jobs.data.chat.preferences import Turns, read_pair, read_prompt
from jobs.data.chat.records import BadChat, Message, read_chat
from jobs.data.documents import values_of

BETWEEN_PARTS = " \u00a6\x1e"
"""It holds a word, so that an exact duplicate has each of its words in the same part."""
_LABELS = ("id", "idx", "index", "uid", "uuid", "prompt_id", "source")
_EDGE_WORDS = 8
Parts = Callable[[dict[str, Any]], list[str]]


def _chat(record: dict[str, Any]) -> list[str]:
    chat = read_chat(record)
    system, answers = (
        [each for each in chat.messages if each["role"] == role] for role in ("system", "assistant")
    )
    asked = [each for each in chat.messages if each["role"] not in ("system", "assistant")]
    return [_said(system) + _dumped(chat.tools), _said(asked), _said(answers)]


def _pair(record: dict[str, Any]) -> list[str]:
    prompt, chosen, rejected, _ = read_pair(record)
    return [*_system_and_rest(record, prompt), _said(chosen), _said(rejected)]


def _prompt(record: dict[str, Any]) -> list[str]:
    """A reward may read any other column, such as the tests that an answer must pass."""
    prompt = read_prompt(record)
    others = {name: value for name, value in record.items() if name not in _LABELS and value != prompt}
    return [*_system_and_rest(record, prompt), _dumped(others)]


def _system_and_rest(record: dict[str, Any], prompt: Turns) -> list[str]:
    beside = values_of([record.get("system"), record.get("system_prompt")]) + _dumped(record.get("tools"))
    history = values_of(record.get("history"))
    if isinstance(prompt, str):
        return [beside, history + prompt]
    system = [each for each in prompt if "system" in (each.get("role"), each.get("from"))]
    return [beside + _said(system), history + _said([each for each in prompt if each not in system])]


def _said(turns: Turns) -> str:
    return turns if isinstance(turns, str) else "\n".join(map(_words_of, turns))


def _words_of(message: Message) -> str:
    said = {key: value for key, value in message.items() if key not in ("role", "from", "tool_calls", "id")}
    return values_of(said) + _dumped(message.get("tool_calls"))


def _dumped(value: Any) -> str:
    return " " + json.dumps(value, ensure_ascii=False, sort_keys=True, default=str) if value else ""


_FORMATS: dict[str, tuple[Parts, int]] = {"chat": (_chat, 3), "pairs": (_pair, 4), "prompts": (_prompt, 3)}


def part_count(data_format: str) -> int:
    return _FORMATS[data_format][1] if data_format in _FORMATS else 1


def gist(parts: list[bytes]) -> bytes:
    """What near duplicates must have exactly alike, since a few words there make another example.

    A question about a long passage stands at its start or its end, and a result at the end of an answer.
    """
    asked, *answers = (part.lower().split() for part in parts[1:])
    results = (re.findall(rb"\b\d+\b", b" ".join(each[-_EDGE_WORDS:])) for each in answers)
    return b"|".join(map(b" ".join, [asked[:_EDGE_WORDS], asked[-_EDGE_WORDS:], *results]))


def text_of_records(data_format: str) -> Callable[[Any], str]:
    """A reader's `as_text`. Every record gives a text, and tokenizing is left to refuse the bad ones."""
    return partial(_as_text, *_FORMATS[data_format]) if data_format in _FORMATS else values_of


def _as_text(parts_of: Parts, count: int, record: dict[str, Any]) -> str:
    try:
        parts = parts_of(record)
    except BadChat:
        parts = [_dumped(record)] * count
    return BETWEEN_PARTS.join(part.replace("\x1e", " ") for part in parts)
