"""Reads the pairs or the prompts of the trl engine."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from jobs.contract.alignment import RECORDS
from jobs.contract.train import TrainJob
from jobs.data.block_sums import Checked
from jobs.train.data.chat_rows import ChatRows
from jobs.train.data.order import Blend, Place

_BYTES_AT_ONCE = 16 << 20


class _Shard:
    def __init__(self, prefix: str) -> None:
        self._path = prefix + RECORDS

    @cached_property
    def _lines(self) -> tuple[Checked, np.ndarray]:
        """The file, and where each line starts."""
        file = Checked(np.memmap(self._path, np.uint8, "r"), self._path)
        pieces = range(0, len(file), _BYTES_AT_ONCE)
        ends = [at + 1 + np.flatnonzero(file[at : at + _BYTES_AT_ONCE] == ord("\n")) for at in pieces]
        return file, np.concatenate([[0], *ends])

    def __getitem__(self, row: int) -> Any:
        file, starts = self._lines
        return json.loads(file[starts[row] : starts[row + 1]].tobytes())


class Records:
    """A sequence is a line of `RECORDS`."""

    def __init__(self, job: TrainJob, shares: list[range]) -> None:
        self._blend = Blend(list(map(len, shares)), job.settings.weights, job.settings.seed)
        self._shards, self._shares = list(map(_Shard, job.corpus.prefixes)), shares
        self.size, self._rows = self._blend.size, ChatRows(job, shares)

    def place(self, number: int) -> Place:
        """The shard also holds each record as a row of chats."""
        return self._rows.place(number)

    def __getitem__(self, number: int) -> Any:
        shard, row = self._blend[number]
        return self._shards[shard][self._shares[shard][row]]
