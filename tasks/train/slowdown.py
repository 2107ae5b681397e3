"""Notice a drop in throughput that lasts."""

from statistics import median

_STRETCH_STEPS = 20
_SLOW_SHARE = 0.8
_LASTING_SECONDS = 600


class Slowdown:
    """Compares the median rate of each stretch of steps with the best, so one slow step is no drop."""

    def __init__(self, best_rate: float = 0) -> None:
        self.best_rate = best_rate
        self._rates: list[float] = []
        self._slow_seconds = self._stretch_seconds = 0.0

    def add(self, rate: float, seconds: float) -> float | None:
        """The share of the best rate that is left, once for each drop that has lasted."""
        self._rates.append(rate)
        self._stretch_seconds += seconds
        if len(self._rates) < _STRETCH_STEPS:
            return None
        typical, before = median(self._rates), self._slow_seconds
        self.best_rate = max(self.best_rate, typical)
        self._slow_seconds = before + self._stretch_seconds if typical < _SLOW_SHARE * self.best_rate else 0
        self._rates, self._stretch_seconds = [], 0
        return typical / self.best_rate if before < _LASTING_SECONDS <= self._slow_seconds else None
