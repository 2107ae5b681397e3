"""Templates with a stand-in for their tokenizers, which has only the special tokens."""

import json
import re
from pathlib import Path

from jobs.data.chat.masks import mask_chat
from jobs.data.chat.records import read_chat
from jobs.data.chat.rendering import Template
from tests.conftest import unavailable

TRL = Path(__file__).parents[3] / ".tools/trl/trl/chat_templates"
DEFAULT = (Path(__file__).parents[3] / "data/templates/chatml.jinja").read_text()
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>]+?[|\uff5c]>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>"
)
_PORT = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "p"}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "d", "parameters": _PORT}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"port": "Oslo"}}}


def template_of(source, folder):
    tokens = sorted({*_SPECIAL.findall(source), "<s>", "</s>"})
    added = [{"content": text, "id": number} for number, text in enumerate(tokens)]
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    return Template(source, folder)


def published(name, folder):
    if not TRL.exists():
        unavailable("Needs TRL's templates: run .ci/install-peers.")
    return template_of((TRL / f"{name}.jinja").read_text("utf-8"), folder)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(texts)]


def with_a_call(call=CALL, content=""):
    question, answer = turns("When?", "At noon.")
    result = {"role": "tool", "content": "12:00", "name": "tide", "tool_call_id": "abcdefghi"}
    return [question, {"role": "assistant", "content": content, "tool_calls": [call]}, result, answer]


def learnt(template, record):
    masked = mask_chat(template, read_chat(record))
    return [masked.text[start:stop] for start, stop in masked.spans]
