"""Which tokens of a corpus are for training, validation and testing."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from jobs.contract.data import Corpus

Part = Literal["train", "validation", "test"]
_PARTS = ("train", "validation", "test")


class TokenRange(NamedTuple):
    prefix: str
    start: int
    stop: int


def token_ranges(corpus: Corpus, split: Sequence[float], part: Part) -> list[TokenRange]:
    """One range for each shard, which may be empty. Every shard is cut in the same shares, in this order."""
    index = _PARTS.index(part)
    before, upto = sum(split[:index]) / sum(split), sum(split[: index + 1]) / sum(split)
    shards = zip(corpus.prefixes, corpus.shard_tokens, strict=True)
    return [TokenRange(prefix, round(tokens * before), round(tokens * upto)) for prefix, tokens in shards]
