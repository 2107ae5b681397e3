"""Which characters of a rendered chat are the assistant's, found in time that is linear in its turns.

The chat is rendered a second time with a numbered mark at both ends of each text. Without its marks that
must be the real rendering, so each text's place is known and is never searched for. An answer lies between
its neighbours' places. It begins after what the template writes to prompt it, and ends with the template's
ending.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from jobs.data.chat.records import REASONING, BadChat, Chat, Message, function_of
from jobs.data.chat.rendering import Span, Template, shared_start

_THINK_END = "</think>"
_FIX = "Give a data.chat_template that keeps it, or take it out of the data"
_BLANK = re.compile(r"(\s|</?think>)*")
Place = tuple[int, str]
"""A message's number, and `content` or `reasoning`."""


@dataclass(frozen=True)
class Masked:
    text: str
    spans: list[Span]
    """The ranges of characters that are learnt, in order."""


def mask_chat(template: Template, chat: Chat) -> Masked:
    try:
        located = _whole(template, chat)
    except _Unmarkable:
        if not template.is_marked:
            raise
        return Masked(template.render(chat), _marks_alone(template, chat))
    answers = dict(_answers(template, located))
    if template.is_marked and located.text == template.render(chat):
        spans = _by_marks(template, chat, located.text, answers)
    else:
        spans = [answers[turn] for turn in located.chat.learnt]
    if any(start >= stop for turn, (start, stop) in answers.items() if turn in located.chat.learnt):
        raise BadChat(f"the chat template leaves nothing of an answer. {_FIX}")
    return _with_ends(template, located, spans)


def _marks_alone(template: Template, chat: Chat) -> list[Span]:
    """For a template that rewrites the texts, so that only its own marks say where they are."""
    marks = template.marks(chat)
    answers = [turn for turn, each in enumerate(chat.messages) if each["role"] == "assistant"]
    if answers == chat.learnt:
        return marks
    if len(marks) != len(answers):
        raise BadChat("only some of its answers are learnt, so each needs one {% generation %} block")
    by_turn = dict(zip(answers, marks, strict=True))
    return [by_turn[turn] for turn in chat.learnt]


class _Unmarkable(BadChat):
    """The template treats the text otherwise once it has marks."""


@dataclass(frozen=True)
class _Located:
    chat: Chat
    text: str
    places: dict[Place, Span]
    """Where the template last wrote each text, if it did."""


def _locate(template: Template, chat: Chat, prompts: bool = False, hides_last: bool = False) -> _Located:
    """With `hides_last`, the template can't tell the last answer's reasoning, and so can't drop it."""
    plain = template.render(chat, prompts=prompts)
    tag = next(tag for number in count() if (tag := f"Zq{number}z") not in plain)
    messages = [_marked(each, f"{tag}{number}") for number, each in enumerate(chat.messages)]
    if hides_last:
        last = chat.messages[-1] | {"content": chat.messages[-1]["content"].replace(_THINK_END, f"{tag}T")}
        plain = template.render(chat, [*chat.messages[:-1], last]).replace(f"{tag}T", _THINK_END)
        messages[-1]["content"] = messages[-1]["content"].replace(_THINK_END, f"{tag}T")
    text, places = _without_marks(template.render(chat, messages, prompts), tag)
    if text != plain and (system := chat.messages[0])["role"] == "system":
        # Templates read switches out of it, such as SmolLM3's /no_think. No answer's place depends on it.
        text, places = _without_marks(template.render(chat, [system, *messages[1:]], prompts), tag)
        if plain != template.render(chat, chat.messages[1:], prompts):
            places[0, "content"] = (0, 0)
    if text != plain:
        raise _Unmarkable(
            "the assistant's text can't be told from the template's. Mark it with {% generation %}"
        )
    return _Located(chat, plain, places)


def _without_marks(marked: str, tag: str) -> tuple[str, dict[Place, Span]]:
    pieces = re.split(rf"{tag}(\d+)([cr])([se])", marked.replace(f"{tag}T", _THINK_END))
    places, size = dict[Place, Span](), 0
    for text, number, kind, side in zip(*[iter(pieces)] * 4, strict=False):
        size, key = size + len(text), (int(number), "content" if kind == "c" else "reasoning")
        places[key] = (size if side == "s" else places.get(key, (size, size))[0], size)
    return "".join(pieces[::4]), places


def _marked(message: Message, tag: str) -> Message:
    content, changes = message["content"], {}
    if message["role"] != "assistant":
        return message | {
            "content": _wrapped(content, f"{tag}c", inside_tags=True) or f"{content}{tag}cs{tag}ce"
        }
    if reasoning := _wrapped(message.get(REASONING[0], ""), f"{tag}r"):
        changes = dict.fromkeys(REASONING, reasoning)
    thought, end, said = content.rpartition(_THINK_END)
    start, opening, thought = thought.partition("<think>") if "<think>" in thought else ("", "", thought)
    thought, said = _wrapped(thought, f"{tag}r") or thought, _wrapped(said, f"{tag}c") or said
    return message | changes | {"content": start + opening + thought + end + said}


