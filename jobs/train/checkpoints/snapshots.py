"""The torch engine's state in the agents' memory: each rank's part on its own node, and on the next."""

import os
import socket
import struct
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist

from jobs.contract.events import emit
from jobs.contract.pace import snapshots_fit
from jobs.contract.placement import ATTEMPT, FENCE, Placement
from jobs.contract.records import Record
from jobs.contract.rounds import Part, Round
from jobs.contract.settings import parse_duration
from jobs.contract.train import Checkpoint, TrainJob
from jobs.train.checkpoints import store
from jobs.train.checkpoints.staging import HostCopy, deal, local_part
from jobs.train.host_memory import job_memory, machine_memory
from jobs.train.recovery import snapshot_server
from jobs.train.recovery.rendezvous_store import RendezvousStore
from jobs.train.world import World

State = Callable[[], dict[str, torch.Tensor]]
"""Gives what a checkpoint holds, sharing memory with the model."""
_HEAD = struct.Struct("!II")
"""The CRC-32 of all that follows, and the length of the label. The tensors come after the label's room."""
_LABEL_ROOM = 1 << 16
_AUTO_SECONDS, _AUTO_COST = 60, 0.005
"""`auto` takes one each minute, or more rarely if their pauses would be over this share of the time."""


class Label(Record):
    standing: Checkpoint
    unsaved_seconds: float
    last_save: int
    """The step of the last save that had begun, which may never have reached the disk."""
    last_milestone: int
    """The same, among those that must be kept."""


class Restored(NamedTuple):
    label: Label
    content: bytearray
    is_save_lost: bool


class Snapshots:
    """Every rank makes the same calls."""

    def __init__(self, job: TrainJob, world: World) -> None:
        self._job, self._world = job, world
        rendezvous, here = RendezvousStore(os.environ[ATTEMPT]), Placement()
        self._key = rendezvous.key()
        # Only one rank reads the round's file, which grows with the job.
        self._round = world.from_leader(rendezvous.round(here.round) if world.leads else Round())
        members = self._round.members
        self._keepers = [members[rank] for rank in {here.node_rank, (here.node_rank + 1) % len(members)}]
        self._sender = ThreadPoolExecutor(1)
        self._copy: Future[None] | None = None
        self._pause = 0.0

    @classmethod
    def of(cls, job: TrainJob, world: World) -> "Snapshots | None":
        return cls(job, world) if job.settings.snapshot_every and FENCE in os.environ else None

    def find(self) -> Restored | None:
        """The round's snapshot, if all ranks get it whole and the disk has nothing that should come first."""
        if (first := self._round.snapshot) is None:
            return None
        world, content = self._world, bytearray()
        with suppress(OSError):
            part = first.model_copy(update={"rank": world.rank})
            content = snapshot_server.get(self._round.holders[world.rank], self._key, part)
        label = _label_of(content)
        if not all(world.gather(label is not None)):
            emit(
                "note",
                text=f"The snapshot of step {first.step} is damaged, so the disk's checkpoint is used.",
            )
            return None
        assert label
        newest = world.from_leader(self._newest_on_disk() if world.leads else 0)
        if not label.last_milestone <= newest <= first.step:
            return None
        return Restored(label, content, newest < label.last_save)

    def fit(self, state_bytes: int) -> bool:
        """Whether every node has room. For an interval that the user gave, the flow has checked that."""
        if self._job.settings.snapshot_every != "auto":
            return True
        world, here = self._world, Placement()
        # The mock's nodes share one machine, as may several pods.
        hosts = world.gather((socket.gethostname(), here.node_rank))
        sharing = len({node for host, node in hosts if host == socket.gethostname()})
        fits = snapshots_fit(state_bytes, here.nodes, min(machine_memory() / sharing, job_memory()))
        if not (fit := all(world.gather(fits))) and world.leads:
            emit("note", text="No snapshots are taken, since they would need over half of a node's memory.")
        return fit

    def attach(self, state: State, restored: Restored | None) -> None:
        """Replicas hold the same, so each keeps a share of it."""
        self._state, replicas, self._taken = state, self._world.mesh["replicate"], time.monotonic()
        tensors = _local(state)
        self._owners = deal([each.nbytes for each in tensors], replicas.size())
        self._host = HostCopy(self._own(tensors), _LABEL_ROOM)
        if restored:
            self._host.buffer[:] = restored.content
            for tensor, place in zip(self._own(tensors), self._host.tensors, strict=True):
                tensor.copy_(place)
            for tensor, owner in zip(tensors, self._owners, strict=True) if replicas.size() > 1 else ():
                dist.broadcast(dense := tensor.contiguous(), group=replicas.get_group(), group_src=owner)
                tensor.copy_(dense)

    def vote(self, step: int) -> tuple[bool, bool]:
        """Whether one is due, and whether the last is still being copied."""
        if isinstance(every := self._job.settings.snapshot_every, int):
            # A number of steps is kept to, so the copy has one step's time.
            if self._copy:
                self._copy.result()
            return step % every == 0, False
        is_copying = bool(self._copy and not self._copy.done())
        interval = max(_AUTO_SECONDS, self._pause / _AUTO_COST) if every == "auto" else parse_duration(every)
        return time.monotonic() - self._taken >= interval, is_copying

    def take(self, label: Label) -> None:
        """Returns once the state is in the host's memory."""
        self._taken = time.monotonic()
        # Asked for anew, since FSDP may move a shard to other memory.
        self._host.fill(self._own(_local(self._state)))
        self._pause = time.monotonic() - self._taken
        part = Part(round=self._round.number, step=label.standing.step, rank=self._world.rank)
        bulky = {"standing": {"files", "file_sizes"}}
        self._copy = self._sender.submit(self._send, part, label.model_dump_json(exclude=bulky).encode())

    def _own(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        replica = self._world.mesh.get_local_rank("replicate")
        return [each for each, owner in zip(tensors, self._owners, strict=True) if owner == replica]

    def _send(self, part: Part, label: bytes) -> None:
        content, packed = memoryview(self._host.buffer), zlib.compress(label)
        if _HEAD.size + len(packed) > _LABEL_ROOM:
            return emit("note", text="No snapshot is taken: the run's phases and skips are too many for one.")
        content[_HEAD.size : _HEAD.size + len(packed)] = packed
        _HEAD.pack_into(content, 0, zlib.crc32(content[_HEAD.size :]), len(packed))
        for keeper in self._keepers:
            # A node that can't take it is about to be found lost.
            with suppress(OSError):
                snapshot_server.put(keeper, self._key, part, content)
        return None

    def _newest_on_disk(self) -> int:
        store.remove_unfinished(self._job.checkpoints)
        return max(
            (int(each.name.removeprefix("step-")) for each in store.folders(self._job.checkpoints)), default=0
        )


def _local(state: State) -> list[torch.Tensor]:
    return [each for each in map(local_part, state().values()) if each.numel()]


def _label_of(content: bytearray) -> Label | None:
    if len(content) < _LABEL_ROOM:
        return None
    crc, length = _HEAD.unpack_from(content)
    with memoryview(content) as view:
        if zlib.crc32(view[_HEAD.size :]) != crc:
            return None
    return Label.model_validate_json(zlib.decompress(content[_HEAD.size : _HEAD.size + length]))
