"""What `inspect` asks of its job, and what comes back."""

from pydantic import BaseModel

from jobs.contract.records import Record
from jobs.contract.train import TrainJob


class InspectJob(BaseModel):
    training: TrainJob
    step: int
    skipped: bool = False
    """Take the batches that were passed over before the step, in place of its own."""


class DocumentPlace(BaseModel):
    corpus: str
    """Empty for a single source."""
    file: str
    record: int
    start: int
    """Where its part of the sequence's text begins."""


class InspectedSequence(BaseModel):
    text: str
    tokens: list[int]
    documents: list[DocumentPlace] = []
    """Empty for data that has no index."""
    learnt: list[tuple[int, int]] | None = None
    """For a chat or a pair, the stretches of `text` that have a loss."""
    rejected: str | None = None
    rejected_tokens: list[int] | None = None
    """A pair's other answer."""


class Inspected(Record):
    sequences: list[InspectedSequence] = []
