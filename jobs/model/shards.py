"""Sharded safetensors, written a tensor at a time.

The safetensors library wants a whole file's tensors in memory. A file is only a JSON header followed by
the tensors' bytes, so this writes the header from their shapes and then appends each tensor.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch

from jobs.contract.events import emit

Layout = dict[str, torch.Tensor]
"""Each tensor's shape and type, as a tensor on the meta device."""

_TYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_shards(
    folder: Path, layout: Layout, read: Callable[[str], torch.Tensor], shard_bytes: float
) -> None:
    shards = _divide(layout, shard_bytes)
    total, done = sum(tensor.nbytes for tensor in layout.values()), 0
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        path = folder / f"model{part}.safetensors"
        with path.open("wb") as file:
            file.write(_header(shard))
            for name, planned in shard.items():
                file.write(read(name).contiguous().view(-1).view(torch.uint8).numpy().data)
                done += planned.nbytes
                emit("progress", done=done, total=total, unit="bytes")
        weight_map.update(dict.fromkeys(shard, path.name))
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _divide(layout: Layout, shard_bytes: float) -> list[Layout]:
    shards: list[Layout] = []
    room = 0.0
    # The widest types go first, so that every tensor is aligned.
    for name, tensor in sorted(layout.items(), key=lambda item: -item[1].element_size()):
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _header(shard: Layout) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in shard.items():
        span = [offset, offset + tensor.nbytes]
        entries[name] = {
            "dtype": _TYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": span,
        }
        offset += tensor.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def without_tied_copies(tensors: Layout) -> Layout:
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}
