"""The optimizers: their settings, their schedule, and what the flow must know of each without torch."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel

from jobs.contract.errors import Mistake
from jobs.contract.roles import BUILT_IN, NOT_NEMO, TORCH, identity
from jobs.contract.settings import Settings
from jobs.contract.suggest import did_you_mean

DERIVED = object()
"""Marks a field that the flow works out, and that a run file can't set."""


@dataclass(frozen=True)
class OptimizerKind:
    name: str
    """What `train.optimizer.name` calls it."""
    implementation: str
    """Its `ShardedOptimizer`, as `module:Class`. Only the training job imports it."""
    moments: int
    """How many fp32 values it keeps for each parameter, for the plan's memory and disk."""
    hidden_moments: int | None = None
    """The same for the matrices in the blocks, where that differs."""

    def values_kept(self, in_blocks: float, outer: float) -> float:
        """The size of its state for so many parameters. The blocks' vectors are too few to matter."""
        hidden = self.moments if self.hidden_moments is None else self.hidden_moments
        return hidden * in_blocks + self.moments * outer


_KINDS: dict[str, OptimizerKind] = {}


def register_optimizer(kind: OptimizerKind) -> None:
    _KINDS[kind.name] = kind


register_optimizer(OptimizerKind("adamw", "jobs.train.optim.adamw:ShardedAdamW", moments=2))
register_optimizer(OptimizerKind("muon", "jobs.train.optim.muon:ShardedMuon", moments=2, hidden_moments=1))
MUON_UPDATE_RMS = 0.2
"""About the size of AdamW's updates. Muon's are scaled to it, so that one learning rate serves both."""


class TimedCooldown(BaseModel):
    """The decay with which a run ends when `train.max_time` would cut its schedule short."""

    start: int
    """The last step on the schedule's own curve. Its checkpoint is kept."""
    end: int
    max_time: float

    def suits(self, max_time: float, max_steps: int) -> bool:
        """Whether it still ends a run with these limits. With more time, the run goes on from `start`."""
        return 0 < max_time <= self.max_time and self.end <= max_steps


class Optimizer(Settings):
    """The optimizer, with a linear warm-up and a schedule of the learning rate."""

    name: str = identity(
        "adamw",
        NOT_NEMO,
        description="adamw, or muon for the blocks' matrices and AdamW for the rest. Both take one `lr`.",
    )
    lr: float = identity(3e-4, BUILT_IN, gt=0, description="The highest learning rate.")
    min_lr_ratio: float = identity(
        0.1, BUILT_IN, ge=0, le=1, description="The share of `lr` at which the decay ends."
    )
    warmup_steps: int = identity(0, BUILT_IN, ge=0, description="Steps over which the learning rate rises.")
    decay_steps: int = identity(
        0,
        BUILT_IN,
        ge=0,
        description="The step at which the decay ends. 0: the `max_steps` that the run began with.",
    )
    schedule: Literal["cosine", "wsd", "linear", "constant"] = identity(
        "cosine",
        NOT_NEMO,
        description="What follows the warm-up. wsd holds the rate, and then cools down linearly.",
    )
    cooldown_steps: int = identity(
        0, NOT_NEMO, ge=0, description="The length of wsd's decay. 0: a tenth of the steps."
    )
    weight_decay: float = identity(0.1, BUILT_IN, ge=0, description="Weight decay, on matrices only.")
    decay_embeddings: bool = identity(True, TORCH, description="Apply weight decay to the embeddings too.")
    beta1: float = identity(0.9, BUILT_IN, ge=0, lt=1, description="Adam's first beta.")
    beta2: float = identity(0.95, BUILT_IN, ge=0, lt=1, description="Adam's second beta.")
    epsilon: float = identity(1e-8, BUILT_IN, gt=0, description="Adam's epsilon.")
    momentum: float = identity(
        0.95,
        NOT_NEMO,
        ge=0,
        lt=1,
        description="Muon's Nesterov momentum. A run of under 1,000 steps takes 0.9.",
    )
    clip: float = identity(1.0, BUILT_IN, ge=0, description="The largest gradient norm. 0: no clipping.")
    from_step: Annotated[int, DERIVED] = 0
    from_lr: Annotated[float, DERIVED] = 0
    """In a fork whose own curve would jump: the parent's rate at `from_step`, where the curve then starts."""
    rewarms: Annotated[bool, DERIVED] = False
    """The fork has a warm-up of its own, in which the rate goes from `from_lr` to `lr`."""
    timed_cooldown: Annotated[TimedCooldown | None, DERIVED] = None
    """Set by the training job, which alone knows how long a step takes."""

    @property
    def kind(self) -> OptimizerKind:
        """Raises `Mistake` for a name that isn't registered. Jobs use `TrainJob.optimizer_class`."""
        if self.name not in _KINDS:
            hint = did_you_mean(self.name, _KINDS)
            raise Mistake(f'train.optimizer.name: "{self.name}" is not one of {", ".join(_KINDS)}.{hint}')
        return _KINDS[self.name]

    @property
    def movable(self) -> tuple[str, ...]:
        """The settings that are no identity under this schedule, since it holds its rate until they apply."""
        return ("decay_steps", "cooldown_steps") if self.schedule in ("wsd", "constant") else ()

    @property
    def cooldown(self) -> tuple[int, int] | None:
        """wsd's last step at the full rate, and the step at which its decay ends."""
        length = self.cooldown_steps or max(1, self.decay_steps // 10)
        start = max(self._plateau, self.decay_steps - length)
        return (start, self.decay_steps) if self.schedule == "wsd" else None

    @property
    def _plateau(self) -> int:
        return self.warmup_steps if self.rewarms else self.from_step or self.warmup_steps

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 1."""
        if not (timed := self.timed_cooldown) or step <= timed.start:
            return self._scheduled_rate(step)
        top = self._scheduled_rate(timed.start)
        is_warm = timed.start >= self.warmup_steps
        lowest = min(top, self.min_lr_ratio * (self.lr if is_warm else top))
        return top - (top - lowest) * min(1.0, (step - timed.start) / max(1, timed.end - timed.start))

    def _scheduled_rate(self, step: int) -> float:
        if step <= self.warmup_steps and not self.from_step:
            return self.lr * step / self.warmup_steps
        if step <= self.warmup_steps and self.rewarms:
            risen = max(0, step - self.from_step) / (self.warmup_steps - self.from_step)
            return self.from_lr + (self.lr - self.from_lr) * risen
        top = self.lr if self.rewarms else self.from_lr or self.lr
        lowest = min(1.0, self.min_lr_ratio * (self.lr / top))
        start, end = self.cooldown or (self._plateau, self.decay_steps)
        done = 0.0 if self.schedule == "constant" else min(1.0, max(0, step - start) / max(1, end - start))
        if self.schedule == "cosine":
            return top * (lowest + (1 - lowest) * (1 + math.cos(math.pi * done)) / 2)
        return top * (1 - (1 - lowest) * done)
