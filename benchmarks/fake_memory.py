"""The peak memory of the torch engine's step on one rank of any layout, measured with fake tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from jobs.contract.train import TrainJob
from jobs.train.engines.torch.learner import Learner
from jobs.train.model import loss, parallel
from jobs.train.world import World, lay_out


class _FakeWorld(World):
    """Every rank has what this one has."""

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size

    def from_leader(self, value: Any) -> Any:
        return value


@contextmanager
def fake_ranks(size: int) -> Iterator[None]:
    """This process is the first of so many, and its collectives move nothing."""
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    join_meshes = DeviceMesh._concatenate

    def with_real_ranks(meshes: list[DeviceMesh]) -> DeviceMesh:
        with _disable_current_modes():
            return join_meshes(meshes)

    try:
        with patch.object(DeviceMesh, "_concatenate", with_real_ranks):
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def fake_job(job: TrainJob, size: int) -> Iterator[World]:
    """Meanwhile tensors take no memory, and the loss has a GPU's chunks."""
    with fake_ranks(size):
        mesh, context = lay_out(job, "cpu")
        with (
            patch.dict(loss._LOGITS_AT_ONCE, cpu=loss._LOGITS_AT_ONCE["cuda"]),
            patch.object(parallel, "initialize", _without_values),
            FakeTensorMode(allow_non_fake_inputs=True),
        ):
            yield _FakeWorld(torch.device("cpu"), mesh, 0, size, job.recipe.tensor_parallel, None, context)


def _without_values(model: Any, part: str, modules: list[torch.nn.Module], *more: object) -> None:
    for module in modules:
        for name, each in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty(each.shape)))
        for name, each in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(each.shape, dtype=each.dtype))
    model.tie_weights()


class _Peak(TorchDispatchMode):
    """Adds up the storages that are alive after each operation. FSDP frees some by resizing them."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        self._alive: WeakSet[Any] = WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves(result) if isinstance(each, FakeTensor)]
        self._alive.update(each.untyped_storage() for each in tensors if each.device.type == "cpu")
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._alive))
        return result


def peak_bytes(job: TrainJob, world_size: int) -> int:
    """Of a step of two micro-batches, without `torch.compile`."""
    with fake_job(job, world_size) as world, _Peak() as peak:
        rows = torch.zeros(job.recipe.micro_batch_size, job.recipe.model.context, dtype=torch.int64)
        Learner(job, world).learn(1, [(rows, rows)] * 2)
    return peak.bytes
