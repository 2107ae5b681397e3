"""Settings of the data stages, and the record that they hand to training."""

import itertools
import math
import operator
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SerializationInfo,
    StringConstraints,
    field_serializer,
    field_validator,
    model_validator,
)

from jobs.contract.alignment import RECORDS
from jobs.contract.curate_settings import CurateSettings, Filters
from jobs.contract.fingerprints import UNFINGERPRINTED, fingerprint
from jobs.contract.paths import StoredPath
from jobs.contract.records import Record
from jobs.contract.settings import CommaSeparated, Settings

PILE_MIRROR = "https://huggingface.co/datasets/monology/pile-uncopyrighted/resolve/main/train"
PILE_SUBSETS = "meta.pile_set_name"
USUAL_URL_FIELD = "url"
GPT2 = "openai-community/gpt2"
SHOWN = {"shown": True}
"""The context for `model_dump` that hides the queries and logins of addresses."""
_MOST_SHARDS = _MOST_ADDRESSES = 100_000
_MOST_CHARACTERS = 200_000_000
_MOST_RANGES = 16
_MOST_DIGITS = 64
_BY_SHARD = ("prefixes", "shard_tokens", "digests", "shard_rows")
_OWN_RULES = ("filters", "block_domains")
"""A corpus's settings that replace those of `data.curate`."""
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def parse_shards(text: str) -> list[int]:
    """The numbers in a range such as `0,3-5`, in order."""
    spans = set()
    for part in text.split(","):
        found = re.fullmatch(r"\s*0*(\d{1,9})\s*(?:-\s*0*(\d{1,9})\s*)?", part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) < _MOST_SHARDS:
            raise ValueError(f"{text!r:.80} is not a range of shards; write it as 0-29 or 0,3-5")
        spans.add((int(found[1]), int(found[2] or found[1])))
    numbers: list[int] = []
    for first, last in sorted(spans):
        numbers += range(max(first, numbers[-1] + 1) if numbers else first, last + 1)
    return numbers


def expand_ranges(pattern: str) -> list[str]:
    """The addresses that a pattern such as `part-{00..29}` stands for."""
    choices = [[f"{n:0{len(found[1])}d}" for n in _numbers(found)] for found in _RANGE.finditer(pattern)]
    first, *between = _RANGE.split(pattern)[::3]
    return [first + "".join(map(operator.add, numbers, between)) for numbers in itertools.product(*choices)]


def _numbers(found: re.Match[str]) -> range:
    short = max(len(found[1]), len(found[2])) <= _MOST_DIGITS
    if not (short and 0 <= int(found[2]) - int(found[1]) < _MOST_ADDRESSES):
        raise ValueError(f"the range {found[0]:.80} must hold 1 to {_MOST_ADDRESSES:,} numbers")
    return range(int(found[1]), int(found[2]) + 1)


def _check_ranges(patterns: list[str]) -> None:
    """Refuse ranges that are too large.

    They are counted by arithmetic, since they may be too large to write out.
    """
    addresses = characters = 0
    for pattern in patterns:
        ranges = [_numbers(found) for found in _RANGE.finditer(pattern)]
        if len(ranges) > _MOST_RANGES:
            raise ValueError(f"an address may hold at most {_MOST_RANGES} ranges")
        count = math.prod(map(len, ranges))
        addresses, characters = addresses + count, characters + count * len(pattern)
    if addresses > _MOST_ADDRESSES or characters > _MOST_CHARACTERS:
        raise ValueError(
            f"it stands for {addresses:,} addresses, and may for at most {_MOST_ADDRESSES:,}, of "
            f"{_MOST_CHARACTERS // 10**6} MB in all. Name a folder or a glob in place of the ranges"
        )


def _check_shards(text: str) -> str:
    if text:
        parse_shards(text)
    return text


def shown_address(address: str) -> str:
    if not address.startswith(("http://", "https://")):
        return address
    return re.sub(r"(?<=\?).+|(?<=://)[^/?]*(?=@)", "[secret]", address)


def _join_list(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value


Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]


def _check_source(source: str | list[str]) -> str | list[str]:
    if not source or (isinstance(source, list) and not all(source)):
        raise ValueError("name a source, such as sample, pile or a path")
    _check_ranges([source] if isinstance(source, str) else source)
    return source


def _hide_secrets(value: Any, info: SerializationInfo) -> Any:
    """Dump with `context=SHOWN` to print or store."""
    if info.context != SHOWN or value is None:
        return value
    return [shown_address(each) for each in value] if isinstance(value, list) else shown_address(value)


