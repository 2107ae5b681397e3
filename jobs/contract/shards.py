"""What the data stages ask of their jobs, and the records that come back. An array element is a shard."""

import os
from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, Field

from jobs.contract.alignment import RECORDS
from jobs.contract.data import PILE_SUBSETS, HubSettings, ReadingSettings
from jobs.contract.fingerprints import UNFINGERPRINTED
from jobs.contract.origins import HashedFile
from jobs.contract.paths import StoredPath
from jobs.contract.records import FileSizes, Record, SizesByPath
from jobs.contract.settings import Settings
from jobs.contract.tiktoken_rules import TiktokenRule

SECRET_ADDRESSES = "PF_SECRET_ADDRESSES"
"""A job's variable: JSON from a file's `location + key`, or its `pattern`, to its whole address."""
ANY_NAME = "\0"
"""Stands for a file's name, so that one entry serves all the files that share a query and a login."""
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_INDEX_BYTES, _INDEX_BYTES_A_DOCUMENT = 42, 20


def token_bytes(vocab_size: int) -> int:
    """Megatron's own choice, whose threshold is a little under 2**16."""
    return 2 if vocab_size < 65500 else 4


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

    @property
    def pattern(self) -> str:
        return self.location.removesuffix(self.name) + ANY_NAME + self.key


class Input(BaseModel):
    """A file on the cluster."""

    path: StoredPath
    label: StoredPath
    """What messages call it: the name that the user knows."""
    size: int | None = None
    """As the flow saw it. A job refuses the file if this or `version` differs."""
    version: str = ""
    """The time of change of a user's own file, in whole seconds."""
    archive: Annotated[HashedFile | None, UNFINGERPRINTED] = None
    """What it was extracted from, which may be removed before it is tokenized."""


class ShardFiles(Record):
    """A shard, downloaded or extracted."""

    files: list[Input]
    file_sizes: SizesByPath = {}

    @classmethod
    def measured(cls, files: list[Input]) -> "ShardFiles":
        return cls(files=files, file_sizes={file.path: os.path.getsize(file.path) for file in files})

    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    def sizes(self) -> dict[str, int | None]:
        return {path: self.file_sizes.get(path) for path in self.paths()}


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
    subset_field: str = PILE_SUBSETS
    url_field: str = ""
    format: str = "text"
    shards: dict[int, list[Download]]


class ExtractRequest(Settings):
    shards: dict[int, list[Input]]
    folder: str
    max_bad_records: int = 0


class TokenizerRequest(Settings):
    """Exactly one of `files`, `hub_id` and `vocab_size` says where the tokenizer comes from."""

    folder: str
    files: list[str] = Field(default_factory=list)
    digests: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each of `files`, as the flow saw it."""
    tiktoken_rule: TiktokenRule | None = None
    hub_id: str = ""
    vocab_size: int = 0
    eod_token: str = ""
    start_token: str = ""
    inputs: list[Input] = Field(default_factory=list)
    reading: ReadingSettings = ReadingSettings()
    readings: dict[str, ReadingSettings] = Field(default_factory=dict)
    """By path, for the inputs that aren't read as `reading` says."""
    redact: list[str] = Field(default_factory=list)
    redact_files: dict[str, str] = Field(default_factory=dict)
    """As `Rewriting` has them. A vocabulary is published, and would hold any address that recurs."""
    as_published: bool = False
    """Keep its other special tokens and its chat template, which a model has been trained with."""
    special_tokens: list[str] = Field(default_factory=list)
    """To add, where the tokenizer lacks them."""
    chatml: bool = False
    """Add ChatML's tokens too, unless its own template is used. A trained one has them within its size."""


class StoredTokenizer(Record):
    folder: StoredPath
    digest: str
    """Of all that decides the ids."""
    vocab_size: int
    eod_id: int
    start_id: int | None = None
    """Of the token that begins each document, if any."""
    added_ids: Annotated[list[int], UNFINGERPRINTED] = []
    """Of the special tokens that it lacked, which no model that came with it has seen."""
    file_sizes: FileSizes = {}
    """By name."""

    def paths(self) -> list[str]:
        return list(self.sizes())

    def sizes(self) -> dict[str, int | None]:
        return {f"{self.folder}/{name}": self.file_sizes.get(name) for name in TOKENIZER_FILES}


class Drops(BaseModel):
    """A shard's drop list, as curation left it."""

    path: StoredPath
    digest: str
    documents: int
    """How many the shard has, with those to drop."""
    redactions: StoredPath = ""
    """The scan's list of the documents that are to be redacted."""
    redactions_digest: str = ""
    redacted: dict[str, int] = {}
    """By kind, in the documents that are kept."""
    removed: dict[str, int] = {}
    """By reason. The flow adds it, for the shard's provenance."""


class Rewriting(BaseModel):
    """What is done to the texts that curation keeps, whenever they are read."""

    filters: list[str] = []
    redact: list[str] = []
    files: dict[str, str] = {}
    """The text of each file that one of those names."""


