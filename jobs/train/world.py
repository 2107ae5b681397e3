"""The job's processes: how they join each other, and how they are laid out."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from jobs.contract.errors import Mistake
from jobs.contract.placement import Placement
from jobs.contract.train import OLDEST_TORCH, TrainJob
from jobs.train import transport
from jobs.train.node import bind_near_gpu, require_gpus, require_open_files

T = TypeVar("T")
_LAZY = "TORCH_GLOO_LAZY_INIT"


@dataclass(frozen=True)
class World:
    device: torch.device
    mesh: DeviceMesh
    """Its dimensions are replicate, shard and tensor."""
    rank: int
    size: int
    tensor_size: int
    side_group: Any
    """On CPUs, for checkpoints: a save in the background hangs if it shares training's group."""
    context_group: Any = None
    """The ranks that split this one's sequences. They shard the weights as data-parallel ranks do."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def readers(self) -> int:
        """How many ranks read each sequence."""
        return self.tensor_size * (self.context_group.size() if self.context_group else 1)

    @property
    def data_rank(self) -> int:
        return self.rank // self.readers

    @property
    def data_size(self) -> int:
        return self.size // self.readers

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Not for use during a save, which has the group to itself."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.side_group)
        return values

    def from_leader(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.side_group)
        return box[0]


def join(job: TrainJob) -> World:
    """Meet the other processes, by the variables that torchrun sets, and take a device."""
    # NVIDIA's containers hold builds such as 2.8.0a0, which count as older than 2.8.
    if torch.__version__ < f"{OLDEST_TORCH}.dev0":
        raise Mistake(
            f"Training needs torch {OLDEST_TORCH} or newer, and the job has {torch.__version__}. "
            "Give the cluster a newer `python` or container."
        )
    torch.set_num_threads(max(1, Placement().cpus // job.settings.processes_per_node))
    device = _take_gpu(job) if job.gpus else torch.device("cpu")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if job.gpus else "gloo", timeout=_patience(job))
    if job.gpus:
        dist.all_reduce(torch.zeros(1, device=device))
        transport.report(job.network_fix, leads=dist.get_rank() == 0)
    size, tensor = dist.get_world_size(), job.recipe.tensor_parallel
    mesh, context = lay_out(job, device.type)
    # torch has given this a public name, and warns of the private one.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    for group in filter(None, [*mesh.get_all_groups(), context]):
        # A mesh's groups start with their back end's own timeout, which for NCCL is 10 minutes.
        set_timeout(_patience(job), group)
    require_open_files(size)
    return World(device, mesh, dist.get_rank(), size, tensor, sparse_group(_patience(job)), context)


def lay_out(job: TrainJob, device_type: str) -> tuple[DeviceMesh, Any]:
    """The mesh, and this rank's context-parallel group if there is one."""
    tensor, context = job.recipe.tensor_parallel, job.recipe.context_parallel
    others = dist.get_world_size() // tensor
    shards = job.settings.shards(others, tensor)
    shape, names = (others // shards, shards, tensor), ("replicate", "shard", "tensor")
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=names)
    if context == 1:
        return mesh, None
    ranks = torch.arange(others * tensor).view(-1, context, tensor).mT.reshape(-1, context)
    return mesh, dist.new_subgroups_by_enumeration(ranks.tolist())[0]


def _patience(job: TrainJob) -> timedelta:
    """Longer than the watchdog's, which says more about a hang than a timeout does."""
    return timedelta(seconds=2 * max(job.settings.allowance("starting"), job.settings.allowance("saving")))


def _take_gpu(job: TrainJob) -> torch.device:
    wanted, index = job.settings.processes_per_node, int(os.environ["LOCAL_RANK"])
    require_gpus(wanted)
    torch.cuda.set_device(index)
    if job.settings.numa_binding:
        cards = [torch.cuda.get_device_properties(each) for each in range(wanted)]
        addresses = [f"{c.pci_domain_id:04x}:{c.pci_bus_id:02x}:{c.pci_device_id:02x}.0" for c in cards]
        bind_near_gpu(addresses, index)
    return torch.device("cuda", index)


def sparse_group(timeout: timedelta) -> Any:
    """Return a gloo group of all ranks that connects only the pairs which talk to each other.

    gloo usually connects every pair, which is half a million sockets for 128 nodes, again in each round. Its
    gathers, broadcasts and barriers need only a star around rank 0 and a few neighbours for each rank.

    Every rank must call this. The group takes one collective at a time, and the root must be rank 0.
    """
    with _connecting_lazily(), _without_native_output():
        group = dist.new_group(backend="gloo", timeout=timeout)
    _connect(group)
    return group


@contextmanager
def _connecting_lazily() -> Iterator[None]:
    """Make only our own group connect lazily, since lazy connections have raced in concurrent collectives."""
    is_ours = _LAZY not in os.environ
    os.environ.setdefault(_LAZY, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_LAZY]


@contextmanager
def _without_native_output() -> Iterator[None]:
    """Hide torch's own output.

    In 2.8, each rank of a lazy group prints all the ranks that it hasn't met yet.
    """
    sys.stdout.flush()
    # Python's own output still goes to the log, since the watchdog may have a hang to report.
    with open(os.dup(1), "w") as log, open(os.devnull, "w") as nowhere, redirect_stdout(log):
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(log.fileno(), 1)


def _connect(group: Any) -> None:
    """Use each pattern once, so that no connection is left for a save to make.

    A network that gloo can't use then fails the start. And a peer's death is noticed at once, whereas a
    rank that waits for a dead peer to connect can wait past its timeout.
    """
    own, everyone = torch.zeros(1), list(torch.zeros(group.size(), 1))
    dist.gather(own, everyone if group.rank() == 0 else None, dst=0, group=group)
    dist.broadcast(own, src=0, group=group)
    dist.all_gather(everyone, own, group=group)
    dist.barrier(group)
