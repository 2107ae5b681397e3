"""Records: the small files, written last, that alone mean that work is done."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import UNFINGERPRINTED
from jobs.contract.paths import Roots, StoredPath, dump_relative, load_absolute, load_relative

R = TypeVar("R", bound="Record")
_RELATIVE_PATHS = 2
"""The format of a stored record that holds relative paths, which the first release must refuse."""


class Record(BaseModel):
    """The base of every stored record. A field that holds a path must be a `StoredPath`.

    A new field needs a default, so that stored records stay readable. Any other change needs a new `format`.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = 1

    def paths(self) -> list[str]:
        """The outputs that this record vouches for."""
        return []

    def sizes(self) -> dict[str, int | None]:
        """Each file that it vouches for, with its size. None stands for any size above 0."""
        return dict.fromkeys(self.paths())

    def encode(self, path: str = "", workdir: str = "") -> bytes:
        """The content to store at `path`. Its paths are made relative if that is in `workdir`."""
        text = self.model_dump_json(indent=1)
        if (roots := Roots.of(path, workdir)) and dump_relative(self, roots) != text:
            text = dump_relative(self.model_copy(update={"format": _RELATIVE_PATHS}), roots)
        return text.encode() + b"\n"

    @classmethod
    def decode(cls: type[R], content: bytes, path: str, workdir: str = "") -> R:
        """The record that was read from `path`, with absolute paths. Raises `Mistake` if it is damaged."""
        try:
            fields = json.loads(content)
            stored_format = fields.get("format", 1) if isinstance(fields, dict) else 1
            if stored_format > _RELATIVE_PATHS:
                raise Mistake(f"{path} was written by a newer pretrain-flows. Upgrade to read it.")
            if stored_format == _RELATIVE_PATHS:
                return load_relative(cls, fields | {"format": 1}, path, workdir)
            return load_absolute(cls, fields, path, workdir)
        except (ValidationError, ValueError, TypeError) as error:
            raise Mistake(f"{path} is damaged. Remove it to have its work done again.") from error

    @classmethod
    def if_whole(cls: type[R], content: bytes | None, path: str, workdir: str = "") -> R | None:
        """Like `decode`, but return None for a missing or damaged record. A newer format is still refused."""
        try:
            return None if content is None else cls.decode(content, path, workdir)
        except Mistake as error:
            # Only the error for a damaged record is raised from another exception.
            if error.__cause__ is None:
                raise
            return None


FileSizes = Annotated[dict[str, int], UNFINGERPRINTED]
"""The sizes of files, by their names in one folder."""
SizesByPath = Annotated[dict[StoredPath, int], UNFINGERPRINTED]


def measure(folder: str | Path, names: Iterable[str]) -> dict[str, int]:
    """The sizes of a folder's files, by their names."""
    return {name: Path(folder, name).stat().st_size for name in names}