def _wrapped(text: str, tag: str, inside_tags: bool = False) -> str:
    """Nothing if there is no text. Templates trim whitespace and look for tags, so those stay outside."""
    if not text.strip():
        return ""
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    if inside_tags and (found := re.fullmatch(r"<(\w+)>(.+)</\1>", text[start:stop], re.DOTALL)):
        start, stop = start + found.start(2), start + found.end(2)
    return f"{text[:start]}{tag}s{text[start:stop]}{tag}e{text[stop:]}"


def _whole(template: Template, chat: Chat) -> _Located:
    """The rendering in which nothing of the record is lost."""
    located = _locate(template, chat)
    first = chat.messages[0]
    if first["role"] == "system" and first["content"].strip() and (0, "content") not in located.places:
        located = _locate(template, _as_at_inference(template, chat))
    last = len(located.chat.messages) - 1
    if _reasoning(located.chat.messages[last]) and (last, "reasoning") not in located.places:
        located = _locate(template, _with_inline_reasoning(template, located.chat), hides_last=True)
    for loss in _losses(template, located):
        raise BadChat(f"the chat template drops {loss}. {_FIX}")
    return located


def _reasoning(message: Message) -> str:
    inline = message["content"].rpartition(_THINK_END)[0].rpartition("<think>")[2]
    return (message.get(REASONING[0]) or inline).strip() if message["role"] == "assistant" else ""


def _as_at_inference(template: Template, chat: Chat) -> Chat:
    """Mistral's templates put the system prompt in the last question, but only while that is unanswered."""
    system, *messages = chat.messages
    asked = max((number for number, each in enumerate(messages) if each["role"] == "user"), default=0)
    messages[asked] = messages[asked] | {"content": f"{system['content']}\n\n{messages[asked]['content']}"}
    with suppress(BadChat):
        prompts = (
            template.render(chat, each, True) for each in (messages[: asked + 1], chat.messages[: asked + 2])
        )
        if len(set(prompts)) == 1:
            return replace(chat, messages=messages, learnt=[turn - 1 for turn in chat.learnt])
    return chat


def _with_inline_reasoning(template: Template, chat: Chat) -> Chat:
    *earlier, last = chat.messages
    if not (last.get(REASONING[0]) and "think>" in template.source):
        return chat
    content = f"<think>\n{last[REASONING[0]].strip()}\n{_THINK_END}\n\n{last['content']}"
    plain = {key: value for key, value in last.items() if key not in REASONING}
    return replace(chat, messages=[*earlier, plain | {"content": content}])


def _losses(template: Template, located: _Located) -> Iterator[str]:
    """Name what the record has and the text lacks. Tool calls are looked for in their own turns."""
    chat, last = located.chat, len(located.chat.messages) - 1
    for number, message in enumerate(chat.messages):
        is_answer, is_call = message["role"] == "assistant", "tool_calls" in message
        said = message["content"].rpartition(_THINK_END)[2] if is_answer else message["content"]
        is_earlier_thought = is_call and number < last and template.shows_text_beside_last_call
        if said.strip() and (number, "content") not in located.places and not is_earlier_thought:
            yield (
                "the text beside a tool call" if is_call else f"a message of the role {message['role']!r:.40}"
            )
    if _reasoning(chat.messages[last]) and (last, "reasoning") not in located.places:
        yield "the last answer's reasoning"
    names = [str(function_of(tool).get("name", "")) for tool in chat.tools or ()]
    if names and (
        located.text == _without_tools(template, chat) or any(n not in located.text for n in names)
    ):
        yield 'the "tools"'


def _without_tools(template: Template, chat: Chat) -> str:
    with suppress(BadChat):
        return template.render(replace(chat, tools=None))
    return ""


def _answers(template: Template, located: _Located) -> Iterator[tuple[int, Span]]:
    """Each of the assistant's messages that follows a prompt, by its number."""
    messages, text, prompter, end = located.chat.messages, located.text, _Prompter(template, located), 0
    for turn, (message, limit) in enumerate(zip(messages, _next_places(located), strict=True)):
        own = [
            located.places[key] for key in ((turn, "reasoning"), (turn, "content")) if key in located.places
        ]
        if message["role"] != "assistant":
            end = max([end, *(stop for _, stop in own)])
            continue
        first = min([limit, *(start for start, _ in own)])
        said = max([end, *(stop for _, stop in own)])
        start = _start(text, end, first, prompter.before(turn, end)) if turn else first
        end = (
            len(text)
            if turn == len(messages) - 1
            else _end(template, text, max(start, said), limit, messages[turn : turn + 2])
        )
        _require_calls(message, text[start:end])
        yield turn, (start, end)


def _next_places(located: _Located) -> list[int]:
    """For each message, where the first text of a later one begins."""
    starts = [len(located.text)]
    for turn in reversed(range(1, len(located.chat.messages))):
        own = (
            located.places[key][0]
            for key in ((turn, "reasoning"), (turn, "content"))
            if key in located.places
        )
        starts.append(min([starts[-1], *own]))
    return starts[::-1]


