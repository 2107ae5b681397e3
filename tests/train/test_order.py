import tracemalloc
from collections import Counter

import numpy as np
import pytest

from jobs.contract.errors import Mistake
from jobs.data.indexed import read_tokens
from jobs.train.data.order import Blend, shuffled
from jobs.train.data.sequences import open_sequences, token_ranges
from tests.train.samples import make_job


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 17, 64, 1000])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(shuffled(index, size, key=7) for index in range(size)) == list(range(size))


def test_the_order_never_changes():
    """A checkpoint of an earlier version must go on with the data that it hasn't seen."""
    blend = Blend([1000, 500], [], seed=1234)
    assert [blend[number] for number in (0, 1, 2, 10**9)] == [(0, 925), (0, 2), (0, 205), (0, 20)]


def test_each_epoch_has_every_window_once_in_a_new_order():
    blend = Blend([30, 0, 70], [], seed=1)
    first, second = ([blend[number] for number in range(start, start + 100)] for start in (0, 100))
    everything = [(0, window) for window in range(30)] + [(2, window) for window in range(70)]
    assert sorted(first) == sorted(second) == everything
    assert first != second
    assert first != [Blend([30, 0, 70], [], seed=2)[number] for number in range(100)]


def test_weights_are_met_and_windows_are_used_evenly():
    blend = Blend([100, 800, 100], [3, 1, 0], seed=1)
    draws = Counter(blend[number] for number in range(3000))
    assert Counter(shard for shard, _ in draws.elements()) == {0: 2250, 1: 750}
    assert {count for (shard, _), count in draws.items() if shard == 0} == {22, 23}
    assert {count for (shard, _), count in draws.items() if shard == 1} == {1}


def test_300_billion_tokens_need_no_index_and_are_mixed_within_a_batch():
    windows = 10**10 // 2048
    tracemalloc.start()
    blend = Blend([windows] * 30, [], seed=1)
    batch = [blend[70_000 * 2048 + row] for row in range(512)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert len({shard for shard, _ in batch}) == 30
    assert abs(np.mean([window for _, window in batch]) / windows - 0.5) < 0.05


def test_each_part_of_the_split_reads_only_its_own_tokens(tmp_path, corpus):
    job = make_job(tmp_path, corpus)
    bounds = []
    for part in ("train", "validation", "test"):
        ranges = token_ranges(corpus, job.recipe.split, part)
        bounds.append(ranges[0][1:])
        own = [
            read_tokens(p)[at : at + 17] for p, start, stop in ranges for at in range(start, stop - 16, 16)
        ]
        sequences = open_sequences(job, part)
        assert sorted(sequences[n].tolist() for n in range(sequences.size)) == sorted(w.tolist() for w in own)
    assert bounds == [(0, 4800), (4800, 5400), (5400, 6000)]


def test_a_part_too_small_for_a_sequence_has_none(tmp_path, corpus):
    assert open_sequences(make_job(tmp_path, corpus, split=[1, 0, 0]), "validation") is None


def test_tokens_of_another_tokenizer_are_refused(tmp_path, corpus):
    sequences = open_sequences(make_job(tmp_path, corpus.model_copy(update={"vocab_size": 5})), "train")
    with pytest.raises(Mistake, match="outside the vocabulary of 5"):
        sequences[0]


def test_synthetic_data_depends_only_on_the_seed_and_the_number(tmp_path, corpus):
    synthetic = corpus.model_copy(update={"prefixes": [], "shard_tokens": []})
    one, same, other = (open_sequences(make_job(tmp_path, synthetic, seed=s), "train") for s in (1, 1, 2))
    assert one[5].tolist() == same[5].tolist() != other[5].tolist()
    assert one[5].tolist() != one[6].tolist()
