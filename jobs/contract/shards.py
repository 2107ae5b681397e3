"""What the data stages ask of their jobs, and the records that come back. An array element is a shard."""

from collections.abc import Iterable

from pydantic import BaseModel, Field

from jobs.contract.data import HubSettings, ReadingSettings
from jobs.contract.records import Record
from jobs.contract.settings import Settings

SECRET_ADDRESSES = "PF_SECRET_ADDRESSES"
"""A job's variable: JSON from a file's `location + key` to its address with the query and login."""


class SourceFile(BaseModel):
    """A file of the source, as it was when the source was listed."""

    location: str
    """A path, or an address without its query and login."""
    key: str = ""
    """Tells apart addresses that differ only in what `location` leaves out."""
    size: int | None = None
    version: str = ""
    """An ETag, a commit or a time of change. Empty if unknown."""
    sha256: str = ""

    @property
    def name(self) -> str:
        return self.location.rstrip("/").rpartition("/")[2]


class Input(BaseModel):
    """A file on the cluster."""

    path: str
    label: str
    """What messages call it: the name that the user knows."""


class ShardFiles(Record):
    """A shard, downloaded or extracted."""

    files: list[Input]

    def paths(self) -> list[str]:
        return [file.path for file in self.files]


class Download(BaseModel):
    source: SourceFile
    path: str


class DownloadRequest(Settings):
    shards: dict[int, list[Download]]
    connections: int = 8


class SampleRequest(Settings):
    paths: dict[int, str]
    parts: int


class HubRequest(Settings):
    address: str
    hub: HubSettings
    text_field: str
    shards: dict[int, list[Download]]


class ExtractRequest(Settings):
    shards: dict[int, list[Input]]
    folder: str
    max_bad_records: int = 0


class TokenizerRequest(Settings):
    """Exactly one of `files`, `hub_id` and `vocab_size` says where the tokenizer comes from."""

    folder: str
    files: list[str] = Field(default_factory=list)
    hub_id: str = ""
    vocab_size: int = 0
    eod_token: str = ""
    inputs: list[Input] = Field(default_factory=list)
    reading: ReadingSettings = ReadingSettings()


class StoredTokenizer(Record):
    folder: str
    digest: str
    """Of all that decides the ids."""
    vocab_size: int
    eod_id: int

    def paths(self) -> list[str]:
        return [f"{self.folder}/tokenizer.json", f"{self.folder}/tokenizer_config.json"]


class ShardRequest(BaseModel):
    key: str = ""
    """The same for any two shards whose tokens are the same."""
    inputs: list[Input]
    """Empty where `prefix` is the user's own, and is only checked."""
    prefix: str
    may_be_empty: bool = False
    """It is one of several, so it needn't hold any document."""


class TokenizeRequest(Settings):
    shards: dict[int, ShardRequest]
    tokenizer: StoredTokenizer
    reading: ReadingSettings


class Counts(BaseModel):
    documents: int = 0
    tokens: int = 0
    """With the end-of-document tokens."""
    bytes: int = 0
    """Of the documents' text, as UTF-8."""

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        whole = cls()
        for part in parts:
            whole.documents += part.documents
            whole.tokens += part.tokens
            whole.bytes += part.bytes
        return whole


class Irregularities(BaseModel):
    """Records that weren't taken as they stood."""

    empty: int = 0
    bad: int = 0
    first_bad: str = ""
    """Where the first bad record is, and what is wrong with it."""
    repaired: int = 0
    """Documents in which lone surrogates were replaced."""
    excluded: dict[str, int] = {}
    """By subset."""


class TokenizedShard(Record):
    key: str = ""
    prefix: str
    counts: Counts
    subsets: dict[str, Counts] = Field(default_factory=dict)
    """By `meta.pile_set_name`. Documents that have none are under the empty name."""
    irregular: Irregularities = Irregularities()
    encoder: str = ""
    """`gigatoken` or `tokenizers`. Empty for files that came tokenized."""
    rerouted: int = 0
    """Documents that went to `tokenizers`, as gigatoken is known to get some of their characters wrong."""

    def paths(self) -> list[str]:
        return [f"{self.prefix}.bin", f"{self.prefix}.idx"]
