"""Telling a loss that has spiked from one that is only noisy."""

from pydantic import BaseModel

_SETTLING_STEPS = 20
_WEIGHT = 0.05
_NOISES = 6
_LEAST_RISE = 0.05


class LossTrend(BaseModel):
    """It is saved with each checkpoint, so an interruption changes no verdict."""

    steps: int = 0
    usual: float = 0
    noise: float = 0
    """The mean change from one step to the next, which a steady fall hardly adds to."""
    last: float = 0
    high_since: int = 0
    """The first step of the spike that the loss is in, or 0. The rest stands still meanwhile."""

    def add(self, step: int, loss: float) -> None:
        limit = self.usual + max(_NOISES * self.noise, _LEAST_RISE * self.usual)
        if self.steps >= _SETTLING_STEPS and loss > limit:
            self.high_since = self.high_since or step
            return
        if self.steps:
            self.noise += max(_WEIGHT, 1 / self.steps) * (abs(loss - self.last) - self.noise)
        self.steps, self.last, self.high_since = self.steps + 1, loss, 0
        self.usual += max(_WEIGHT, 1 / self.steps) * (loss - self.usual)

    def steps_high(self, step: int) -> int:
        return self.high_since and step - self.high_since + 1
