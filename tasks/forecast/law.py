"""A scaling law, loss = floor + scale * compute ** -exponent, and what it says of more compute."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_LEAST_NOISE = 0.003
"""Two seeds of one run differ by about this share of their loss, however well a few points happen to fit."""
_MOST_NOISE, _WIDEST = 0.01, 0.15
_CONFIDENCE = 0.95
_USUAL_EXPONENT, _EXPONENTS_SPREAD = 0.154, 0.3
"""Chinchilla's, for the loss above its floor, and the spread of its logarithm."""


class Law(NamedTuple):
    floor: float
    scale: float
    exponent: float
    """For compute as a share of the run's."""

    def loss(self, compute: float) -> float:
        return float(self.floor + self.scale * compute**-self.exponent)


class Prediction(NamedTuple):
    law: Law
    low: float
    high: float
    doubt: str
    """Why the fit is poor, if it is."""


def extrapolate(compute: Sequence[float], losses: Sequence[float]) -> Prediction:
    """The loss at a compute of 1, from those at less. The interval has every law that fits about as well."""
    # Here, since a run's controller reads forecasts and has no SciPy.
    import numpy as np
    from scipy import optimize, stats

    shares, measured = np.array(compute), np.array(losses)
    # The smallest runs are the noisiest and the least like the run itself, and would bend the law early.
    weights = np.sqrt(shares / shares.max())

    def fit(exponent: float) -> tuple[float, Law]:
        """With the exponent given, the law is linear. The errors are relative."""
        terms = np.stack([np.ones_like(shares), shares**-exponent], axis=1) * (weights / measured)[:, None]
        (floor, scale), error = optimize.nnls(terms, weights)
        return error**2, Law(float(floor), float(scale), exponent)

    fits = [fit(float(exponent)) for exponent in np.geomspace(0.01, 1.0, 400)]
    least, spare = min(fits)[0], len(losses) - len(Law._fields)
    best = _likeliest(fits, least / spare)
    noise = max(_LEAST_NOISE, math.sqrt(least / spare))
    allowed = noise * float(stats.t.ppf((1 + _CONFIDENCE) / 2, spare))
    ends = [law.loss(1) for error, law in fits if error - least <= allowed**2 or law == best]
    # The run has a seed of its own too.
    low, high = min(ends) * (1 - allowed), max(ends) * (1 + allowed)
    return Prediction(best, low, high, _doubt(losses, noise, (high - low) / best.loss(1)))


def _likeliest(fits: list[tuple[float, Law]], variance: float) -> Law:
    """A few noisy points hardly fix the exponent, so it leans to the published one as far as they scatter."""

    def surprise(error: float, law: Law) -> float:
        return error + variance * (math.log(law.exponent / _USUAL_EXPONENT) / _EXPONENTS_SPREAD) ** 2

    return min(fits, key=lambda each: surprise(*each))[1]


def _doubt(losses: Sequence[float], noise: float, width: float) -> str:
    if any(larger >= smaller for smaller, larger in pairwise(losses)):
        return "a larger run of the ladder ended no lower than a smaller one"
    if noise > _MOST_NOISE:
        return f"the ladder's losses lie {noise:.1%} off the law"
    return f"the interval is {width:.0%} of the loss" if width > _WIDEST else ""
