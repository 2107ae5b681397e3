"""What the curate stage asks of the jobs that keep the best documents, and the records that come back.

classifier → score (each shard) → cut
"""

from typing import Literal

from pydantic import BaseModel

from jobs.contract.curation import Confirmed, Written
from jobs.contract.data import ReadingSettings
from jobs.contract.paths import StoredPath
from jobs.contract.records import Record
from jobs.contract.settings import Settings
from jobs.contract.shards import Drops, Input, Rewriting

ClassifierKind = Literal["trained", "fasttext", "transformers"]


class CuratedShard(BaseModel):
    inputs: list[Input]
    drops: Drops


class CuratedText(Settings):
    """Some of a corpus's shards, as the filters and deduplication leave them."""

    shards: dict[int, CuratedShard]
    reading: ReadingSettings
    rewriting: Rewriting = Rewriting()


class TrainClassifierRequest(CuratedText):
    good: list[Input]
    path: str


class FetchClassifierRequest(Settings):
    hub_id: str
    folder: str


class Classifier(Written):
    kind: ClassifierKind = "trained"
    path: StoredPath
    accuracy: float | None = None
    """Of a trained one: the mean of its accuracies on held-out good examples and on held-out documents."""
    good: int = 0
    sampled: int = 0
    """How many examples of each kind it was given."""


class ScoreRequest(CuratedText):
    classifier: Classifier
    label: str = ""
    folder: str


class ScoredText(BaseModel):
    score: float
    shard: int
    document: int
    text: str


class Scored(Written):
    """NNNNN.scores has a float32 for each document that was scored, and NNNNN.samples some of their texts."""

    documents: int = 0
    lowest: float = 0
    highest: float = 0


class CutRequest(Settings):
    confirmed: list[Confirmed]
    scores: str
    """Their folder."""
    score_range: tuple[float, float]
    keep: float
    redacted_kinds: list[str] = []
    folder: str


class Cut(Record):
    shards: list[Confirmed]
    threshold: float = 0
    """The lowest score that is kept."""
    histogram: list[tuple[float, int, int]] = []
    """The middle of each bin, and how many of its documents are kept and removed."""
    kept_examples: list[ScoredText] = []
    removed_examples: list[ScoredText] = []

    def paths(self) -> list[str]:
        return list(self.sizes())

    def sizes(self) -> dict[str, int | None]:
        return {path: size for shard in self.shards for path, size in shard.sizes().items()}
