"""A shard's drop list: the numbers of the documents that curation removes, from 0 and in order."""

from collections.abc import Iterator

import numpy as np

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.shards import Drops
from jobs.data.digest import digest_of
from jobs.data.rows import DocumentBatch

NUMBER = np.dtype("<u4")


def without_dropped(batches: Iterator[DocumentBatch], drops: Drops | None) -> Iterator[DocumentBatch]:
    if drops is None:
        yield from batches
        return
    if digest_of(drops.path) != drops.digest:
        raise Mistake(f"{drops.path} is damaged. Remove it, and run again.", Cause.SOURCE_CHANGED)
    numbers, first = np.fromfile(drops.path, NUMBER), 0
    for batch in batches:
        kept = np.ones(len(batch.texts), bool)
        start, stop = numbers.searchsorted(np.array([first, first + len(kept)], NUMBER))
        kept[numbers[start:stop] - first] = False
        first += len(kept)
        if kept.any():
            yield batch.only(kept.tolist())
    if first != drops.documents:
        raise Mistake(
            f"The shard has {first:,} documents, and had {drops.documents:,} when it was curated. Remove "
            f"the folder of {drops.path}, and run again.",
            Cause.SOURCE_CHANGED,
        )
