"""Preference pairs and prompts in the forms that people have them, and their text for a model."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from jobs.data.chat.records import BadChat, Message, given_as, is_answer, read_chat
from jobs.data.chat.rendering import Template

Turns = str | list[Message]
ANSWERS = ("chosen", "rejected")
PROMPT_FIELDS = (
    "prompt",
    "question",
    "instruction",
    "problem",
    "query",
    "input",
    "messages",
    "conversations",
)
RIGHT_ANSWER_FIELDS = ("answer", "solution", "ground_truth", "target")
_FOR_THE_TEMPLATE = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "history")


def read_prompt(record: dict[str, Any]) -> Turns:
    """An answer at the end of its messages is left out, since the model is to give that."""
    name = next((name for name in PROMPT_FIELDS if record.get(name) not in (None, "", [])), "")
    prompt = _turns(record, name) if name else ""
    if isinstance(prompt, list):
        prompt = prompt[: len(prompt) - len(list(takewhile(is_answer, reversed(prompt))))]
    elif more := [record[each] for each in ("input", "context") if each != name and record.get(each)]:
        prompt = "\n\n".join([prompt, *map(str, more)]) if prompt else ""
    if not prompt:
        raise BadChat('there is no "prompt", "question", "instruction", "problem" or "messages" to answer')
    return prompt


def read_pair(record: dict[str, Any]) -> tuple[Turns, Turns, Turns, bool]:
    """The prompt, the two answers, and whether they are pieces of one text that no template may part."""
    if lacking := [name for name in ANSWERS if record.get(name) is None]:
        raise BadChat(f'there is no "{lacking[0]}", and train.trl.method takes "chosen" and "rejected"')
    chosen, rejected = (_turns(record, name) for name in ANSWERS)
    if type(chosen) is not type(rejected):
        raise BadChat('one of "chosen" and "rejected" is text, and the other is messages')
    if isinstance(chosen, list) and isinstance(rejected, list) and not is_answer(chosen[0]):
        shared = shared_length(chosen[:-1], rejected[:-1])
        if not (shared and is_answer(chosen[shared]) and is_answer(rejected[shared])):
            raise BadChat('"chosen" and "rejected" answer different prompts')
        return chosen[:shared], chosen[shared:], rejected[shared:], False
    if isinstance(chosen, str) and isinstance(rejected, str) and not any(map(record.get, PROMPT_FIELDS)):
        texts = {
            name: value for name, value in record.items() if isinstance(value, str) and name not in ANSWERS
        }
        if other := next((name for name, value in texts.items() if " " in value or "?" in value), ""):
            raise BadChat(f'there is no "prompt". Is it in "{other}"? Rename that field, or remove it')
        if not (start := chosen[: shared_length(chosen, rejected)].rpartition(" ")[0]):
            raise BadChat('there is no "prompt", and "chosen" and "rejected" begin differently')
        return start, chosen[len(start) :], rejected[len(start) :], True
    return read_prompt(record), chosen, rejected, False


def shared_length(*sequences: Sequence[Any]) -> int:
    """For how many items they all begin alike."""
    columns = zip(*sequences, strict=False)
    return len(list(takewhile(lambda items: items.count(items[0]) == len(items), columns)))


def _turns(record: dict[str, Any], name: str) -> Turns:
    value = given_as(record, name)
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str) or (
        isinstance(value, list) and value and all(isinstance(each, dict) for each in value)
    ):
        return value
    raise BadChat(f'"{name}" is neither text nor a list of messages')


class Wording:
    """Puts a prompt and an answer as the model reads them: in its chat template, if it has one."""

    def __init__(self, template: str, tokenizer_dir: str, start: str, end: str) -> None:
        self.template, self._start, self._end = Template(template, tokenizer_dir), start, end

    def prompt(self, record: dict[str, Any], prompt: Turns, is_plain: bool = False) -> str:
        if is_plain or self._is_plain(prompt, ""):
            return self._plain(record, prompt)
        chat = read_chat(self._as_chat(record, prompt, "-"))
        return self.template.render(chat, chat.messages[:-1], prompts=True)

    def whole(self, record: dict[str, Any], prompt: Turns, answer: Turns, is_plain: bool = False) -> str:
        """It ends with the token on which the model is to stop."""
        if is_plain or self._is_plain(prompt, answer):
            text = self._plain(record, prompt) + str(answer)
            is_ended = self.template.source and text.rstrip().endswith(self._endings)
            return text if is_ended else text.removesuffix(self._end) + self._ending(prompt)
        text = self.template.render(read_chat(self._as_chat(record, prompt, answer)))
        return text if self._endings else text.removesuffix(self._end) + self._end

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        """The tokens with which the template ends an answer."""
        stops = self.template.stop_ids() if self.template.source else []
        return tuple(
            text for stop in stops for text, token in self.template.token_ids.items() if token == stop
        )

    def _ending(self, prompt: Turns) -> str:
        is_templated = self._endings and self.template.token.search(str(prompt))
        return self._endings[0] if is_templated else self._end

    def _is_plain(self, prompt: Turns, answer: Turns) -> bool:
        """Text that has a template's tokens in it already doesn't get them twice."""
        is_text = isinstance(prompt, str) and isinstance(answer, str)
        if not (is_text or self.template.source):
            raise BadChat(
                "it has messages, and the model has no chat template. "
                "Tune it on chats first, or give data.chat_template"
            )
        return is_text and (not self.template.source or any(each in str(prompt) for each in self._endings))

    def _plain(self, record: dict[str, Any], prompt: Turns) -> str:
        system = record.get("system") or record.get("system_prompt")
        return self._start + (f"{system}\n\n" if system else "") + str(prompt).removeprefix(self._start)

    @staticmethod
    def _as_chat(record: dict[str, Any], prompt: Turns, answer: Turns) -> dict[str, Any]:
        return {name: record.get(name) for name in _FOR_THE_TEMPLATE} | {
            "prompt": prompt,
            "completion": answer,
        }
