"""Chat records in the forms that people have them, read as one form: OpenAI's messages."""

import ast
import json
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
CHAT_FIELDS = (
    *("messages", "conversations", "conversation", "prompt", "completion", "response"),
    *("instruction", "input", "output", "history", "system", "tools", "functions", "chat_template_kwargs"),
    *("context", "system_prompt", "question", "answer"),
)
COLUMN_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)
"""The fields of a question and its answer."""
_BESIDE_A_QUESTION = ("input", "context")
"""Alpaca's and Dolly's names for the text that a question is about."""
REASONING = ("reasoning_content", "thinking", "reasoning")
"""The names under which templates look for a message's reasoning."""
_PRINTED_MESSAGES = re.compile(r"\[?\{'(role|content|from|value)': ")
"""As pandas writes a list into a CSV file."""
_ROLES = {
    **{name: name for name in ("system", "user", "assistant", "tool", "function_call")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}


class BadChat(Exception):
    """Why a record is bad. It continues a sentence that names the file and line."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """Each has a `content` that is text. A tool call's `arguments` are an object where they are JSON."""
    learnt: list[int]
    """The places of the answers that have a loss."""
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """More variables for the template, such as `enable_thinking`."""


def read_chat(record: dict[str, Any]) -> Chat:
    prompt, rest = _turns(record)
    tools = _tools(record)
    system = _given(record, "system", "system_prompt")
    messages = [_message(each, tools) for each in (*prompt, *rest)]
    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, _message({"role": "system", "content": system}, tools))
    elif system and messages[0]["content"] != system:
        raise BadChat('it has both a "system" and another system message')
    weights = [_weight(each.pop("weight", each.pop("train", 1))) for each in messages]
    answers = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
    if not (learnt := [n for n in answers if n and n >= len(messages) - len(rest) and weights[n]]):
        unweighted = " with a weight of 1" * (not all(weights))
        raise BadChat(f"no message of the assistant's{unweighted} follows a prompt")
    options = _decoded(_given(record, "chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise BadChat('"chat_template_kwargs" is not an object')
    # Later messages teach nothing, and with them a template would write the last answer as an earlier one.
    return Chat(messages[: learnt[-1] + 1], learnt, tools, options)


def without_padding(value: Any) -> Any:
    """A table gives each object every key that any has, as null."""
    if isinstance(value, dict):
        return {key: without_padding(each) for key, each in value.items() if each is not None}
    return [without_padding(each) for each in value] if isinstance(value, list) else value


def given_as(record: dict[str, Any], *names: str) -> Any:
    """The first of these fields that it has. A list or an object may be JSON text, as in a CSV cell."""
    value = _decoded(written := _given(record, *names))
    if isinstance(value, str) and _PRINTED_MESSAGES.match(value):
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError, RecursionError) as error:
            raise BadChat("it has messages as Python prints them. Save them as JSON") from error
    parts = value if isinstance(value, list) else [value]
    is_messages = parts and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in parts)
    return parts if is_messages else written


def is_answer(message: Message) -> bool:
    return _role(_given(message, "role", "from")) in ("assistant", "function_call")


def _given(record: dict[str, Any], *names: str) -> Any:
    return next((record[name] for name in names if record.get(name) is not None), None)


