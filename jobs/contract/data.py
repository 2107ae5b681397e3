"""Settings and records of the data stages."""

from pydantic import Field

from jobs.contract.records import Record
from jobs.contract.settings import Settings


class DataSettings(Settings):
    """Where the text comes from, and how it becomes tokens."""

    source: str | list[str] = Field("sample", description="Where the text comes from.")
    tokenizer: str = Field("train", description="The tokenizer.")


class Corpus(Record):
    """Tokenized data, as training and evaluation take it."""

    fingerprint: str
    prefixes: list[str]
    """Each has a `.bin` and an `.idx`. Empty for synthetic data."""
    shard_tokens: list[int]
    documents: int
    tokens: int
    tokenizer_dir: str
    """A folder that `AutoTokenizer` loads. Empty for synthetic data."""
    vocab_size: int
    eod_id: int

    def paths(self) -> list[str]:
        return [prefix + ending for prefix in self.prefixes for ending in (".bin", ".idx")]
