"""Which layout to time next: the one that is expected to gain most over the fastest so far.

The logarithm of a step's time is taken to be a sum of effects, one for each choice, of which every trial
tells more. That is Bayesian linear regression, with the usual costs as its prior.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from jobs.contract.tuning import Candidate, Layout, Trial

_EFFECTS = {
    "hybrid": (0.02, 0.1),
    "sharded": (0.05, 0.2),
    "selective": (0.1, 0.06),
    "recomputed": (0.28, 0.08),
    "small micro-batch": (0.2, 0.25),
    "sharded small micro-batch": (0.05, 0.15),
    "tensor_parallel": (0.08, 0.12),
    "context_parallel": (0.1, 0.12),
    "pipeline_parallel": (0.08, 0.12),
    "expert_parallel": (0.0, 0.15),
    "any": (0.0, 30.0),
}
"""The mean and the spread of each, before any trial. Those of the parallel sizes are for each doubling."""
_UNEXPLAINED = 0.02
_WORTH_A_TRIAL = 1e-4
_MISJUDGED, _MISJUDGED_BY = 0.3, 0.3
"""The chance that a layout at the estimated limit fits, and the share of the range over which that fades."""


def _effects(layout: Layout) -> list[float]:
    sharding, recomputing = layout.get("data_parallel"), layout["activation_checkpointing"]
    small = 1 / int(layout["micro_batch_size"])
    values = {
        "hybrid": sharding == "hybrid",
        "sharded": sharding == "sharded",
        "selective": recomputing == "selective",
        "recomputed": recomputing is True,
        "small micro-batch": small,
        "sharded small micro-batch": small * (sharding == "sharded"),
        "any": 1,
    }
    return [
        float(values[name]) if name in values else math.log2(int(layout.get(name, 1))) for name in _EFFECTS
    ]


def next_candidate(
    candidates: Sequence[Candidate], trials: Mapping[int, Trial], gpu_memory: float
) -> int | None:
    """`trials` are by their candidates' places. None once no other is likely to be faster."""
    if not trials:
        return 0
    chances = _chances_to_fit(candidates, trials, gpu_memory)
    times = {
        place: -math.log(each.tokens_per_second) for place, each in trials.items() if each.tokens_per_second
    }
    if times:
        worth = chances * _expected_gains(candidates, times)
    else:
        # Nothing has run yet, so first find out what does.
        worth = chances * (chances >= min(0.6, chances.max())) * np.exp(-_posterior(candidates, times)[0])
    return int(worth.argmax()) if worth.max() > _WORTH_A_TRIAL else None


def _chances_to_fit(
    candidates: Sequence[Candidate], trials: Mapping[int, Trial], gpu_memory: float
) -> np.ndarray:
    """The true limit lies between the largest estimate that has fitted and the smallest that hasn't."""
    memory = np.array([each.memory for each in candidates])
    fitted = [memory[place] for place, each in trials.items() if each.status == "done"]
    too_large = [memory[place] for place, each in trials.items() if each.status == "out of memory"]
    low, high = (
        max(fitted, default=memory.min()),
        min(too_large, default=1.25 * max(gpu_memory, memory.max())),
    )
    chances = np.clip((high - memory) / max(1.0, high - low), 0, 1)
    if too_large:
        # The estimate may put two layouts in the wrong order, but not where one only asks for more.
        failed = [candidates[p].layout for p, each in trials.items() if each.status == "out of memory"]
        asked = np.array([_demands(each.layout) for each in candidates])
        hopeless = np.any([(asked >= _demands(each)).all(1) for each in failed], axis=0)
        excess = np.maximum(0, memory - high) / max(1.0, high - memory.min())
        chances = np.maximum(chances, _MISJUDGED * np.exp(-excess / _MISJUDGED_BY)) * ~hopeless
    chances[list(trials)] = 0
    return chances


def _demands(layout: Layout) -> list[int]:
    """For each choice, a number that grows with the memory that it takes."""
    return [
        int(layout["micro_batch_size"]),
        ["sharded", "hybrid", "replicated"].index(str(layout.get("data_parallel", "replicated"))),
        [True, "selective", False].index(layout["activation_checkpointing"]),
        *(-int(size) for name, size in layout.items() if name.endswith("_parallel") and name in _EFFECTS),
    ]


def _posterior(candidates: Sequence[Candidate], times: Mapping[int, float]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the spread of each candidate's log time."""
    effects = np.array([_effects(each.layout) for each in candidates])
    usual, spread = np.array(list(_EFFECTS.values())).T
    seen, measured = effects[list(times)], np.array(list(times.values()))
    covariance = np.linalg.inv(np.diag(spread**-2) + seen.T @ seen / _UNEXPLAINED**2)
    mean = covariance @ (usual / spread**2 + seen.T @ measured / _UNEXPLAINED**2)
    return effects @ mean, np.sqrt(((effects @ covariance) * effects).sum(1) + _UNEXPLAINED**2)


def _expected_gains(candidates: Sequence[Candidate], times: Mapping[int, float]) -> np.ndarray:
    mean, spread = _posterior(candidates, times)
    normal = NormalDist()
    return spread * np.array(
        [z * normal.cdf(z) + normal.pdf(z) for z in (min(times.values()) - mean) / spread]
    )
