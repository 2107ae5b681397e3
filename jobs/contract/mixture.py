"""A mixture's weights over the steps, and what checkpoints and live jobs are told of them."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated

from pydantic import BaseModel, Field, field_validator

from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from jobs.contract.settings import Settings

Shares = dict[str, Fraction]
"""Those above 0, in the order of the names. They add up to 1."""
TOO_LATE = b"too late"


class Phase(Settings):
    """The corpora's weights from some step on."""

    from_step: int = Field(ge=0, description="It begins once this many steps are done.")
    weights: dict[str, Annotated[float, Field(ge=0)]] = Field(
        description="By corpus. One that is left out has 0."
    )

    @field_validator("weights")
    @classmethod
    def _name_something(cls, weights: dict[str, float]) -> dict[str, float]:
        if not any(weights.values()):
            raise ValueError("give at least one corpus a weight above 0")
        return weights

    def shares(self) -> Shares:
        # As written, so that 0.6 and 0.4 are the same mixture as 60 and 40.
        exact = {name: Fraction(str(weight)) for name, weight in sorted(self.weights.items()) if weight}
        total = sum(exact.values())
        return {name: weight / total for name, weight in exact.items()}


def shares_after(phases: Sequence[Phase], step: int) -> Shares:
    """Return the shares of the step after `step`. The phases must be in order, with the first from step 0."""
    return next(phase for phase in reversed(phases) if phase.from_step <= step).shares()


def first_difference(old: Sequence[Phase], new: Sequence[Phase], since: int) -> int | None:
    """The first step, from `since` on, after which they differ."""
    steps = sorted({max(since, phase.from_step) for phase in (*old, *new)})
    return next((step for step in steps if shares_after(old, step) != shares_after(new, step)), None)


class Mixing(BaseModel):
    """Where a checkpoint stands in its mixture."""

    phases: list[Phase] = []
    position: int = 0
    """The number of the next sequence."""
    drawn: dict[str, int] = {}
    """How many of each corpus's sequences lie before that, with a parent's and the skipped ones."""
    seen: dict[str, int] = {}
    """How many this run has learnt from."""
    validation_losses: dict[str, float] = {}


class WantedPhases(Record):
    """The phases that were last asked for. A live job with others stops at the step where they part."""

    phases: list[Phase]

    @staticmethod
    def path(run_dir: str) -> str:
        return f"{run_dir}/train/phases.json"

    def answer_path(self, attempt: str) -> str:
        """The job writes it once it has read them. It holds `TOO_LATE` if the job has passed that step."""
        return f"{attempt}/phases-{fingerprint(self)}"