def _decoded(value: Any) -> Any:
    """The value of JSON text. Any other value stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _turns(record: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """The messages that are only the prompt, and the others."""
    for name in ("messages", "conversations", "conversation"):
        if record.get(name) is not None:
            return [], _with_answer(_listed(_decoded(record[name]), name), record)
    for asked, answered in COLUMN_PAIRS:
        if record.get(asked) is not None and record.get(answered) is not None:
            question = record[asked]
            more = [record[name] for name in _BESIDE_A_QUESTION if name != asked and record.get(name)]
            if more and isinstance(question, str):
                question = "\n\n".join(_text(each, "user") for each in (question, *more) if each)
            prompt, answer = (
                _listed(question, asked, "user"),
                _listed(record[answered], answered, "assistant"),
            )
            return ([], _history(record) + prompt + answer) if record.get("history") else (prompt, answer)
    if "chosen" in record:
        raise BadChat('it is a pair of "chosen" and "rejected", which is for train.engine: trl')
    raise BadChat(
        'there is neither "messages", nor "prompt" and "completion", nor "conversations", '
        'nor "instruction" and "output" (data.format is chat)'
    )


def _with_answer(messages: list[Message], record: dict[str, Any]) -> list[Message]:
    """Some sets keep the last answer in a field beside the messages."""
    answer = _given(record, "completion", "response", "output")
    if answer and messages and _role(_given(messages[-1], "role", "from")) != "assistant":
        return [*messages, *_listed(answer, "completion", "assistant")]
    return messages


def _history(record: dict[str, Any]) -> list[Message]:
    pairs = _decoded(record["history"])
    if not (isinstance(pairs, list) and all(isinstance(each, list) and len(each) == 2 for each in pairs)):
        raise BadChat('"history" is not a list of pairs of a question and an answer')
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _listed(value: Any, name: str, role: str = "") -> list[Message]:
    if role and isinstance(value, str | int | float):
        return [{"role": role, "content": value}]
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise BadChat(f'"{name}" is not {"text or " * bool(role)}a list of messages')
    return value


def _message(written: Message, tools: list[Any] | None) -> Message:
    known = ("role", "from", "content", "value", "tool_calls", "function_call", *REASONING)
    role, content = _role(_given(written, "role", "from")), _given(written, "content", "value")
    calls = _decoded(_given(written, "tool_calls", "function_call"))
    if role == "function_call":
        role, calls, content = "assistant", _decoded(content), ""
    reasoning = next((written[name] for name in REASONING if written.get(name)), "")
    if isinstance(content, list) and (thoughts := [each for each in content if _is_thought(each)]):
        reasoning = reasoning or "".join(str(_given(each, "text", *REASONING) or "") for each in thoughts)
        content = [each for each in content if not _is_thought(each)]
    if content is None and not (calls or reasoning):
        raise BadChat('a message lacks a "content" that is text')
    message = {key: value for key, value in written.items() if key not in known and value is not None}
    message |= {"role": role, "content": _text(content, role)}
    if calls:
        message["tool_calls"] = [
            _call(each, tools) for each in (calls if isinstance(calls, list) else [calls])
        ]
    return message | (dict.fromkeys(REASONING, _text(reasoning, role)) if reasoning else {})


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in REASONING


def _role(written: Any) -> str:
    """A turn of the `Assistant` would be rendered under that name, and not be learnt."""
    if not isinstance(written, str):
        raise BadChat('a message lacks a "role" that is text')
    return _ROLES.get(unicodedata.normalize("NFKC", written).strip().rstrip(".:").lower(), written)


def _text(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    if all(isinstance(each, dict) and isinstance(each.get("text"), str) for each in parts):
        return "".join(each["text"] for each in parts)
    if role == "tool" or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False)
    if all(isinstance(each, str) for each in parts):
        return "".join(parts)
    raise BadChat("a message's \"content\" has a part that isn't text, such as an image")


def _weight(weight: Any) -> bool:
    if weight not in (0, 1):
        raise BadChat(f'a message\'s "weight" is {weight!r:.20}, and must be 0 or 1')
    return bool(weight)


def _call(written: Any, tools: list[Any] | None) -> Message:
    call = _decoded(written)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadChat('a tool call lacks a "name"')
    arguments = _decoded(given := _given(function, "arguments", "parameters") or {})
    if not isinstance(arguments, dict):
        arguments = given
    elif (declared := _parameters(function["name"], tools)) is not None:
        # A table that was saved as JSON keeps its padding, which only the tool's own parameters tell apart.
        arguments = {key: value for key, value in arguments.items() if value is not None or key in declared}
    own = {key: call[key] for key in ("id",) if call.get(key) is not None}
    return own | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parameters(name: str, tools: list[Any] | None) -> dict[str, Any] | None:
    for function in map(function_of, tools or ()):
        if function.get("name") == name and isinstance(schema := function.get("parameters"), dict):
            return schema.get("properties") or {}
    return None


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _tools(record: dict[str, Any]) -> list[Any] | None:
    if not (listed := _decoded(_given(record, "tools", "functions"))):
        return None
    tools = [_decoded(each) for each in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(each, dict) for each in tools):
        raise BadChat('"tools" is not a list of objects, nor JSON text of one')
    return [_tool(each) for each in tools]


def _tool(written: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in function_of(written).items() if value is not None}
    if isinstance(schema := _decoded(function.get("parameters")), dict):
        function["parameters"] = _schema(schema)
    if "name" not in function:
        return written
    return (written if "function" in written else {"type": "function"}) | {"function": function}


def _schema(schema: Any) -> Any:
    """Null is padding anywhere in a JSON schema but as a value for the parameter itself."""
    if not isinstance(schema, dict):
        return schema
    return {k: _schema(v) for k, v in schema.items() if v is not None or k in ("default", "const")}