class _Prompter:
    """Tells what the template writes between a message's text and the answer that it then asks for."""

    def __init__(self, template: Template, located: _Located) -> None:
        self._template, self._located = template, located
        self._by_role: dict[str, str] = {}
        messages = located.chat.messages
        self._opening = messages[: next(n for n, each in enumerate(messages) if each["role"] == "assistant")]

    def before(self, turn: int, position: int) -> str:
        messages = self._located.chat.messages
        if (role := messages[turn - 1]["role"]) == "assistant":
            return self._header()
        known = self._by_role.get(role)
        # It can differ by message, as where a tool's result is followed by its call's id.
        if known is None or not self._located.text.startswith(known, position):
            self._by_role[role] = self._after(self._excerpt(turn))
        return self._by_role[role]

    def _excerpt(self, turn: int) -> list[Message]:
        """The chat's opening, and the messages since the answer before. A template wants no less."""
        messages = self._located.chat.messages
        before = next((n for n in range(turn - 1, -1, -1) if messages[n]["role"] == "assistant"), turn)
        return self._opening + messages[before:turn]

    def _after(self, messages: list[Message]) -> str:
        asked = _locate(self._template, replace(self._located.chat, messages=messages), prompts=True)
        return asked.text[max((stop for _, stop in asked.places.values()), default=0) :]

    def _header(self) -> str:
        if "" not in self._by_role:
            chat = self._located.chat
            asked, unasked = (self._template.render(chat, self._opening, each) for each in (True, False))
            self._by_role[""] = asked[len(shared_start(asked, unasked)) :]
        return self._by_role[""]


def _start(text: str, position: int, first: int, prompt: str) -> int:
    """`first` is where the answer's own text begins, which no header reaches past."""
    if not text.startswith(prompt, position, first):
        prompt = shared_start(prompt, text[position : min(first, position + 2 * len(prompt))])
    return position + len(prompt)


def _end(template: Template, text: str, position: int, limit: int, pair: list[Message]) -> int:
    """Where an earlier answer ends. `position` is the end of its text, and `pair` has the next message."""
    message, following = pair
    if "tool_calls" not in message:
        ending, blank = template.endings[0], _BLANK.match(text, position, limit)
        assert blank
        # An empty answer has no place, so some of its header may still lie ahead.
        reach = blank.end() + len(ending) if message["content"].strip() else limit
        found = text.find(ending, position, reach) if ending.strip() else -1
        return (
            found + len(ending) if found >= 0 else position + len(shared_start(ending, text[position:limit]))
        )
    # An argument may hold the ending's text too, so the last one counts unless another answer is in between.
    search, pick = (text.find, min) if following["role"] == "assistant" else (text.rfind, max)
    ends = [
        at + len(each)
        for each in template.endings
        if each.strip() and (at := search(each, position, limit)) >= 0
    ]
    if not ends:
        raise _Unmarkable(
            "the chat template doesn't end a tool call, so the model would never stop after one"
        )
    return pick(ends)


def _require_calls(message: Message, written: str) -> None:
    """Each call's name, keys and simple values must be there, as often as the calls have them."""
    needed = Counter[str]()
    for function in (call["function"] for call in message.get("tool_calls", ())):
        given = function["arguments"] if isinstance(function["arguments"], dict) else {}
        texts = (each for each in (function["name"], *given, *given.values()) if isinstance(each, str))
        needed.update(words := {each for each in texts if re.fullmatch(r"[\w.-]+", each, re.ASCII)})
        if any(written.count(word) < needed[word] for word in words):
            raise BadChat(f"the chat template drops the call of {function['name']!r:.60}. {_FIX}")


def _by_marks(template: Template, chat: Chat, text: str, answers: dict[int, Span]) -> list[Span]:
    """The template's own marks, without headers or answers that aren't learnt, and with each answer's end."""
    spans, turns, learnt = [], iter(answers.items()), set(chat.learnt)
    turn, (start, end) = next(turns)
    for first, stop in template.marks(chat):
        while first >= end and (following := next(turns, None)):
            turn, (start, end) = following
        if stop <= start or first >= end:
            spans.append((first, stop))
        elif turn in learnt:
            lacks_end = not template.token.search(text, first, stop) and template.token.match(
                text[stop:end].lstrip()
            )
            spans.append((max(first, start), end if lacks_end else stop))
    return spans


def _with_ends(template: Template, located: _Located, spans: list[Span]) -> Masked:
    """See that each answer is learnt with a token on which the model can stop."""
    if template.token.search(template.last_ending):
        return Masked(located.text, spans)
    if marker := re.search(r"<[^<>\s]{3,}>", template.last_ending):
        raise BadChat(
            f"the chat template ends an answer with {marker[0]}, which is no token of its own. "
            "Add it to data.special_tokens"
        )
    text, last = located.text, len(located.chat.messages) - 1
    if located.chat.learnt != [last] or not template.eos:
        raise BadChat(
            "the chat template ends an answer with no special token, so the model would never stop. "
            "Put {{ eos_token }} after each of the assistant's messages"
        )
    return Masked(text + template.eos, [*spans[:-1], (spans[-1][0], len(text + template.eos))])
