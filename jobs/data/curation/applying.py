"""A shard's drop list, and the shard as that leaves it: with the remaining texts cleaned and redacted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jobs.contract.atomic import output_file
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.filters import registration_of
from jobs.contract.shards import Drops, Rewriting
from jobs.data.curation.redaction import Redactor, read_redactions
from jobs.data.digest import digest_of
from jobs.data.documents import DROPPED, NUMBER
from jobs.data.rows import DocumentBatch


def write_drops(path: str, kept: np.ndarray, redactions: str, kinds: Sequence[str]) -> Drops:
    """`redactions` is the scan's file, which has counts for these `kinds` if there are any."""
    with output_file(Path(path)) as file:
        file.write(np.flatnonzero(~kept).astype(NUMBER).data)
    drops = Drops(path=path, digest=digest_of(path), documents=len(kept))
    if kinds:
        rows = read_redactions(redactions, len(kinds))
        drops.redactions, drops.redactions_digest = redactions, digest_of(redactions)
        drops.redacted = dict(zip(kinds, rows[kept[rows[:, 0]], 1:].sum(axis=0).tolist(), strict=True))
    return drops


def kept_documents(drops: Drops) -> np.ndarray:
    """Whether each of the shard's documents is kept."""
    kept = np.ones(drops.documents, bool)
    kept[np.fromfile(_whole(drops.path, drops.digest), NUMBER)] = False
    return kept


def curated(batches: Iterator[DocumentBatch], drops: Drops | None, how: Rewriting) -> Iterator[DocumentBatch]:
    if drops is None:
        yield from batches
        return
    kept, redactor, first = kept_documents(drops), Redactor(how.redact, how.files), 0
    cleaners = [clean for name in how.filters if (clean := registration_of(name).clean)]
    # The scan has searched every text, so only those in which it found something are searched again.
    changes = np.zeros(len(kept), bool)
    if redactor.kinds:
        rows = read_redactions(_whole(drops.redactions, drops.redactions_digest), len(redactor.kinds))
        changes[rows[:, 0]] = True
    for batch in batches:
        own, first = slice(first, first + len(batch.texts)), first + len(batch.texts)
        if first <= len(kept) and kept[own].any():
            left = batch.only(kept[own].tolist())
            for clean in cleaners:
                left.texts[:] = map(clean, left.texts)
            for place in np.flatnonzero(changes[own][kept[own]]).tolist():
                left.texts[place] = redactor(left.texts[place])[0]
            yield left
    _require_count(first, drops)


@contextmanager
def curated_records(as_text: Callable[[Any], str], drops: Drops | None) -> Iterator[Callable[[Any], str]]:
    """Give a reader's `as_text` that passes over the chats, pairs or prompts that are dropped.

    They are counted before they are rendered, since which of them are bad depends on the model's template.
    """
    if drops is None:
        yield as_text
        return
    kept, count = kept_documents(drops), 0

    def unless_dropped(record: Any) -> str:
        nonlocal count
        count += 1
        return as_text(record) if count <= len(kept) and kept[count - 1] else DROPPED

    yield unless_dropped
    _require_count(count, drops)


def _whole(path: str, digest: str) -> str:
    if digest_of(path) != digest:
        raise Mistake(f"{path} is damaged. Remove it, and run again.", Cause.SOURCE_CHANGED)
    return path


def _require_count(count: int, drops: Drops) -> None:
    if count != drops.documents:
        raise Mistake(
            f"The shard has {count:,} documents, and had {drops.documents:,} when it was curated. Remove "
            f"the folder of {drops.path}, and run again.",
            Cause.SOURCE_CHANGED,
        )
