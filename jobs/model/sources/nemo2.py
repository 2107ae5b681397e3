"""Checkpoints of NeMo 2, which hold one of Megatron Core's."""

import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch.distributed.checkpoint import FileSystemReader

from jobs.contract.model import ConvertJob
from jobs.model.sources.base import Source
from jobs.model.sources.megatron import megatron_source


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return SimpleNamespace if module.startswith("megatron.") else super().find_class(module, name)


class _Reader(FileSystemReader):
    """The metadata is pickled as classes of Megatron's. They only hold fields, so it needn't be installed."""

    def read_metadata(self, *args: Any, **options: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _Unpickler(file).load()


def open_source(job: ConvertJob) -> Source:
    return megatron_source(job, Path(job.checkpoint.path, "weights"), "module.", _Reader)
