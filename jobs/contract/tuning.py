"""What the job of `tune` is told, and what it finds."""

from typing import Any, Literal

from pydantic import BaseModel

from jobs.contract.records import Record

Layout = dict[str, bool | int | str]
"""Keys of a run file's `train` section."""


class Candidate(BaseModel):
    layout: Layout
    memory: float
    """The plan's estimate for each GPU, by which those that can't fit are told from one that didn't."""
    changes: dict[str, Any] = {}
    """The keys of the engine's settings that differ from the first candidate's."""


class TuneJob(BaseModel):
    command: list[str]
    """The engine's, after the interpreter."""
    task: dict[str, Any]
    """The engine's settings for the first candidate, which is the run's own layout."""
    candidates: list[Candidate]
    trials: int
    tokens_per_step: int
    gpu_memory: float
    seconds_a_trial: float


class Trial(BaseModel):
    settings: Layout
    status: Literal["done", "out of memory", "failed"]
    tokens_per_second: float | None = None
    peak_memory_gib: float | None = None
    error: str = ""


class Tuning(Record):
    """The layouts that were timed, the fastest first."""

    trials: list[Trial] = []
    layouts: int = 0
    """How many could have fitted."""
    best: Layout = {}
    mfu: float = 0
    """Of the fastest. As `train.mfu`, it takes the place of the plan's assumption."""
