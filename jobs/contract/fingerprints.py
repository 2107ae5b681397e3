"""The hashes that name outputs for the values that made them."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel

UNFINGERPRINTED = object()
"""Marks a field that decides no output, and so no fingerprint: `Annotated[int, UNFINGERPRINTED]`."""


def fingerprint(*parts: Any) -> str:
    """A short hash of what determines an output.

    Settings at their default are left out, so that adding a setting doesn't orphan finished work.
    It follows that the default of a fingerprinted setting can never change.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, BaseModel):
            return value.model_dump(mode="json", exclude_defaults=True, exclude=_unfingerprinted(value))
        raise TypeError(f"{type(value).__name__} has no stable fingerprint")

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=plain).encode()).hexdigest()[:12]


def _unfingerprinted(model: BaseModel) -> dict[str, Any] | None:
    """The marked fields, also of the models that are its fields, as pydantic's `exclude`."""
    marked: dict[str, Any] = {}
    for name, field in type(model).model_fields.items():
        if UNFINGERPRINTED in field.metadata:
            marked[name] = True
        elif isinstance(value := getattr(model, name), BaseModel) and (inner := _unfingerprinted(value)):
            marked[name] = inner
    return marked or None
