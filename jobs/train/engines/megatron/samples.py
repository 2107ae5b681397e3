"""Our sequences, in the form that Megatron's samplers and models take.

Megatron's own GPTDataset isn't used. It shuffles anew when a run is extended, and it cuts the splits by
documents, so the tokens that `evaluate` holds out would have been trained on.
"""

import signal

import torch
from torch.utils.data import Dataset, get_worker_info

from jobs.train.data.batches import as_rows
from jobs.train.data.sequences import Sequences

Batch = dict[str, torch.Tensor]


class Samples(Dataset):
    def __init__(
        self, sequences: Sequences, skipped: int = 0, masked: bool = False, eod_id: int | None = None
    ) -> None:
        """`masked` adds the causal mask, for a model that won't make its own.

        With `eod_id`, the positions start again in each document.
        """
        self._sequences, self._skipped, self._masked, self._eod_id = sequences, skipped, masked, eod_id

    def __len__(self) -> int:
        # The sequences repeat by themselves, and an epoch's end would send the sampler back.
        return 1 << 48

    def __getitem__(self, number: int) -> Batch:
        if get_worker_info():
            # Slurm warns every process of a job, and a reader that died of it would stop the last save.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ids, labels, *positions = map(
            torch.from_numpy, as_rows(self._sequences[self._skipped + number], self._eod_id)
        )
        length = len(ids)
        sample = {
            "tokens": ids,
            "labels": labels,
            "position_ids": positions[0] if positions else torch.arange(length),
            "loss_mask": torch.ones(length),
        }
        if self._masked:
            sample["attention_mask"] = torch.ones(1, length, length, dtype=torch.bool).triu(1)
        return sample