class ShardRequest(BaseModel):
    key: str = ""
    """The same for any two shards whose tokens are the same."""
    inputs: list[Input]
    """Empty where `prefix` is the user's own, and is only checked."""
    prefix: str
    own_files: list[Input] = Field(default_factory=list)
    """The user's `.bin` and `.idx`."""
    may_be_empty: bool = False
    """It is one of several, so it needn't hold any document."""
    drops: Drops | None = None
    rewriting: Rewriting = Rewriting()
    sources: list[Input] = Field(default_factory=list)
    """The files before any was extracted. If there are some, the tokens get `ORIGINS` and `SOURCES`."""
    with_sums: bool = False
    """A stage's tokens get `SUMS`. Those that are made by hand are the user's own to change."""


class TokenizeRequest(Settings):
    shards: dict[int, ShardRequest]
    tokenizer: StoredTokenizer
    reading: ReadingSettings
    chat_template: str = ""
    context: int = 0
    """The length that chats are packed to, or the longest pair or prompt."""
    needs_answers: bool = False
    """Each prompt must have its right answer beside it."""


class DigestRequest(Settings):
    shards: dict[int, Input]


class TokenDigest(Record):
    digest: str


class Counts(BaseModel):
    documents: int = 0
    tokens: int = 0
    """With those that begin and end documents."""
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


SUMS, SUMMED_BLOCK = ".sums", 4096
"""The ending of the file that has a sum for each block of another."""


def sums_size(size: int) -> int:
    return 8 * -(-size // SUMMED_BLOCK)


class Irregularities(BaseModel):
    """Records that weren't taken as they stood."""

    empty: int = 0
    bad: int = 0
    first_bad: StoredPath = ""
    """Where the first bad record is, and what is wrong with it."""
    repaired: int = 0
    """Documents in which lone surrogates were replaced."""
    truncated: int = 0
    """Chats that were cut to the context."""
    unanswered: int = 0
    """Chats that were left out, since no token of the assistant's lies within the context."""
    tied: int = 0
    """Pairs that were left out, since their answers are the same within the context."""
    excluded: dict[str, int] = {}
    """By subset."""


class TokenizedShard(Record):
    key: str = ""
    prefix: StoredPath
    counts: Counts
    subsets: dict[str, Counts] = Field(default_factory=dict)
    """By `subset_field`. Documents that have none are under the empty name."""
    irregular: Irregularities = Irregularities()
    encoder: str = ""
    """`gigatoken` or `tokenizers`. Empty for files that came tokenized."""
    rerouted: int = 0
    """Documents that went to `tokenizers`, as gigatoken is known to get some of their characters wrong."""
    format_checked: Annotated[bool, UNFINGERPRINTED] = False
    """Its files were searched for container formats. Otherwise one of those may have been taken for text."""
    digest: Annotated[str, UNFINGERPRINTED] = ""
    """Of the `.bin`'s bytes. Empty if unknown."""
    bin_size: Annotated[int | None, UNFINGERPRINTED] = None
    idx_size: Annotated[int | None, UNFINGERPRINTED] = None
    is_summed: Annotated[bool, UNFINGERPRINTED] = False
    """Its tokens and its mask have `SUMS`."""
    rows: int = 0
    """The sequences that its chats are packed into."""
    records_size: Annotated[int, UNFINGERPRINTED] = 0
    """Of its `RECORDS`, if it holds pairs or prompts."""
    special_ids: Annotated[list[int], UNFINGERPRINTED] = []
    """The tokenizer's added tokens that its chats use."""

    def paths(self) -> list[str]:
        return [f"{self.prefix}.bin", f"{self.prefix}.idx"]

    def sizes(self) -> dict[str, int | None]:
        tokens = self.bin_size if self.counts.tokens else 0
        mask = {f"{self.prefix}.mask": self.counts.tokens} if self.rows else {}
        read = {f"{self.prefix}.bin": tokens, **mask}
        read |= {self.prefix + RECORDS: self.records_size} if self.records_size else {}
        sums = {path + SUMS: sums_size(size or 0) for path, size in read.items() if self.is_summed}
        return {**read, f"{self.prefix}.idx": self.idx_size, **sums}

    def sized(self, vocab_size: int) -> "TokenizedShard":
        """Return this record with the sizes that follow from its counts, if it has none of its own."""
        # A user's own files may have any type of token, and several sequences to a document.
        if not self.encoder or self.bin_size is not None:
            return self
        index = _INDEX_BYTES + _INDEX_BYTES_A_DOCUMENT * self.counts.documents
        tokens = self.counts.tokens * token_bytes(vocab_size)
        return self.model_copy(update={"bin_size": tokens, "idx_size": index})

    def measured(self) -> "TokenizedShard":
        tokens, index = map(os.path.getsize, self.paths())
        return self.model_copy(update={"bin_size": tokens, "idx_size": index})
