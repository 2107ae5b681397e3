"""Copies of the training state in the host's memory, for saves and snapshots, and who makes which."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

_ALIGNMENT = 64


class HostCopy:
    """One buffer with room for some tensors, which a GPU can write to directly.

    torch's own pinned memory is rounded up to a power of two, which would waste up to half of it.
    """

    def __init__(self, tensors: list[torch.Tensor], header: int = 0) -> None:
        """The first `header` bytes are the caller's."""
        starts = [header]
        for tensor in tensors:
            starts.append(starts[-1] + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT)
        self.buffer = mmap.mmap(-1, max(1, starts[-1]), mmap.MAP_PRIVATE)
        self.tensors = [self._place(*each) for each in zip(tensors, starts, strict=False)]
        self._is_pinned = any(tensor.is_cuda for tensor in tensors)
        if self._is_pinned:
            _pin(self.buffer)

    def fill(self, tensors: list[torch.Tensor]) -> None:
        """Returns once they are copied."""
        for tensor, place in zip(tensors, self.tensors, strict=True):
            place.copy_(tensor, non_blocking=True)
        if self._is_pinned:
            torch.cuda.synchronize()

    def _place(self, like: torch.Tensor, start: int) -> torch.Tensor:
        """Make a tensor in the buffer with a storage of its own size, since a checkpoint's writer clones a
        view.
        """
        if not like.numel():
            return torch.empty(like.shape, dtype=like.dtype)
        return torch.frombuffer(self.buffer, dtype=like.dtype, count=like.numel(), offset=start).view(
            like.shape
        )


def _pin(buffer: mmap.mmap) -> None:
    runtime, address = torch.cuda.cudart(), torch.frombuffer(buffer, dtype=torch.uint8).data_ptr()
    torch.cuda.check_error(runtime.cudaHostRegister(address, len(buffer), 0))
    weakref.finalize(buffer, runtime.cudaHostUnregister, address).atexit = False


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def deal(sizes: list[int], hands: int) -> list[int]:
    """Whose each tensor is, so that all get about the same."""
    loads, owners = [0] * min(hands, len(sizes)), [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    # Spread over all hands, since neighbours share a node and its memory.
    return [owner * hands // len(loads) for owner in owners]


def names_to_write(state: dict[str, torch.Tensor], mesh: DeviceMesh, coordinate: Sequence[int]) -> list[str]:
    """The share of the rank at that place. Of all that hold the same part of a tensor, one writes it."""
    by_copies: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, tensor in state.items():
        by_copies[_copied_along(tensor, mesh)].append(name)
    own = []
    for dimensions, names in by_copies.items():
        hand, hands = 0, 1
        for dimension in dimensions:
            hand, hands = hand * mesh.size(dimension) + coordinate[dimension], hands * mesh.size(dimension)
        owners = deal([local_part(state[name]).nbytes for name in names], hands)
        own += [name for name, owner in zip(names, owners, strict=True) if owner == hand]
    return own


def _copied_along(tensor: torch.Tensor, mesh: DeviceMesh) -> tuple[int, ...]:
    """The mesh's dimensions along which ranks hold the same part of it."""
    is_distributed = isinstance(tensor, DTensor)
    layout = zip(tensor.device_mesh.mesh_dim_names, tensor.placements, strict=True) if is_distributed else ()
    split = {name for name, placement in layout if not placement.is_replicate()}
    return tuple(dimension for dimension, name in enumerate(mesh.mesh_dim_names) if name not in split)
