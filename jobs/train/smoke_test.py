"""Tries what training needs of its nodes and its image: python -m jobs.train.smoke_test [PART...].

Start it once on each node. It needs only torch, so that it runs in any training image. Each part prints a
`finding` event, and one that fails ends the trial, since its peers may be left waiting.
"""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from jobs.bound_store import host_store_if_first
from jobs.contract.errors import PretrainError
from jobs.contract.events import emit
from jobs.contract.placement import NETWORK_FIX, Placement, driver_version
from jobs.train import transport
from jobs.train.node import use_own_kernel_cache

_PATIENCE = timedelta(seconds=300)


def _device() -> str:
    return "cuda" if Placement().gpus else "cpu"


def _driver() -> str:
    import torch

    from jobs.train.node import require_gpus

    if not (gpus := Placement().gpus):
        return f"torch {torch.__version__}, on CPUs"
    require_gpus(gpus)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.ones(1, device="cuda").add(1).item()
    card = torch.cuda.get_device_name()
    return f"{card}: driver {driver_version()} runs torch {torch.__version__} for CUDA {torch.version.cuda}"


def _gloo() -> str:
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=_PATIENCE)
    _add_up(None, "cpu")
    return f"{dist.get_world_size()} processes reach each other"


def _nccl() -> str:
    import torch.distributed as dist

    if not Placement().gpus:
        return "not tried, as there are no GPUs"
    _add_up(dist.new_group(backend="nccl", timeout=_PATIENCE), "cuda")
    transport.require_fast(network := transport.network(), os.environ.get(NETWORK_FIX, ""))
    return f"an all-reduce gave the right sum{network and f', over {network}'}"


def _add_up(group: object, device: str) -> None:
    import torch
    import torch.distributed as dist

    ones = torch.ones(1 << 20, device=device)
    dist.all_reduce(ones, group=group)
    if not ones.eq(dist.get_world_size()).all():
        raise ArithmeticError("an all-reduce gave wrong values")


def _compiled_step() -> str:
    import torch

    layer = torch.nn.Linear(64, 64, device=_device())
    rows = torch.randn(32, 64, device=_device())

    def loss() -> torch.Tensor:
        return layer(rows).tanh().square().mean()

    gradients = [torch.autograd.grad(step(), layer.weight)[0] for step in (torch.compile(loss), loss)]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)
    return f"it gives the plain step's gradient, with its cache in {os.environ['TORCHINDUCTOR_CACHE_DIR']}"


def _checkpoint() -> str:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    rank, folder = dist.get_rank(), Path.cwd() / "checkpoint"
    dcp.save({str(rank): torch.full((1024,), float(rank), device=_device())}, checkpoint_id=folder)
    # That of a rank on another node, which shows that the disk is shared.
    other = (rank + int(os.environ["LOCAL_WORLD_SIZE"])) % dist.get_world_size()
    loaded = {str(other): torch.empty(1024, device=_device())}
    dcp.load(loaded, checkpoint_id=folder)
    if not loaded[str(other)].eq(other).all():
        raise ArithmeticError("a saved tensor came back changed")
    return "each process loaded what another saved"


class Part(NamedTuple):
    run: Callable[[], str]
    fix: str


PARTS = {
    "driver": Part(_driver, "Give training a `python` or an image whose torch suits the nodes' driver."),
    "gloo": Part(_gloo, "Set GLOO_SOCKET_IFNAME in the cluster's `env` to the nodes' interface."),
    "NCCL": Part(_nccl, "Check `platform`, and NCCL_SOCKET_IFNAME in the cluster's `env`."),
    "compiled step": Part(
        _compiled_step,
        "Give the image a C and C++ compiler and Python's headers, or set train.compile=false.",
    ),
    "checkpoint": Part(_checkpoint, "Put `workdir` on a disk that all nodes share, and that has room."),
}


def _try_parts(local_rank: int, names: list[str]) -> None:
    place, per_node = Placement(), max(1, Placement().gpus)
    rank = place.node_rank * per_node + local_rank
    layout = {"RANK": rank, "WORLD_SIZE": place.nodes * per_node, "LOCAL_RANK": local_rank}
    layout |= {"LOCAL_WORLD_SIZE": per_node, "MASTER_PORT": place.master_port}
    os.environ.update({name: str(value) for name, value in layout.items()}, MASTER_ADDR=place.master_addr)
    host_store_if_first()
    for name in names:
        try:
            detail = PARTS[name].run()
        # torch.distributed.checkpoint's own error is no Exception.
        except BaseException as error:
            transport.show_warnings()
            ours, said = isinstance(error, PretrainError), f"{type(error).__name__}: {error}".splitlines()
            detail, fix = (str(error), "") if ours else (f"on {place.node}: {said[0][:300]}", PARTS[name].fix)
            emit("finding", subject=name, ok=False, detail=detail, fix=fix)
            os._exit(1)
        if rank == 0:
            emit("finding", subject=name, ok=True, detail=detail, fix="")


def main() -> None:
    place, names = Placement(), sys.argv[1:] or list(PARTS)
    use_own_kernel_cache()
    if place.master_addr == "127.0.0.1" and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if place.gpus:
        transport.log_to_files()
    if place.gpus > 1:
        import torch.multiprocessing

        torch.multiprocessing.spawn(_try_parts, (names,), nprocs=place.gpus)
    else:
        _try_parts(0, names)


if __name__ == "__main__":
    main()
