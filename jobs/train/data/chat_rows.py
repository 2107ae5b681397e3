"""Reads the sequences that chats were packed into."""

from functools import cached_property

import numpy as np

from jobs.contract.train import TrainJob
from jobs.data.block_sums import Checked
from jobs.data.indexed import LEARNED, STARTS_CHAT, STARTS_ROW, checked_tokens
from jobs.train.data.order import Blend, Place

IGNORED = -100
"""The label of a position that has no loss."""


class ChatShard:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    @cached_property
    def _files(self) -> tuple[Checked, np.ndarray, np.ndarray]:
        flags = Checked(np.memmap(path := f"{self._prefix}.mask", np.uint8, "r"), path)[:]
        return checked_tokens(self._prefix), flags, np.append(np.flatnonzero(flags >= STARTS_ROW), len(flags))

    def place(self, row: int) -> Place:
        return Place(self._prefix, *self._files[2][row : row + 2].tolist())

    def chats(self, row: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens of each, and the same with `IGNORED` for those that aren't the assistant's."""
        tokens, flags, starts = self._files
        ids, own = (np.array(each[starts[row] : starts[row + 1]], np.int64) for each in (tokens, flags))
        cuts = np.flatnonzero(own & STARTS_CHAT)[1:]
        return list(
            zip(np.split(ids, cuts), np.split(np.where(own & LEARNED, ids, IGNORED), cuts), strict=True)
        )


class ChatRows:
    """A sequence is three rows: the ids, the labels and the positions, which start again with each chat."""

    def __init__(self, job: TrainJob, shares: list[range]) -> None:
        self._blend = Blend(list(map(len, shares)), job.settings.weights, job.settings.seed)
        self._shards, self._shares = list(map(ChatShard, job.corpus.prefixes)), shares
        self.size, self._context = self._blend.size, job.recipe.model.context

    def place(self, number: int) -> Place:
        shard, row = self._blend[number]
        return self._shards[shard].place(self._shares[shard][row])

    def __getitem__(self, number: int) -> np.ndarray:
        shard, row = self._blend[number]
        chats = self._shards[shard].chats(self._shares[shard][row])
        parts = [np.stack([ids[:-1], labels[1:], np.arange(len(ids) - 1)]) for ids, labels in chats]
        room = np.arange(self._context - sum(part.shape[1] for part in parts))
        return np.concatenate([*parts, np.stack([0 * room, 0 * room + IGNORED, room])], axis=1)
