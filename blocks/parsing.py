"""From what a user wrote to checked settings, or to a line that names the wrong key."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from blocks.yaml_file import DEEPEST, parse_value, read_yaml
from jobs.contract.errors import Mistake
from jobs.contract.suggest import did_you_mean

M = TypeVar("M", bound=BaseModel)
_MOST_ERRORS = 2


def parse_settings(model: type[M], values: Any, source: str = "") -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A union reports one error for each of its members, and the first says enough.
        by_key: dict[str, str] = {}
        for detail in sorted(error.errors(), key=lambda detail: detail["type"] == "missing"):
            key, text = _describe(model, values, detail)
            if not any(known.startswith(f"{key}.") for known in by_key):
                by_key.setdefault(key, text)
            if len(by_key) == _MOST_ERRORS:
                break
        lines = [f"{source}: {text}" if source else text for text in by_key.values()]
        raise Mistake("\n".join(lines)) from None


def read_settings(path: Path, *models: type[BaseModel]) -> dict[str, Any]:
    """A settings file's values, with each dotted key, as messages and `--set` spell them, in its section."""
    return dict(_nested(list(models), read_yaml(path), f"{path}: "))


def _nested(annotations: list[Any], value: Any, place: str) -> Any:
    if isinstance(value, list):
        return [_nested(_inside(annotations, 0), item, place) for item in value]
    if not isinstance(value, dict):
        return value
    section: dict[Any, Any] = {}
    for key, item in value.items():
        first, rest = _first_step(annotations, key)
        own = _nested(_inside(annotations, first), {rest: item} if rest else item, f"{place}{first}.")
        section = _joined(section, {first: own}, place)
    return section


def _first_step(annotations: list[Any], key: Any) -> tuple[Any, str]:
    """A dot in a name of the user's own, such as a corpus's or a label's, divides nothing."""
    first, _, rest = str(key).partition(".")
    inner = _inside(annotations, first) if rest else []
    fields = {name for each in inner for model in models_in(each) for name in model.model_fields}
    if any(get_origin(each) is dict for each in annotations):
        divides = rest.partition(".")[0] in fields
    else:
        divides = bool(fields) or any(get_origin(each) is dict for each in inner)
    return (first, rest) if divides else (key, "")


def _inside(annotations: list[Any], step: Any) -> list[Any]:
    return [inner for outer in annotations for inner in _step_into(outer, step)]


def _joined(section: dict[Any, Any], more: dict[Any, Any], place: str) -> dict[Any, Any]:
    for key, value in more.items():
        if section.get(key) is None:
            section[key] = value
        elif isinstance(section[key], dict) and isinstance(value, dict):
            section[key] = _joined(dict(section[key]), value, f"{place}{key}.")
        elif value is not None:
            raise Mistake(f"{place}{key} is given twice.")
    return section


def with_assignments(values: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """The values after each `a.b=value`."""
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()):
            raise Mistake(f'--set takes key=value, such as train.max_steps=200, not "{assignment}".')
        if key.count(".") >= DEEPEST:
            raise Mistake(f"--set: the key {key[:20]}... is nested more than {DEEPEST} levels deep.")
        values = _assigned(values, key.strip().split("."), parse_value(text.strip()))
    return values


def _assigned(section: Any, path: list[str], value: Any) -> dict[str, Any]:
    section = section if isinstance(section, dict) else {}
    first, *rest = path
    return section | {first: _assigned(section.get(first), rest, value) if rest else value}


def _describe(model: type[BaseModel], values: Any, detail: Any) -> tuple[str, str]:
    path = _written_path(values, detail["loc"])
    if detail["type"] == "missing":
        key = ".".join([*map(str, path), detail["loc"][-1]])
        return key, f"{key} is missing."
    key = ".".join(map(str, path))
    if detail["type"] == "extra_forbidden":
        return key, f'unknown key "{key}".{_better_key(model, path)}'
    if detail["type"] in ("value_error", "assertion_error"):
        reason = str(detail["ctx"]["error"])
        return key, f"{key + ': ' if key else ''}{reason}{'' if reason.endswith(('.', '?')) else '.'}"
    return key, f"{key or 'the settings'}: {_complaint(detail)}"


def _complaint(detail: Any) -> str:
    given, context = detail["input"], detail.get("ctx", {})
    if detail["type"] == "union_tag_invalid":
        given = context["tag"]
    if choices := re.findall(r"'([^']*)'", context.get("expected", context.get("expected_tags", ""))):
        return f'"{given}" is not one of {", ".join(choices)}.{did_you_mean(str(given), choices)}'
    if detail["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return f"should be a section of `key: value` lines, not {given!r:.60}."
    expected = detail["msg"].removeprefix("Input ").partition(", unable")[0].partition(", got")[0]
    return f"{expected[0].lower()}{expected[1:]}" + (
        "." if isinstance(given, dict) else f", not {given!r:.60}."
    )


def _written_path(values: Any, location: Sequence[Any]) -> list[Any]:
    """The error's place in the user's own keys, without the names of a union's members."""
    path = []
    for step in location:
        if (isinstance(values, dict) and step in values) or (
            isinstance(values, list) and isinstance(step, int)
        ):
            path.append(step)
            values = values[step]
    return path


def _better_key(model: type[BaseModel], path: list[Any]) -> str:
    annotations: list[Any] = [model]
    for step in path[:-1]:
        annotations = _inside(annotations, step)
    siblings = [
        name for annotation in annotations for each in models_in(annotation) for name in each.model_fields
    ]
    elsewhere = [key for key in _all_keys(model) if key.rpartition(".")[2] == path[-1]]
    close = did_you_mean(str(path[-1]), siblings)
    return f' Did you mean "{elsewhere[0]}"?' if elsewhere and not close else close


def _step_into(annotation: Any, step: Any) -> list[Any]:
    if get_origin(annotation) in (list, dict):
        return [get_args(annotation)[-1]]
    return [each.model_fields[step].annotation for each in models_in(annotation) if step in each.model_fields]


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    elif get_origin(annotation) not in (list, dict):
        for member in get_args(annotation):
            yield from models_in(member)


def _all_keys(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        yield from (f"{name}.{key}" for inner in models_in(field.annotation) for key in _all_keys(inner))
