"""Where a shard's documents came from: the two files that lie beside its tokens."""

from bisect import bisect_right

from pydantic import BaseModel

from jobs.contract.paths import StoredPath
from jobs.contract.records import Record

ORIGINS = ".origins"
"""Eight bytes for each document of the `.idx`: its member's number times 2**32, plus its record's from 1."""
SOURCES = ".sources.json"
"""A `ShardSources`."""
RECORD_BITS = 32


class HashedFile(BaseModel):
    file: StoredPath
    """As the user knows it: a path, or an address without its query and login."""
    bytes: int | None = None
    sha256: str | None = None
    """None if the file was gone when its extracted text was tokenized."""


class Members(BaseModel):
    """A file, or a stretch of the files in an archive. They are numbered through the whole shard."""

    first: int
    label: StoredPath
    unnamed_from: int = 0
    """Where the label is the archive's: the place of the first of these in it, from 1."""


class ShardSources(Record):
    files: list[HashedFile] = []
    members: list[Members] = []
    removed: dict[str, int] = {}
    """How many documents curation removed, by reason."""
    redacted: dict[str, int] = {}

    def place_of(self, origin: int) -> tuple[str, int]:
        """The file and the record."""
        member, record = divmod(origin, 1 << RECORD_BITS)
        own = self.members[bisect_right(self.members, member, key=lambda each: each.first) - 1]
        inside = f" (file {own.unnamed_from + member - own.first})" if own.unnamed_from else ""
        return own.label + inside, record
