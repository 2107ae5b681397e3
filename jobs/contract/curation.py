"""What the curate stage asks of its jobs, and the records that come back.

benchmarks → scan (each shard) → match (each range of keys) → confirm (each shard)

`quality.py` has the steps that may follow.
"""

from pydantic import BaseModel

from jobs.contract.curate_settings import CurateSettings
from jobs.contract.data import ReadingSettings
from jobs.contract.paths import StoredPath
from jobs.contract.records import Record, SizesByPath
from jobs.contract.settings import Settings
from jobs.contract.shards import Drops, Input, Irregularities

REASONS = ("exact", "near", "filtered", "contaminated", "language", "quality")
EXAMPLES_A_RULE = 3
KEYS_A_RANGE = 50_000_000
"""What one element of the join takes on."""
_KEYS_OF_A_SMALL_JOIN = 10_000_000


class Written(Record):
    file_sizes: SizesByPath = {}

    def paths(self) -> list[str]:
        return list(self.file_sizes)

    def sizes(self) -> dict[str, int | None]:
        return dict(self.file_sizes)


class Example(BaseModel):
    reason: str
    rule: StoredPath = ""
    """The name of a filter or a benchmark, which may be the path of its file."""
    document: int
    """Its number in its shard, from 0."""
    text: str
    """Its start."""
    original: tuple[int, int] | None = None
    """Of a duplicate: the shard, counted through all curated corpora, and the document that came first."""


class BenchmarkRequest(Settings):
    files: list[Input]
    tasks: list[str]
    task_dir: str = ""
    path: str
    by_field: bool = True
    """Otherwise only 13-grams of whole records count, as for a run that began so."""


class Benchmarks(Written):
    names: list[StoredPath] = []
    """The n-grams in its file refer to these by number."""
    too_short: list[int] = []
    """How many items of each have no text long enough to be found."""
    has_short_texts: bool = False


class ScanRequest(Settings):
    shards: dict[int, list[Input]]
    folder: str
    reading: ReadingSettings
    settings: CurateSettings
    filter_files: dict[str, str] = {}
    """The text of each file that a filter names."""
    benchmarks: Benchmarks | None = None
    domains: list[str] = []
    domain_files: list[Input] = []
    """These two are what `settings.block_domains` names."""


class Scanned(Written):
    documents: int = 0
    keys: int = 0
    rules: dict[str, dict[StoredPath, int]] = {}
    """How many documents were removed, by reason and rule."""
    examples: list[Example] = []
    irregular: Irregularities = Irregularities()
    languages: dict[str, tuple[int, int]] = {}
    """For each that is wanted, how many documents are in it, and how many of those other filters removed."""
    addressed: int = 0
    """How many have an address, if domains are blocked."""


class ScanFolder(BaseModel):
    """A corpus's scanned shards. A document's id is its shard's number through all corpora, and its own."""

    folder: str
    shards: int


class MatchRequest(Settings):
    scans: list[ScanFolder]
    """The last is the corpus whose duplicates are sought."""
    ranges: int
    """0 where no duplicates are sought."""
    is_small: bool = False
    """There is no match job then, since each shard joins the keys sooner than a job would start."""
    folder: str


class ConfirmRequest(Settings):
    shards: dict[int, list[Input]]
    documents: dict[int, int]
    """How many each shard has."""
    match: MatchRequest
    folder: str
    reading: ReadingSettings
    settings: CurateSettings
    filter_files: dict[str, str] = {}


class Confirmed(Record):
    drops: Drops
    dropped: int = 0
    exact: int = 0
    near: int = 0
    low_quality: int = 0
    examples: list[Example] = []

    def paths(self) -> list[str]:
        return [self.drops.path]

    def sizes(self) -> dict[str, int | None]:
        return {self.drops.path: 4 * self.dropped}


def is_small_join(keys: int, shards: int) -> bool:
    return keys * shards <= _KEYS_OF_A_SMALL_JOIN


def shard_file(folder: str, number: int, ending: str) -> str:
    return f"{folder}/{number:05d}.{ending}"
