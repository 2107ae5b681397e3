"""FineWeb's rules for lines (Penedo et al. 2024), after those of C4 that it uses (Raffel et al. 2020)."""

import re
from collections.abc import Mapping

from jobs.contract.filters import Document, Filter, register_filter
from jobs.contract.languages import WITHOUT_FULL_STOPS, WITHOUT_SPACES

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_NOTICE = re.compile("javascript|terms of use|(?:privacy|cookie) policy|use(?:s| of)? cookies")
_WORDS_OF_NOTICES = (b"javascript", b"terms of use", b" policy", b" cookies")
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{2}")
_FULL_STOPS = ".!?\u3002\uff01\uff1f\uff0e\uff61\u061f\u06d4\u0964\u0965\u0589\u1362\u104b\u17d4\u0f0d\u203c"
_NEXT_SENTENCE = re.compile(rf"[.!?][\"')]*\s+\S|[{_FULL_STOPS[3:]}]\s*\w")
_TOKEN = re.compile(r"\w+|[^\w\s]")
_LEAST_SENTENCES, _LONGEST_WORD, _SHORT_LINE, _SHORT_UNSPACED_LINE = 5, 1000, 30, 10


def _kept_lines(content: bytes) -> list[str]:
    text, lowered = content.decode(), content.lower()
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if len(line.split(None, 2)) > 2 or (line and _is_unspaced_prose(line))]
    if max(map(len, lines), default=0) > _LONGEST_WORD:
        lines = [
            each for each in lines if max(map(len, each.split())) <= _LONGEST_WORD or _UNSPACED.search(each)
        ]
    if any(word in lowered for word in _WORDS_OF_NOTICES):
        lines = [line for line in lines if not _NOTICE.search(line.lower())]
    if _CITATION.search(text):
        lines = [left for line in lines if (left := _CITATION.sub("", line)).strip()]
    return lines


def _is_unspaced_prose(line: str) -> bool:
    return not line.isascii() and len(line) > 5 and bool(_UNSPACED.search(line))


def _cleaned(text: bytes) -> bytes:
    return "\n".join(_kept_lines(text)).strip().encode()


def _broken_rule_of_c4(lines: list[str], text: str) -> str:
    if "{" in text:
        return "c4: curly bracket"
    if b"lorem ipsum" in text.encode().lower():
        return "c4: lorem ipsum"
    if len(lines) < _LEAST_SENTENCES:
        sentences = sum(1 + len(_NEXT_SENTENCE.findall(line)) for line in lines)
        return "c4: too few sentences" * (sentences < _LEAST_SENTENCES)
    return ""


def _broken_rule_of_fineweb(lines: list[str], text: str, language: str) -> str:
    count, has_spaces = len(lines), language not in WITHOUT_SPACES
    if sum([line[-1] in _FULL_STOPS for line in lines]) < 0.12 * count and language not in WITHOUT_FULL_STOPS:
        return "fineweb: lines without punctuation"
    short = _SHORT_LINE if has_spaces else _SHORT_UNSPACED_LINE
    if sum([len(line) <= short for line in lines]) > 0.67 * count:
        return "fineweb: short lines"
    characters = len(text) - count + 1
    if characters - sum(map(len, set(lines))) > 0.01 * characters:
        return "fineweb: repeated lines"
    # Counting tokens is slow, and only very short lines can break this rule.
    if has_spaces and characters < 60 * count and count - 1 > 0.3 * len(_TOKEN.findall(text)):
        return "fineweb: a list"
    return ""


def _judge(document: Document) -> str:
    lines = _kept_lines(document.text)
    text = "\n".join(lines).strip()
    rule = _broken_rule_of_c4(lines, text)
    if rule == "c4: too few sentences" and document.language in WITHOUT_FULL_STOPS and lines:
        rule = ""
    if not (rule := rule or _broken_rule_of_fineweb(lines, text, document.language)):
        document.text = text.encode()
    return rule


@register_filter("fineweb", clean=_cleaned)
def fineweb(name: re.Match[str], files: Mapping[str, str]) -> Filter:
    return lambda documents: list(map(_judge, documents))
