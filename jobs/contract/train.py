"""Settings and records of training."""

from pydantic import Field

from jobs.contract.records import Record
from jobs.contract.settings import Settings


class TrainSettings(Settings):
    """What to train, and how."""

    nodes: int = Field(2, ge=1, description="How many nodes train.")


class Checkpoint(Record):
    """`checkpoint.json`, written last into a checkpoint's folder."""

    path: str
    id: str
    """Differs between any two saves, so that what was made from another save isn't reused."""
    step: int
    engine: str = "torch"
    validation_loss: float | None = None

    def paths(self) -> list[str]:
        return [self.path]


class TrainedModel(Record):
    """Training that has reached its end."""

    checkpoint: Checkpoint
    steps: int
    first_loss: float
    final_loss: float
    tokens_seen: int
    split: list[float]
    """The shares of training, validation and test data."""
    recipe: dict[str, object]
    """The resolved settings, for the model card."""
