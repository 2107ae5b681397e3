"""Pairs of documents with a known Jaccard similarity of their word 5-grams."""

import random
import string


def jaccard(one: str, other: str) -> float:
    first, second = (
        {tuple(w[at : at + 5]) for at in range(len(w) - 4)} for w in (one.split(), other.split())
    )
    return len(first & second) / len(first | second)


def planted(chance: random.Random, low: float, high: float, lengths: tuple[int, ...]) -> tuple[str, str]:
    """Of made-up words, so that no other document is like either."""
    while True:
        words = [_word(chance) for _ in range(chance.choice(lengths))]
        copy, similarity = list(words), chance.uniform(low, high)
        # A changed word spoils five n-grams.
        kept = (2 * similarity / (1 + similarity)) ** 0.2
        for place in chance.sample(range(len(words)), max(1, round(len(words) * (1 - kept)))):
            copy[place] = _word(chance)
        if low <= jaccard(one := " ".join(words), other := " ".join(copy)) <= high:
            return one, other


def _word(chance: random.Random) -> str:
    return "".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9)))
