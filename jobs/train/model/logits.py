"""The measure by which copies of a model are compared."""

import numpy as np

FULL_PRECISION = 2e-3
"""Float32 itself agrees a thousand times better, but NVIDIA's containers turn on TF32 for it."""
HALF_PRECISION = 5e-2


def logit_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The difference as a share of the logits' spread: 0 for the same model, about 1 for another.

    A constant added to all of a position's logits changes no prediction, so it counts for neither.
    """
    if expected.shape[-1] == 1:
        # A reward model gives each row one score, and only their differences count.
        actual, expected = actual.T, expected.T
    difference = actual.astype(np.float32) - expected.astype(np.float32)
    if not np.isfinite(difference).all():
        return float("inf")
    spread = expected.astype(np.float32).var(axis=-1).mean()
    return float(np.sqrt(difference.var(axis=-1).mean() / max(spread, 1e-30)))