def _check_corpus_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,62}", name):
        raise ValueError("a corpus's name is up to 63 letters, digits, dashes and underscores")
    return name


def _auto_if_true(value: Any) -> Any:
    return ("auto" if value else "") if isinstance(value, bool) else value


ShardRange = Annotated[str, BeforeValidator(_join_list), AfterValidator(_check_shards)]


class HubSettings(Settings):
    """Which part of a Hugging Face data set to take."""

    config: str = Field("", description="The data set's configuration. Empty: its default one.")
    split: str = Field("train", description="The split.")
    revision: str = Field("main", description="A branch, tag or commit.")
    jobs: int = Field(8, ge=1, le=4096, description="How many jobs share the data set's files.")


class ReadingSettings(Settings):
    """How files become documents."""

    format: Literal["text", "chat", "pairs", "prompts"] = Field(
        "text",
        description="chat: `messages`, `prompt` and `completion`, ShareGPT's or Alpaca's fields. "
        "The trl engine's method chooses pairs or prompts.",
    )
    text_field: str = Field(
        "text", min_length=1, description="The field or column that holds the text, such as doc.body."
    )
    subset_field: str = Field(
        PILE_SUBSETS, min_length=1, description="The field that names a document's subset."
    )
    url_field: str = Field(
        "",
        description="The field with a page's address, for curate.block_domains. Empty: url or metadata.url.",
    )
    text_documents: Literal["file", "paragraph", "line"] = Field(
        "file", description="What one document is in a plain text file."
    )
    exclude_subsets: Annotated[list[str], CommaSeparated] = Field(
        [], description="Values of subset_field whose documents are left out."
    )
    match_special_tokens: bool = Field(
        False, description="Turn a literal <|endoftext|> in a document into that token, instead of text."
    )
    max_bad_records: int = Field(0, ge=0, description="How many unreadable records each shard may skip.")
    max_document_mb: float = Field(256, gt=0, le=2000, description="A larger record is a bad record.")


class CorpusSettings(Settings):
    """One corpus of a mixture. What it leaves unset is as `data` has it."""

    source: str | list[str] = Field(
        "", description="As data.source. Only a fork may leave it out, to keep its parent's."
    )
    weight: float | None = Field(
        None, ge=0, description="Its share of the tokens trained on. If no corpus has one: by size."
    )
    shards: ShardRange = Field("", description="Which of the source's files to take. Empty: all.")
    sha256: dict[str, Sha256] = Field({}, description="Hashes that downloads must have, by file name.")
    mirror: str | None = Field(None, description="In place of data.mirror.")
    hub: HubSettings | None = Field(None, description="In place of data.hub.")
    text_field: str | None = Field(None, min_length=1, description="In place of data.text_field.")
    subset_field: str | None = Field(None, min_length=1, description="In place of data.subset_field.")
    url_field: str | None = Field(None, description="In place of data.url_field.")
    text_documents: Literal["file", "paragraph", "line"] | None = Field(
        None, description="In place of data.text_documents."
    )
    exclude_subsets: Annotated[list[str], CommaSeparated] | None = Field(
        None, description="In place of data.exclude_subsets."
    )
    match_special_tokens: bool | None = Field(None, description="In place of data.match_special_tokens.")
    max_bad_records: int | None = Field(None, ge=0, description="In place of data.max_bad_records.")
    max_document_mb: float | None = Field(
        None, gt=0, le=2000, description="In place of data.max_document_mb."
    )
    filters: Filters | None = Field(None, description="In place of data.curate.filters.")
    block_domains: Annotated[list[str], CommaSeparated] | None = Field(
        None, description="In place of data.curate.block_domains."
    )
    quality: bool = Field(True, description="false spares it data.curate.quality, as code should be spared.")
    curate: bool = Field(True, description="false leaves it out of curation, as .bin files must be.")

    @field_validator("source")
    @classmethod
    def _is_real(cls, source: str | list[str]) -> str | list[str]:
        if source in ("synthetic", ["synthetic"]):
            raise ValueError("synthetic data can't be part of a mixture")
        return _check_source(source)

    @field_serializer("source", "mirror")
    def _shown(self, value: Any, info: SerializationInfo):  # type: ignore[no-untyped-def]
        return _hide_secrets(value, info)


