"""The hashes that name outputs for the values that made them."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

UNFINGERPRINTED = object()
"""Marks a field that decides no output, and so no fingerprint: `Annotated[int, UNFINGERPRINTED]`."""


@dataclass(frozen=True)
class FirstDefault:
    """Marks a setting whose default has been improved: `Annotated[int, FirstDefault(600)] = 300`.

    Stored fingerprints leave out the value that was the default first, so this remembers it.
    """

    value: Any


def first_default(field: FieldInfo) -> Any:
    """The value that a stored run has if it says nothing of this field."""
    marked = (each.value for each in field.metadata if isinstance(each, FirstDefault))
    return next(marked, field.get_default(call_default_factory=True))


def is_improved(field: FieldInfo) -> bool:
    return any(isinstance(each, FirstDefault) for each in field.metadata)


def fingerprint(*parts: Any) -> str:
    """A short hash of what determines an output.

    A setting at its first default is left out, so that neither adding a setting nor improving a default
    orphans finished work.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, BaseModel):
            return changed_values(value)
        raise TypeError(f"{type(value).__name__} has no stable fingerprint")

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=plain).encode()).hexdigest()[:12]


def changed_values(model: BaseModel) -> dict[str, Any]:
    """The model's fingerprinted values that differ from their first defaults, as JSON has them."""
    values = model.model_dump(mode="json", exclude_defaults=True, exclude=_unfingerprinted(model))
    for name, field in type(model).model_fields.items():
        value = getattr(model, name)
        if UNFINGERPRINTED in field.metadata:
            continue
        if is_improved(field):
            values.pop(name, None)
            if value != first_default(field):
                values |= model.model_dump(mode="json", include={name})
        elif isinstance(value, BaseModel) and _has_improved_default(value):
            values.pop(name, None)
            if (inner := changed_values(value)) or not isinstance(field.default, BaseModel):
                values[name] = inner
    return values


def _has_improved_default(model: BaseModel) -> bool:
    sections = (value for _, value in model if isinstance(value, BaseModel))
    fields = type(model).model_fields.values()
    return any(map(is_improved, fields)) or any(map(_has_improved_default, sections))


def _unfingerprinted(model: BaseModel) -> dict[str, Any] | None:
    """The marked fields, also of the models that are its fields, as pydantic's `exclude`."""
    marked: dict[str, Any] = {}
    for name, field in type(model).model_fields.items():
        if UNFINGERPRINTED in field.metadata:
            marked[name] = True
        elif isinstance(value := getattr(model, name), BaseModel) and (inner := _unfingerprinted(value)):
            marked[name] = inner
    return marked or None
