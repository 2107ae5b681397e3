"""A step waits for the device once, also where its work depends on its data."""

import numpy as np
import pytest

from jobs.data.indexed import LEARNED, STARTS_CHAT, STARTS_ROW
from tests.train.test_gpu_settings import MIXTRAL

pytestmark = pytest.mark.slow


@pytest.fixture
def chats(corpus, tmp_path):
    """Rows of 15 tokens, of which only some hold a second chat."""
    prefix, rows = tmp_path / "chats", corpus.shard_tokens[0] // 15
    for suffix in (".bin", ".idx"):
        prefix.with_suffix(suffix).symlink_to(corpus.prefixes[0] + suffix)
    flags = np.full((rows, 15), LEARNED, np.uint8)
    flags[:, 0], flags[::5, 7] = STARTS_ROW | STARTS_CHAT, STARTS_CHAT
    flags.tofile(prefix.with_suffix(".mask"))
    return corpus.model_copy(
        update={"prefixes": [str(prefix)], "shard_tokens": [flags.size], "shard_rows": [rows]}
    )


def counted(engine, **settings):
    """Each step's syncs after the first, and the graphs."""
    from benchmarks.counting import counting

    with counting() as counter:
        syncs = []
        engine(on_step=lambda: syncs.append(counter.take().syncs), precision="bf16", **settings)
        return set(syncs[1:]), counter.graphs()


def test_with_chats_whose_micro_batches_may_have_no_border(engine, chats):
    syncs, graphs = counted(engine, corpus=chats, compile=True, micro_batch_size=2)
    assert (syncs, graphs.training) == ({1}, 1)


def test_with_experts(engine):
    syncs, graphs = counted(engine, model=MIXTRAL, compile=True, global_batch_size=5, micro_batch_size=3)
    assert (syncs, graphs.training, graphs.breaks) == ({1}, 1, [])


def test_in_the_steps_that_compare_the_nodes(engine, monkeypatch):
    from jobs.train.recovery import stragglers

    compared = []
    monkeypatch.setattr(stragglers.Standings, "add", lambda self, times, *more: compared.append(times))
    monkeypatch.setattr(
        stragglers.World, "gather", lambda self, own: [own, "other"] if type(own) is str else [own]
    )
    assert counted(engine, max_steps=12)[0] == {1}
    assert [len(times) for times in compared] == [1]
    assert compared[0][0] > 0
