"""A chat template, and what a few probe chats show of how it writes and ends the assistant's turns."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from jobs.contract.errors import Mistake
from jobs.data.chat.records import BadChat, Chat, Message

Span = tuple[int, int]
_ID = "call00001"
"""Mistral's templates take only ids of nine characters."""
_QUESTION, _ANSWER, _LATER, _NAME, _VALUE = "Qxq", "Axa", "Lxl", "nxn", "Vxv"
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _NAME,
            "description": "d",
            "parameters": {
                "type": "object",
                "properties": {"k": {"type": "string", "description": "d"}},
                "required": ["k"],
            },
        },
    }
]
_DATE = re.compile(r"""strftime_now\((["'])([^"']*)\1\)""")
_CALL_FORMS = (("", False), (None, False), ("", True), (None, True))
"""What a template may want as a call's missing content, and whether it wants the arguments as JSON text."""


class Template:
    def __init__(self, source: str, tokenizer_dir: str | Path) -> None:
        config = json.loads(Path(tokenizer_dir, "tokenizer_config.json").read_bytes())
        definition = json.loads(Path(tokenizer_dir, "tokenizer.json").read_bytes())
        self.source, self.is_marked = source, "endgeneration" in source
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        tokens = {name: config[name] for name in names if isinstance(config.get(name), str)}
        self.eos: str = tokens.get("eos_token", "")
        self.token_ids = {each["content"]: each["id"] for each in definition["added_tokens"]}
        whole = sorted((text for text in self.token_ids if text.strip()), key=len, reverse=True)
        self.token = re.compile("|".join(map(re.escape, whole)) or "(?!)")
        """Matches the tokenizer's added tokens."""
        self._variables = tokens
        # One date for all renderings, which are compared with each other.
        self._dated = _DATE.sub(lambda call: json.dumps(datetime.now().strftime(call[2])), source)

    def render(self, chat: Chat, messages: list[Message] | None = None, prompts: bool = False) -> str:
        """The text of the chat, or of other `messages` with its tools. `prompts` adds an answer's header."""
        messages = self._with_calls(messages or chat.messages, self._call_form)
        text = self._render(chat, messages, prompts)[0]
        if messages[-1]["role"] != "assistant":
            return text
        return text.removesuffix(self._unasked_header) + self._unwritten_ends["tool_calls" in messages[-1]]

    @cached_property
    def _unasked_header(self) -> str:
        """Llama 3's first template ends every chat with the header of one more answer."""
        lead, _, ending = self._raw(_plain()[:2]).rpartition(_ANSWER)
        header = ending[found.end() :].lstrip() if (found := self.token.search(ending)) else ""
        return header if header and lead.rstrip().endswith(header.rstrip()) else ""

    @cached_property
    def _unwritten_ends(self) -> tuple[str, str]:
        """GLM's templates close nothing, and its models stop on the next role's token. For text and calls."""

        def next_token(messages: list[Message], word: str) -> str:
            last, earlier = (self._raw(each).rpartition(word)[2] for each in (messages[:2], messages))
            found = self.token.match(earlier.removeprefix(last).lstrip())
            return found[0] if found else ""

        if self._raw(_plain()[:2]).rpartition(_ANSWER)[2].strip():
            return "", ""
        return next_token(_plain(), _ANSWER), next_token(_called(), _VALUE)

    def _raw(self, messages: list[Message]) -> str:
        with suppress(BadChat):
            return self._render(_probe(messages), self._with_calls(messages, self._call_form))[0]
        return ""

    def marks(self, chat: Chat) -> list[Span]:
        """What its `{% generation %}` blocks hold."""
        return self._render(chat, self._with_calls(chat.messages, self._call_form), marks=True)[1]

    def _render(
        self, chat: Chat, messages: list[Message], prompts: bool = False, marks: bool = False
    ) -> tuple[str, list[Span]]:
        import jinja2
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, marked = render_jinja_template(
                [messages],
                tools=chat.tools,
                chat_template=self._dated,
                return_assistant_tokens_mask=marks,
                add_generation_prompt=prompts,
                **self._variables | chat.options,
            )
        except jinja2.TemplateSyntaxError as error:
            raise Mistake(f"data.chat_template: line {error.lineno}: {error.message}") from error
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadChat(f"the chat template refuses it: {error}") from error
        return texts[0], marked[0] if marked else []

    @staticmethod
    def _with_calls(messages: list[Message], form: tuple[str | None, bool]) -> list[Message]:
        def as_wanted(call: Message) -> Message:
            function = call["function"]
            if not form[1] or isinstance(function["arguments"], str):
                return call
            text = json.dumps(function["arguments"], ensure_ascii=False)
            return call | {"function": function | {"arguments": text}}

        return [
            each
            | {"content": each["content"] or form[0], "tool_calls": [*map(as_wanted, each["tool_calls"])]}
            if "tool_calls" in each
            else each
            for each in messages
        ]

    @cached_property
    def _call_form(self) -> tuple[str | None, bool]:
        """The first with which a call is written whole, and not as Python prints a dict."""
        for form in _CALL_FORMS:
            with suppress(BadChat):
                text = self._render(_probe(_called()), self._with_calls(_called(), form))[0]
                if _VALUE in text and f"'{_VALUE}'" not in text:
                    return form
        return _CALL_FORMS[0]

    def _between(self, messages: list[Message], start: str, stop: str = "") -> str | None:
        """What it writes after the probe's word `start`, up to `stop` or to the end."""
        with suppress(BadChat):
            _, found, rest = self.render(_probe(messages), messages).rpartition(start)
            return (rest.partition(stop)[0] if stop else rest) if found else None
        return None

    @cached_property
    def last_ending(self) -> str:
        """What follows the text of a chat's last answer."""
        return self._between(_plain()[:2], _ANSWER) or ""

    @cached_property
    def endings(self) -> list[str]:
        """What may close an answer that isn't the last: one of text, and one of tool calls."""
        called = _called()
        after_text = self._between(_plain(), _ANSWER, _LATER) or ""
        after_call, after_last_call = self._between(called, _VALUE, _LATER), self._between(called[:2], _VALUE)
        closed = shared_start(after_call or "", after_last_call or "")
        last_token = [found.start() for found in self.token.finditer(closed)][-1:]
        of_text = shared_start(after_text, self.last_ending)
        # gpt-oss closes an earlier answer with another token than the last.
        if not self.token.search(of_text) and self.token.search(self.last_ending):
            of_text = after_text[: found.end()] if (found := self.token.search(after_text)) else of_text
        return [of_text, *(closed[start:] for start in last_token)]

    @cached_property
    def shows_text_beside_last_call(self) -> bool:
        """Such text is then reasoning to it, if it leaves that out of an earlier call."""
        question, call, _ = _called()
        return self._between([question, call | {"content": _ANSWER}], _ANSWER) is not None

    def stop_ids(self) -> list[int]:
        """The tokens after which a model that was tuned with it has nothing more to say."""
        found = [*self._ids(self.last_ending)][:1] + [
            token for each in self.endings[1:] for token in self._ids(each)
        ]
        return list(dict.fromkeys(found))

    def _ids(self, text: str) -> Iterator[int]:
        return (self.token_ids[each] for each in self.token.findall(text))


_PIECE = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]|\w+|.", re.DOTALL)


def shared_start(one: str, other: str) -> str:
    """What both begin with, without a part of a word or of a tag."""
    pairs = zip(_PIECE.finditer(one), _PIECE.finditer(other), strict=False)
    shared = takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)
    return "".join(piece[0] for piece, _ in shared)


def _probe(messages: list[Message]) -> Chat:
    return Chat(messages, [], _TOOLS if any("tool_calls" in each for each in messages) else None)


def _plain() -> list[Message]:
    turns = (("user", _QUESTION), ("assistant", _ANSWER), ("user", _LATER))
    return [{"role": role, "content": text} for role, text in turns]


def _called() -> list[Message]:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"k": _VALUE}}}
    return [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": _LATER, "name": _NAME, "tool_call_id": _ID},
    ]
