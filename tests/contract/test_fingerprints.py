"""Neither a new setting nor a better default changes the fingerprint of a value that stays the same."""

from typing import Annotated

import pytest

from jobs.contract.fingerprints import UNFINGERPRINTED, FirstDefault, fingerprint
from jobs.contract.settings import Settings


class Inner(Settings):
    size: int = 5


class Before(Settings):
    rate: float = 0.1
    inner: Inner = Inner()


class BetterInner(Settings):
    size: Annotated[int, FirstDefault(5)] = 8


class After(Settings):
    rate: Annotated[float, FirstDefault(0.1)] = 0.3
    inner: BetterInner = BetterInner()
    added: bool = False
    threads: Annotated[int, UNFINGERPRINTED, FirstDefault(1)] = 4


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.7])
@pytest.mark.parametrize("size", [5, 8, 9])
def test_the_same_values_have_the_same_fingerprint(rate, size):
    values = {"rate": rate, "inner": {"size": size}}
    assert fingerprint(After(**values)) == fingerprint(Before(**values))


def test_a_better_default_is_another_value():
    assert fingerprint(After()) == fingerprint(Before(rate=0.3, inner={"size": 8})) != fingerprint(Before())
