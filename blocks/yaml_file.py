"""Reading YAML as its author meant it.

YAML 1.1 reads `1:00:00` as a number, `6e-4` as text, `no` as false and `010` as eight. Here only decimal
numbers, `true`, `false` and `null` are anything but text, and a key that is given twice is an error.
YAML 1.2, and so ruamel.yaml, won't do either: it reads `1.10` as 1.1, `007` as 7 and `2026-12-25` as a date.
"""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml
from yaml.reader import Reader, ReaderError

from jobs.contract.errors import Mistake

DEEPEST = 50
"""Levels of lists and sections."""
_LARGEST_FILE = 1 << 20
_MOST_VALUES = 100_000
_MOST_CHARACTERS = 4 << 20
_TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"
_TOO_MUCH = f"it holds more than {_MOST_VALUES:,} values or 4 MiB of text, with each alias written out"
_UNREADABLE = (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError)
"""PyYAML lets the last four through for a value that doesn't suit its tag, such as `!!bool maybe`."""
_TAG = "tag:yaml.org,2002:"
_LINE_START = re.compile(r"^[ \xa0-]*(?:[\w.-]+:[ \xa0]+)?", re.MULTILINE)
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9][0-9_]{0,30}",
    "float": r"[-+]?(?:[0-9][0-9_]*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?",
    "merge": r"<<",
}


class _Spelt:
    """A number that remembers its spelling, for a setting that takes text: `name: 1.10`, `shards: 07`."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _Int(_Spelt, int): ...


class _Float(_Spelt, float): ...


class _OverLimit(yaml.MarkedYAMLError): ...


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        # Reading that many values would take seconds, and each needs one of these marks.
        if sum(map(text.count, (",", ":", "- "))) > _MOST_VALUES:
            raise _OverLimit(problem=_TOO_MUCH)
        super().__init__(text)
        self._sizes: dict[yaml.Node, _Size] = {}
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as a copy of what it names, which a merge or a later dump makes it."""
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._sizes:
                mark: Any = event.start_mark
                raise _OverLimit(problem="an alias is inside what it names", problem_mark=mark)
            self._count(self._sizes[node], event)
            return node
        values, characters = self._values, self._characters
        self._count(_Size(1, len(getattr(event, "value", "")), 1), event)
        self._depth += 1
        composed: Any = super().compose_node(parent, index)
        self._depth -= 1
        depth = 1 + max((self._sizes[child].depth for child in _children(composed)), default=0)
        self._sizes[composed] = _Size(self._values - values, self._characters - characters, depth)
        return composed

    def _count(self, size: _Size, event: Any) -> None:
        self._values += size.values
        self._characters += size.characters
        if self._depth + size.depth > DEEPEST:
            raise _OverLimit(problem=_TOO_DEEP, problem_mark=event.start_mark)
        if self._values > _MOST_VALUES or self._characters > _MOST_CHARACTERS:
            raise _OverLimit(problem=_TOO_MUCH, problem_mark=event.start_mark)

    def construct_number(self, node: Any) -> int | float:
        plain, spelt = (int, _Int) if node.tag == _TAG + "int" else (float, _Float)
        number = plain(node.value.replace("_", ""))
        if str(number) == node.value:
            return number
        remembered = spelt(number)
        remembered.spelling = node.value
        return remembered

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f'"{key.value}" is given twice', problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor(_TAG + "int", _Loader.construct_number)
_Loader.add_constructor(_TAG + "float", _Loader.construct_number)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(_with_plain_spaces(_read_text(path)), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise Mistake(f"{path}{line}: {error.problem}.{advice}") from error
    except _UNREADABLE as error:
        raise Mistake(f"{path} is not YAML: {str(error).partition(chr(10))[0]:.200}.") from error
    if content is not None and not isinstance(content, dict):
        raise Mistake(f"{path} should hold `key: value` lines.")
    return content or {}


def parse_value(text: str) -> Any:
    """The value of `--set key=text`: a list, a mapping or a plain scalar, and otherwise the text itself."""
    is_scalar = text and any(re.fullmatch(_SCALARS[tag], text) for tag in ("null", "bool", "int", "float"))
    if is_scalar or text.startswith(("[", "{", '"', "'")):
        try:
            return yaml.load(text, _Loader)
        except _OverLimit as error:
            raise Mistake(f"--set: can't take {text[:20]}...: {error.problem}.") from error
        except _UNREADABLE:
            return text
    return text


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except FileNotFoundError as error:
        raise Mistake(f"{path} doesn't exist.{_similar_file(path)}") from error
    except OSError as error:
        raise Mistake(f"Can't read {path}: {error.strerror}.") from error
    if len(content) > _LARGEST_FILE:
        raise Mistake(f"{path} is over 1 MiB, too large for a settings file.")
    try:
        # PyYAML's reader decodes UTF-8 and UTF-16. It keeps a BOM, and marks the end with a NUL.
        return str(Reader(content).prefix(len(content))).strip("\ufeff\0")
    except ReaderError as error:
        if error.encoding != "utf-8":
            raise Mistake(f"{path} is not YAML: {error.reason}. Save the file as UTF-8 text.") from error
        line = content.count(b"\n", 0, error.position) + 1
        raise Mistake(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error


def _with_plain_spaces(text: str) -> str:
    """What is copied from a web page has no-break spaces in its indents and after its keys."""
    return _LINE_START.sub(lambda start: start[0].replace("\xa0", " "), text)


def _similar_file(path: Path) -> str:
    names = [sibling.name for sibling in path.parent.glob("*")]
    close = get_close_matches(path.name, names, n=1, cutoff=0.7)
    return f' Did you mean "{path.with_name(close[0])}"?' if close else ""
