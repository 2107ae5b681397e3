"""Applies a function to sharded matrices as wholes, each on one rank of the job.

Two all-to-alls bring a matrix's pieces to its owner and back, within the owner's replica. One all-reduce then
gives every replica the others' results. So it takes three collectives, however many layers there are.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from jobs.train.checkpoints.staging import deal
from jobs.train.world import World

_DTYPE = torch.bfloat16
"""Newton-Schulz computes in it, so nothing is lost on the way."""


class WholeMatrices:
    def __init__(self, matrices: Sequence[DTensor], world: World) -> None:
        self._matrices, self._world = matrices, world
        self._replicas, self._shards, self._splits = world.mesh.shape
        self._members = self._shards * self._splits
        self._first = world.rank - world.rank % self._members
        owners = deal([each.numel() * min(each.shape[-2:]) for each in matrices], world.size)
        self._own = [index for index, owner in enumerate(owners) if owner == world.rank]
        # By owner, so that what travels within this replica is one run of the buffer.
        self._order = sorted(range(len(matrices)), key=owners.__getitem__)
        self._shapes = [matrices[index].to_local().shape for index in self._order]
        self._to_owners = [0] * world.size
        for index, shape in zip(self._order, self._shapes, strict=True):
            self._to_owners[owners[index]] += math.prod(shape)

    def mapped(
        self, pieces: Sequence[torch.Tensor], function: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        """This rank's piece of each result, given its piece of each matrix. Every rank must call it."""
        sizes = [math.prod(shape) for shape in self._shapes]
        flat = torch.empty(sum(sizes), dtype=_DTYPE, device=self._world.device)
        views = {
            i: part.view(shape)
            for i, part, shape in zip(self._order, flat.split(sizes), self._shapes, strict=True)
        }
        for index, view in views.items():
            view.copy_(pieces[index])
        start = sum(self._to_owners[: self._first])
        stop = start + sum(self._to_owners[self._first : self._first + self._members])
        if self._members > 1:
            self._by_owners(flat[start:stop], function)
        else:
            for index in self._own:
                views[index].copy_(function(views[index]))
        if self._replicas > 1:
            flat[:start], flat[stop:] = 0, 0
            dist.all_reduce(flat, group=self._world.mesh.get_group("replicate"))
        return [views[index] for index in range(len(pieces))]

    def _by_owners(self, flat: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        wholes = {index: flat.new_empty(self._matrices[index].shape) for index in self._own}
        places = [
            [self._piece(whole, index, member) for index, whole in wholes.items()]
            for member in range(self._members)
        ]
        sent = self._in_replica(self._to_owners[self._first : self._first + self._members])
        taken = self._in_replica([sum(each.numel() for each in own) for own in places])
        pieces, arrived = [each for own in places for each in own], flat.new_empty(sum(taken))
        parts = arrived.split([each.numel() for each in pieces]) if pieces else ()
        dist.all_to_all_single(arrived, flat, taken, sent)
        for piece, part in zip(pieces, parts, strict=True):
            piece.copy_(part.view_as(piece))
        for whole in wholes.values():
            whole.copy_(function(whole))
        for piece, part in zip(pieces, parts, strict=True):
            part.view_as(piece).copy_(piece)
        dist.all_to_all_single(flat, arrived, sent, taken)

    def _in_replica(self, sizes: list[int]) -> list[int]:
        return [0] * self._first + sizes + [0] * (self._world.size - self._first - self._members)

    def _piece(self, whole: torch.Tensor, index: int, member: int) -> torch.Tensor:
        """What a rank of the replica holds. Tensor parallelism cuts first, and FSDP then shards the rows."""
        shard, split = divmod(member, self._splits)
        matrix = self._matrices[index]
        if "tensor" in matrix.device_mesh.mesh_dim_names and matrix.placements[-1].is_shard():
            whole = _chunk(whole, matrix.placements[-1].dim, self._splits, split)
        return _chunk(whole, 0, self._shards, shard)


def _chunk(tensor: torch.Tensor, dimension: int, count: int, index: int) -> torch.Tensor:
    """As `torch.chunk` cuts, but the last ones may be empty."""
    length = tensor.shape[dimension]
    size = -(-length // count)
    start = min(length, index * size)
    return tensor.narrow(dimension, start, min(size, length - start))
