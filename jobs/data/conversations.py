"""Chat records, and the text that a template makes of them, with the assistant's parts marked."""

import json
import unicodedata
from pathlib import Path
from typing import Any

from jobs.contract.errors import Mistake

CHAT_FIELDS = ("messages", "prompt", "completion", "tools")
Message = dict[str, Any]
_ROLES = ("system", "user", "assistant", "tool")


class BadChat(Exception):
    """Why a record is bad. It continues a sentence that names the file and line."""


def _as_messages(value: Any, field: str, role: str = "") -> list[Message]:
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise BadChat(f'"{field}" is not {"text or " * bool(role)}a list of messages')
    for each in value:
        if not isinstance(each.get("role"), str) or not (
            isinstance(each.get("content"), str) or each.get("tool_calls")
        ):
            raise BadChat(f'a message in "{field}" lacks a "role", or a "content" that is text')
    # A table gives each message every key that any has.
    given = ({key: part for key, part in each.items() if part is not None} for each in value)
    return [each | {"role": _role(each["role"])} for each in given]


def _role(written: str) -> str:
    """A turn of the `Assistant` would be rendered under that name, and not be learnt."""
    usual = unicodedata.normalize("NFKC", written).strip().rstrip(".:").lower()
    return usual if usual in _ROLES else written


def messages_of(record: dict[str, Any]) -> tuple[list[Message], int]:
    """Return the record's messages, and how many of them are only the prompt."""
    if record.get("messages") is not None:
        return _as_messages(record["messages"], "messages"), 0
    if record.get("prompt") is None or record.get("completion") is None:
        raise BadChat('there is neither "messages", nor "prompt" and "completion" (data.format is chat)')
    prompt = _as_messages(record["prompt"], "prompt", "user")
    return prompt + _as_messages(record["completion"], "completion", "assistant"), len(prompt)


class Template:
    def __init__(self, source: str, tokenizer_dir: str) -> None:
        config = json.loads(Path(tokenizer_dir, "tokenizer_config.json").read_bytes())
        self._source = source
        self._tokens = {name: value for name, value in config.items() if name.endswith("s_token")}
        self._tokens |= {name: config[name] for name in ("pad_token", "unk_token") if name in config}

    def apply(self, record: dict[str, Any]) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the ranges of its characters that are to be learnt."""
        (messages, first), tools = messages_of(record), record.get("tools")
        turns = [n for n, each in enumerate(messages) if n >= first and each["role"] == "assistant"]
        if not turns or not turns[0]:
            raise BadChat("no message of the assistant's follows a prompt")
        text, marked = self._render(messages, tools)
        if marked:
            return text, marked[-len(turns) :] if first else marked
        spans: list[tuple[int, int]] = []
        for turn in turns:
            spans.append(self._span(text, messages[: turn + 1], tools, spans[-1][1] if spans else 0))
        return text, spans

    def _span(self, text: str, messages: list[Message], tools: Any, after: int) -> tuple[int, int]:
        """What the last of these messages adds to its prompt."""
        prompt, whole = self._render(messages[:-1], tools, prompts=True)[0], self._render(messages, tools)[0]
        if text.startswith(whole) and whole.startswith(prompt):
            return len(prompt), len(whole)
        # Some templates write a turn differently once it isn't the last, as Qwen 3 drops its reasoning.
        content = messages[-1].get("content", "").rpartition("</think>")[2].strip()
        question = messages[-2].get("content", "").strip()
        asked = text.find(question, after)
        if not content or asked < 0 or (start := text.find(content, asked + len(question))) < 0:
            raise BadChat(
                "the assistant's text can't be found in the template's. Mark it with {% generation %}"
            )
        ending = whole[whole.rfind(content) + len(content) :]
        end = start + len(content) + (len(ending) if text.startswith(ending, start + len(content)) else 0)
        return len(prompt) if text.startswith(prompt) else start, end

    def _render(self, messages: list[Message], tools: Any, prompts: bool = False) -> tuple[str, Any]:
        import jinja2
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, marked = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self._source,
                return_assistant_tokens_mask="endgeneration" in self._source,
                add_generation_prompt=prompts,
                **self._tokens,
            )
        except jinja2.TemplateSyntaxError as error:
            raise Mistake(f"data.chat_template: line {error.lineno}: {error.message}") from error
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadChat(f"the chat template refuses it: {error}") from error
        return texts[0], marked[0] if marked else []
