"""Records: the small files, written last, that alone mean that work is done."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from jobs.contract.errors import Mistake

R = TypeVar("R", bound="Record")
UNFINGERPRINTED = object()
"""Marks a field that decides no output, and so no fingerprint: `Annotated[int, UNFINGERPRINTED]`."""


class Record(BaseModel):
    """A new field needs a default, so that stored records stay readable. Any other change raises `format`."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = 1

    def paths(self) -> list[str]:
        """The outputs that this record vouches for."""
        return []

    def sizes(self) -> dict[str, int | None]:
        """Each file that it vouches for, with its size. None: all that is known is that it isn't empty."""
        return dict.fromkeys(self.paths())

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def decode(cls: type[R], content: bytes, path: str) -> R:
        try:
            fields = json.loads(content)
            if isinstance(fields, dict) and fields.get("format", 1) > cls.model_fields["format"].default:
                raise Mistake(f"{path} was written by a newer pretrain-flows. Upgrade to read it.")
            return cls.model_validate(fields)
        except (ValidationError, ValueError, TypeError) as error:
            raise Mistake(f"{path} is damaged. Remove it to have its work done again.") from error

    @classmethod
    def if_whole(cls: type[R], content: bytes | None, path: str) -> R | None:
        """None for a record that is missing or damaged. One from a newer release is still refused."""
        try:
            return None if content is None else cls.decode(content, path)
        except Mistake as error:
            # Only damage has a cause.
            if error.__cause__ is None:
                raise
            return None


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


FileSizes = Annotated[dict[str, int], UNFINGERPRINTED]


def measure(folder: str | Path, names: Iterable[str]) -> dict[str, int]:
    """The sizes of a folder's files, by their names."""
    return {name: Path(folder, name).stat().st_size for name in names}
