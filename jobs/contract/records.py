"""Records: the small files, written last, that alone mean that work is done."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import UNFINGERPRINTED

R = TypeVar("R", bound="Record")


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


FileSizes = Annotated[dict[str, int], UNFINGERPRINTED]


def measure(folder: str | Path, names: Iterable[str]) -> dict[str, int]:
    """The sizes of a folder's files, by their names."""
    return {name: Path(folder, name).stat().st_size for name in names}
