"""The order of a mixture."""

import random
from collections import Counter, defaultdict

import pytest

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.mixture import Phase, first_difference
from jobs.contract.train import Checkpoint
from jobs.train.checkpoints.resuming import going_on_from
from jobs.train.data.mixture import Mixture
from jobs.train.data.sequences import WithoutSkipped, open_corpora
from tests.train.samples import make_job


class Numbered:
    """A corpus whose sequences are its name and their number."""

    size = 1

    def __init__(self, name):
        self.name = name

    def __getitem__(self, number):
        return self.name, number


def phases(*pairs):
    return [Phase(from_step=step, weights=weights) for step, weights in pairs]


def job_with(corpus, weights, batch=8, **changes):
    return make_job("unused", corpus, global_batch_size=batch).model_copy(
        update={"phases": weights, **changes}
    )


def take(job, until, start=None):
    """The batches of the steps up to `until`, and the checkpoint there."""
    standing = going_on_from(job, start).model_copy(deep=True)
    mixture, size = (
        Mixture({name: Numbered(name) for name in "abcdefg"}, job, standing),
        job.recipe.global_batch_size,
    )
    sequences, batches = WithoutSkipped(mixture, job, standing), []
    for step in range(standing.step + 1, until + 1):
        batches.append([sequences[number] for number in range((step - 1) * size, step * size)])
        standing.advance(step, 1.0, job.skips.get(step, 0))
        standing.mixing = mixture.after(standing)
    return batches, Checkpoint.decode(standing.encode(), "")


def numbers_by_corpus(batches):
    found = defaultdict(list)
    for name, number in (each for batch in batches for each in batch):
        found[name].append(number)
    return found


@pytest.mark.parametrize("seed", range(8))
def test_each_phase_has_its_weights_and_each_corpus_is_read_straight_through(corpus, seed):
    chance = random.Random(seed)
    weights = [
        {n: chance.uniform(0.01, 9) for n in chance.sample("abcdefg", chance.randint(1, 7))} for _ in "123"
    ]
    job = job_with(corpus, phases(*zip((0, 50, 100), weights, strict=True)))
    batches, end = take(job, 150)
    for start, own in zip((0, 50, 100), weights, strict=True):
        seen = Counter(name for batch in batches[start : start + 50] for name, _ in batch)
        assert seen.keys() <= own.keys()
        for name, weight in own.items():
            assert seen[name] / 400 == pytest.approx(weight / sum(own.values()), abs=0.01)
    numbers = numbers_by_corpus(batches)
    assert all(each == list(range(len(each))) for each in numbers.values())
    assert end.mixing.seen == {name: len(each) for name, each in numbers.items()}
    stop = chance.choice([1, 49, 50, 51, 120])
    later, again = take(job, 150, take(job, stop)[1])
    assert (later, again.mixing) == (batches[stop:], end.mixing)


def test_an_edit_of_a_later_phase_gives_the_order_of_a_run_that_always_had_it(corpus):
    first = (0, {"b": 60, "c": 40})
    before, after = (
        job_with(corpus, phases(first, later)) for later in ((20, {"b": 1}), (30, {"a": 1, "c": 2}))
    )
    early, checkpoint = take(before, 20)
    assert early + take(after, 50, checkpoint)[0] == take(after, 50)[0]
    with pytest.raises(Mistake, match="after step 20 differ"):
        take(after, 50, take(before, 21)[1])


def test_weights_that_mean_the_same_are_no_change():
    old = phases((0, {"a": 60, "b": 30, "c": 10}))
    assert (
        first_difference(old, phases((0, {"c": 0.1, "b": 0.3, "a": 0.6, "d": 0}), (5, old[0].weights)), 0)
        is None
    )


def test_skipped_batches_are_passed_over_and_phases_keep_their_steps(corpus):
    job = job_with(corpus, phases((0, {"a": 1}), (4, {"b": 1})), batch=2, skips={2: 3, 5: 1})
    batches, end = take(job, 6)
    assert numbers_by_corpus(batches) == {"a": [0, 1, *range(8, 14)], "b": [2, 3, 4, 5]}
    assert end.mixing.seen == {"a": 8, "b": 4}
    assert take(job, 6, take(job, 3)[1])[0] == batches[3:]


def test_a_fork_reads_each_corpus_on_from_where_its_parent_stood(corpus):
    weights = phases((0, {"a": 2, "b": 1}))
    batches, parent = take(job_with(corpus, weights), 10)
    assert take(job_with(corpus, weights, fork=parent), 20)[0] == take(job_with(corpus, weights), 20)[0][10:]
    later, end = take(job_with(corpus, phases((0, {"b": 1, "c": 1})), batch=6, fork=parent), 15)
    assert all(each == list(range(len(each))) for each in numbers_by_corpus(batches + later).values())
    assert end.mixing.seen == {"b": 15, "c": 15}


def test_a_corpus_gives_each_sequence_once_an_epoch_whatever_the_others_are(corpus):
    alone, among = (
        open_corpora(job_with(Corpus.mixed(dict.fromkeys(names, corpus)), []), "train")
        for names in ("b", "ab")
    )
    size = alone["b"].size
    epochs = [[alone["b"][n].tobytes() for n in range(first, first + size)] for first in (0, size)]
    assert sorted(epochs[0]) == sorted(epochs[1])
    assert epochs[1] != epochs[0] == [among["b"][n].tobytes() for n in range(size)]
