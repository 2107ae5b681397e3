"""What a tiktoken file lacks: the rule that splits text before merging, and the special tokens.

Each family has its own, so they are taken from the files beside it. The flow does that before any job.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

Read = Callable[[str], bytes]
"""Gives the content of a file in the same folder, by its name."""
_RANKS = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
_PATTERN_NAME = re.compile(r"(?i)pat_?str|pretokenize_regex|(\w+_)?pattern")
_LLAMA_3_RANKS, _LLAMA_3_HEADER = 128_000, "<|start_header_id|>"


class TiktokenRule(BaseModel):
    """The defaults stand for Llama 3's, which transformers' converter has built in."""

    pattern: str = ""
    normalizes: bool = False
    """Text is brought to Unicode's NFC first."""
    special_tokens: dict[int, str] = {}
    """By id, those of a tokenizer.json."""


def is_tiktoken(content: bytes) -> bool:
    return bool(_RANKS.match(content))


def find_rule(path: str, names: Collection[str], read: Read) -> TiktokenRule:
    """`names` are the files in the folder of the tiktoken file at `path`."""
    config = _json(names, read, "tokenizer_config.json")
    found = [_of_definition(_json(names, read, "tokenizer.json"))]
    found += [TiktokenRule(pattern=v) for k, v in config.items() if _PATTERN_NAME.fullmatch(k) and _splits(v)]
    programs = sorted(name for name in names if re.fullmatch(r"tokeniz\w*\.py", name))
    found += [rule for name in programs for rule in _of_program(read(name))]
    patterns = {rule.pattern for rule in found if rule}
    if found[0] or len(patterns) == 1:
        return next(filter(None, found))
    is_metas = "params.json" in names and len(read(path.rpartition("/")[2]).splitlines()) == _LLAMA_3_RANKS
    if not patterns and (is_metas or _LLAMA_3_HEADER in json.dumps(config)):
        return TiktokenRule()
    raise Mistake(
        f"{path} is a tiktoken file, which doesn't say how to split text, and the files beside it give "
        f"{'several rules' if patterns else 'no rule'}.\nName the model's tokenizer.json, or put its rule "
        'in a tokenizer_config.json there, as {"pat_str": "..."}.',
        Cause.TOKENIZER_CHANGED,
    )


def _json(names: Collection[str], read: Read, name: str) -> dict[str, Any]:
    try:
        content = json.loads(read(name)) if name in names else {}
    except ValueError as error:
        raise Mistake(f"The {name} beside the tiktoken file is not JSON ({error}).") from error
    return content if isinstance(content, dict) else {}


def _splits(text: Any) -> bool:
    """Every such rule has a branch for whitespace."""
    return isinstance(text, str) and "|" in text and "\\s" in text


def _of_definition(definition: dict[str, Any]) -> TiktokenRule | None:
    splitter = definition.get("pre_tokenizer") or {}
    steps = [each for each in splitter.get("pretokenizers", [splitter]) if each.get("type") == "Split"]
    if len(steps) != 1 or "Regex" not in steps[0]["pattern"]:
        return None
    return TiktokenRule(
        pattern=steps[0]["pattern"]["Regex"],
        normalizes="NFC" in json.dumps(definition.get("normalizer")),
        special_tokens={each["id"]: each["content"] for each in definition.get("added_tokens", [])},
    )


def _of_program(source: bytes) -> Iterator[TiktokenRule]:
    """The program is a stranger's, so it is only parsed."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                is_rule = _PATTERN_NAME.fullmatch(ast.unparse(target).rpartition(".")[2])
                if is_rule and _splits(pattern := _text_of(node.value)):
                    yield TiktokenRule(pattern=pattern, normalizes=b"NFC" in source)


def _text_of(node: ast.expr) -> Any:
    """A literal, or literals that are joined as in `"|".join([...])`."""
    with suppress(ValueError, TypeError, AttributeError):
        match node:
            case ast.Call(func=ast.Attribute(value=separator, attr="join"), args=[parts]):
                return ast.literal_eval(separator).join(ast.literal_eval(parts))
        return ast.literal_eval(node)
    return None
