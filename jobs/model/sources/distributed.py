"""Reads single tensors from a torch.distributed.checkpoint, whatever layout saved it."""

import math

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from jobs.contract.errors import Mistake
from jobs.train.checkpoints.reader import CheckpointReader, read_index


class _Into(DefaultLoadPlanner):
    def __init__(self, target: torch.Tensor) -> None:
        super().__init__()
        self._target = target

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._target


class DistributedCheckpoint:
    """`dcp.load` would parse the metadata again for each tensor, and a large run's takes many seconds."""

    def __init__(self, folder: str) -> None:
        self._folder, metadata = folder, read_index(folder)
        self._reader = CheckpointReader(folder, metadata)
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        stored = metadata.state_dict_metadata.items()
        self._tensors = {key: entry for key, entry in stored if isinstance(entry, TensorStorageMetadata)}
        self.shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}

    def read(self, key: str, index: int | None = None) -> torch.Tensor:
        """The whole tensor, or only `tensor[index]`."""
        if key not in self._tensors:
            raise Mistake(f"The checkpoint in {self._folder} has no tensor {key}.")
        stored = self._tensors[key]
        offsets, sizes = [0] * len(stored.size), list(stored.size)
        if index is not None:
            offsets[0], sizes[0] = index, 1
        wanted = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        pieces = create_read_items_for_chunk_list(key, stored, [wanted])
        if sum(math.prod(piece.lengths) for piece in pieces) < math.prod(sizes):
            raise Mistake(f"The checkpoint in {self._folder} holds only a part of {key}.")
        tensor = torch.empty(sizes, dtype=stored.properties.dtype)
        self._reader.read_data(LoadPlan(pieces), _Into(tensor)).wait()
        return tensor if index is None else tensor[0]
