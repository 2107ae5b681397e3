"""Which corpus each sequence comes from, and its number there. Both follow from arithmetic alone."""

from bisect import bisect_right
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jobs.contract.mixture import Mixing, Shares, shares_after
from jobs.contract.train import Checkpoint, TrainJob
from jobs.train.data.order import Place
from jobs.train.data.sequences import Sequences, batches_skipped


class Interleaving:
    """Deals numbers out to corpora by halving them again and again, each time as evenly as can be.

    So any stretch of numbers holds each corpus's share, to within one sequence for each halving.
    """

    def __init__(self, shares: Shares) -> None:
        self._name, names = next(iter(shares)), list(shares)
        halves = [
            {name: shares[name] for name in some}
            for some in (names[: len(names) // 2], names[len(names) // 2 :])
        ]
        self._halves = list(map(Interleaving, halves)) if names[1:] else []
        self._first = Fraction(sum(halves[0].values()), sum(shares.values()))

    def __getitem__(self, number: int) -> tuple[str, int]:
        """The corpus, and how many lower numbers it has."""
        if not self._halves:
            return self._name, number
        before = self._in_first(number)
        return (
            self._halves[0][before]
            if self._in_first(number + 1) > before
            else self._halves[1][number - before]
        )

    def below(self, number: int) -> Counter[str]:
        if not self._halves:
            return Counter({self._name: number})
        before = self._in_first(number)
        return self._halves[0].below(before) + self._halves[1].below(number - before)

    def _in_first(self, number: int) -> int:
        return number * self._first.numerator // self._first.denominator


class _Stretch(NamedTuple):
    start: int
    interleaving: Interleaving
    offsets: Counter[str]
    """What makes its counts carry on from those of the stretch before."""

    def drawn(self, number: int) -> Counter[str]:
        counts = self.offsets.copy()
        counts.update(self.interleaving.below(number))
        return +counts


class Mixture:
    """The training data from a checkpoint on. Each corpus is read on from where the last phase left it."""

    def __init__(self, corpora: dict[str, Sequences], job: TrainJob, start: Checkpoint) -> None:
        self._corpora, self._job, self.size = corpora, job, sum(each.size for each in corpora.values())
        mixing = start.mixing or Mixing(
            position=(start.step + start.skipped_batches) * job.recipe.global_batch_size
        )
        self._stretches = [
            _stretch(shares_after(job.phases, start.step), mixing.position, Counter(mixing.drawn))
        ]
        for phase in (phase for phase in job.phases if phase.from_step > start.step):
            first = (
                phase.from_step + batches_skipped(job, start, phase.from_step)
            ) * job.recipe.global_batch_size
            self._stretches.append(_stretch(phase.shares(), first, self._stretches[-1].drawn(first)))

    def __getitem__(self, number: int) -> np.ndarray:
        name, place = self.locate(number)
        return self._corpora[name][place]

    def place(self, number: int) -> Place:
        name, own = self.locate(number)
        return self._corpora[name].place(own)._replace(corpus=name)

    def locate(self, number: int) -> tuple[str, int]:
        stretch = self._stretch_of(number)
        name, before = stretch.interleaving[number]
        return name, before + stretch.offsets[name]

    def after(self, standing: Checkpoint) -> Mixing:
        """Return the mixture's state after the step that `standing` has just counted."""
        size = self._job.recipe.global_batch_size
        position = (standing.step + standing.skipped_batches) * size
        stretch = self._stretch_of(position - 1)
        drawn, seen = stretch.drawn(position), Counter(standing.mixing.seen if standing.mixing else {})
        seen += drawn - stretch.drawn(position - size)
        return Mixing(phases=self._job.phases, position=position, drawn=drawn, seen=seen)

    def _stretch_of(self, number: int) -> _Stretch:
        return self._stretches[max(0, bisect_right(self._stretches, number, key=lambda each: each.start) - 1)]


def _stretch(shares: Shares, start: int, drawn: Counter[str]) -> _Stretch:
    interleaving, offsets = Interleaving(shares), drawn.copy()
    offsets.subtract(interleaving.below(start))
    return _Stretch(start, interleaving, offsets)
