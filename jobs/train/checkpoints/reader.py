"""Reads a torch.distributed.checkpoint, whichever torch and Python wrote it.

Its index is a pickle. A run may train in one image and convert in another, or move to an older cluster.
"""

import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch.distributed.checkpoint import FileSystemReader, Metadata
from torch.distributed.checkpoint.metadata import TensorProperties


class _Properties(TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        # Newer versions append fields that loading doesn't need, and older ones refuse those.
        super().__setstate__(state[: len(TensorProperties().__getstate__())])


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # NeMo 2 pickles classes of Megatron's. They only hold fields, so it needn't be installed.
        if module.startswith("megatron."):
            return SimpleNamespace
        # Python 3.13 alone keeps its paths in a module of that name.
        found = super().find_class("pathlib" if module == "pathlib._local" else module, name)
        return _Properties if found is TensorProperties else found


def read_index(folder: str) -> Metadata:
    with Path(folder, ".metadata").open("rb") as file:
        return _Unpickler(file).load()


class CheckpointReader(FileSystemReader):
    """Is given the index. That grows with the job that wrote it, so it should be read only once."""

    def __init__(self, folder: str, index: Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *arguments: Any, **options: Any) -> Metadata:
        return self._index