class _Essentials(Settings):
    """Apart from the rest so that forms and pages show them first."""

    source: str | list[str] = Field(
        "sample",
        description="sample, synthetic, pile or hf://datasets/OWNER/NAME; or one or more paths, folders and "
        "globs on the cluster (also of .bin files), https:// addresses and s3:// addresses. "
        "Only the tiny recipe takes the sample without being told to.",
    )
    shards: ShardRange = Field(
        "", description="Which of the source's files to take, from 0, such as 0-29 or 0,3-5. Empty: all."
    )
    tokenizer: str = Field(
        "auto",
        min_length=1,
        description="A hub id (NAME or NAME@REVISION), a tokenizer.json or .model, a folder that holds "
        "one or vocab.json and merges.txt, or train. auto: train for the sample, and GPT-2's otherwise.",
    )


class DataSettings(ReadingSettings, _Essentials):
    """Where the text comes from, and how it becomes tokens."""

    corpora: dict[Annotated[str, AfterValidator(_check_corpus_name)], CorpusSettings] = Field(
        {}, max_length=256, description="Named corpora to mix, in place of `source`."
    )
    curate: CurateSettings | None = Field(None, description="Turns the curate stage on.")
    mirror: str = Field(
        PILE_MIRROR,
        description="The address or folder that holds the Pile's NN.jsonl.zst files. "
        "The default is the uncopyrighted edition.",
    )
    hub: HubSettings = Field(HubSettings(), description="For an hf://datasets/ source.")
    sha256: dict[str, Sha256] = Field({}, description="Hashes that downloads must have, by file name.")
    connections: int = Field(8, ge=1, le=64, description="How many ranges of a file are fetched at once.")
    remove_archives: bool = Field(
        False, description="Remove each download once it is extracted. Never removes your own files."
    )
    check_disk: bool = Field(True, description="Refuse to start when the data seems too large for the disk.")
    vocab_size: int = Field(
        0, ge=0, description="The size of a trained tokenizer. 0: 2,048 for the sample, and 32,768 otherwise."
    )
    eod_token: str = Field("", description="The token that ends each document. Empty: the tokenizer's own.")
    start_token: Annotated[str, BeforeValidator(_auto_if_true)] = Field(
        "",
        description="The token that begins each document. auto: the tokenizer's own. "
        "Left out: that of `train.init_from`, if it adds one.",
    )
    special_tokens: Annotated[list[Annotated[str, Field(min_length=2)]], CommaSeparated] = Field(
        [], max_length=10_000, description="Special tokens to add to the tokenizer, and to the embeddings."
    )
    chat_template: str = Field(
        "", description="A Jinja template, or its file on the cluster. Empty: the tokenizer's own, or ChatML."
    )

    @field_validator("source")
    @classmethod
    def _names_something(cls, source: str | list[str]) -> str | list[str]:
        return _check_source(source)

    @field_serializer("source", "mirror")
    def _shown(self, value: Any, info: SerializationInfo):  # type: ignore[no-untyped-def]
        """With no return type, the schema stays the field's."""
        return _hide_secrets(value, info)

    @field_validator("curate", mode="before")
    @classmethod
    def _switched(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _fit_together(self) -> "DataSettings":
        if self.corpora and (self.source != "sample" or self.shards or self.sha256):
            raise ValueError("with corpora, give source, shards and sha256 under each corpus")
        own = [f"{n}.{key}" for n, each in self.corpora.items() for key in _OWN_RULES if getattr(each, key)]
        if own and not self.curate:
            raise ValueError(f"corpora.{own[0]} needs the curate stage; set data.curate")
        if self.format != "text" and self.start_token:
            raise ValueError(f"start_token is for text, and format is {self.format}")
        if self.curate and self.source == "synthetic":
            raise ValueError("synthetic data can't be curated")
        return self

    @property
    def needed_url_field(self) -> str:
        """Empty unless curation reads the pages' addresses."""
        return (self.url_field or USUAL_URL_FIELD) if self.curate and self.curate.block_domains else ""

    def by_corpus(self) -> dict[str, "DataSettings"]:
        """Each corpus as a source of its own. A single source has the empty name."""
        return {name: self._of(corpus) for name, corpus in self.corpora.items()} or {"": self}

    def _of(self, corpus: CorpusSettings) -> "DataSettings":
        own = {key: value for key, value in corpus if value is not None and key in type(self).model_fields}
        curate = self.curate if corpus.curate else None
        if curate:
            rules = {key: value for key, value in corpus if key in _OWN_RULES and value is not None}
            curate = curate.model_copy(update=rules | ({} if corpus.quality else {"quality": None}))
        return self.model_copy(update=own | {"corpora": {}, "curate": curate})

    @field_validator("vocab_size")
    @classmethod
    def _holds_every_byte(cls, size: int) -> int:
        if 0 < size < 257:
            raise ValueError("it needs at least 257: one token for each byte, and one to end documents")
        return size


class CorpusPart(BaseModel):
    """A named corpus of a mixture."""

    name: str
    fingerprint: str
    shards: int
    """How many of the prefixes are its own. They follow those of the corpus before."""


class Corpus(Record):
    """Tokenized data, as training and evaluation take it."""

    fingerprint: str
    prefixes: list[StoredPath]
    """Each has a `.bin` and an `.idx`. Empty for synthetic data."""
    shard_tokens: list[int]
    documents: int
    tokens: int
    tokenizer_dir: StoredPath
    """A folder that `AutoTokenizer` loads. Empty for synthetic data, except in a fork."""
    vocab_size: int
    eod_id: int
    digests: Annotated[list[str], UNFINGERPRINTED] = []
    """Of each shard's tokens. The list, or an entry, is empty where they are unknown."""
    tokenizer_digest: Annotated[str, UNFINGERPRINTED] = ""
    shard_rows: list[int] = []
    """Of chats: into how many sequences each shard's are packed. Each prefix then has a `.mask` too."""
    holds: Literal["pairs", "prompts"] | None = None
    """Each row is then one of those, and each prefix has `RECORDS`. Its tokens are the chosen chat's."""
    chat_template: str | None = None
    """Never "", which is one object: Prefect would draw an edge to every task that is given it."""
    start_id: int | None = None
    added_ids: Annotated[list[int], UNFINGERPRINTED] = []
    """As `StoredTokenizer.added_ids`."""
    special_ids: Annotated[list[int], UNFINGERPRINTED] = []
    """Those, and the other special tokens that its chats use."""
    parts: list[CorpusPart] = []
    """Empty for a single source."""

    def by_name(self) -> dict[str, "Corpus"]:
        """Each part of a mixture as data of its own, without its count of documents."""
        found, first = {}, 0
        for part in self.parts:
            own = {key: getattr(self, key)[first : first + part.shards] for key in _BY_SHARD}
            facts: dict[str, Any] = {
                "fingerprint": part.fingerprint,
                "tokens": sum(own["shard_tokens"]),
                "parts": [],
            }
            found[part.name], first = self.model_copy(update=own | facts), first + part.shards
        return found

    def by_shard(self) -> list["Corpus"]:
        """Each shard as data of its own, with the counts of the whole."""
        return [
            self.model_copy(update={key: getattr(self, key)[number : number + 1] for key in _BY_SHARD})
            for number in range(len(self.prefixes))
        ]

    @classmethod
    def mixed(cls, corpora: dict[str, "Corpus"]) -> "Corpus":
        parts = [
            CorpusPart(name=n, fingerprint=c.fingerprint, shards=len(c.prefixes)) for n, c in corpora.items()
        ]
        joined = {
            key: [value for each in corpora.values() for value in getattr(each, key)] for key in _BY_SHARD
        }
        sums = {key: sum(getattr(each, key) for each in corpora.values()) for key in ("documents", "tokens")}
        special_ids = sorted({token for each in corpora.values() for token in each.special_ids})
        own = {"parts": parts, "fingerprint": fingerprint(parts), "special_ids": special_ids}
        return next(iter(corpora.values())).model_copy(update=joined | sums | own)

    @property
    def has_vocabulary(self) -> bool:
        """Synthetic data has one only in a fork, which keeps its parent's tokenizer."""
        return bool(self.prefixes or self.tokenizer_dir)

    def paths(self) -> list[str]:
        endings = (".bin", ".idx", ".mask") if self.shard_rows else (".bin", ".idx")
        more = [RECORDS] * bool(self.holds)
        return [prefix + ending for prefix in self.prefixes for ending in (*endings, *more)]

    def sequences(self, context: int) -> list[int]:
        """How many each shard holds."""
        return self.shard_rows or [tokens // context for tokens in self.shard_tokens]


def share_of(count: int, split: Sequence[float], part: int) -> range:
    """Every shard is cut in the same shares: training, validation and test, in this order."""
    return range(*(round(count * (sum(split[:upto]) / sum(split))) for upto in (part, part + 1)))
