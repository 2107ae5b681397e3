"""An all_reduce probe on torch.distributed, which needs no MPI and prints what `all_reduce_perf` does.

Start it once on each node. It runs a process for each GPU on NCCL, or one on gloo where there are none.
"""

import argparse
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing

from jobs.bound_store import host_store
from jobs.contract.placement import Placement

_FLOAT_BYTES = 4
_PERIOD = 251
"""Values repeat with this prime period, so that a block that lands in the wrong place is noticed."""
_BLOCK = _PERIOD * 2**16


def _fill(tensor: torch.Tensor, pattern: torch.Tensor) -> None:
    for block in tensor.split(_BLOCK):
        block.copy_(pattern[: len(block)])


def count_wrong(tensor: torch.Tensor, expected: torch.Tensor) -> int:
    # Block by block, because a second tensor of the largest size may not fit beside the first.
    return sum(int((block != expected[: len(block)]).sum()) for block in tensor.split(_BLOCK))


def _measure(size: int, iterations: int, device: torch.device) -> tuple[float, int]:
    """The slowest rank's seconds for one all_reduce, and the wrong values on all ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tensor = torch.empty(size // _FLOAT_BYTES, device=device)
    # Small whole numbers add up exactly in float32, in any order.
    ramp = (torch.arange(min(len(tensor), _BLOCK), device=device) % _PERIOD).float()
    expected = ramp * ranks + ranks * (ranks - 1) // 2

    def checked() -> int:
        _fill(tensor, ramp + rank)
        dist.all_reduce(tensor)
        return count_wrong(tensor, expected)

    wrong = checked()
    tensor.zero_()
    _wait_for_all(device)
    start = time.perf_counter()
    for _ in range(iterations):
        dist.all_reduce(tensor)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    seconds = (time.perf_counter() - start) / iterations
    wrong += checked()
    # A rank says so itself too, since the link that would carry its count may be the broken one.
    if wrong:
        print(f"# Out of bounds values : {wrong} FAILED (rank {rank}, {size} bytes)", flush=True)
    figures = _gather((seconds, wrong))
    return max(figure[0] for figure in figures), sum(figure[1] for figure in figures)


def _wait_for_all(device: torch.device) -> None:
    token = torch.zeros(1, device=device)
    dist.all_reduce(token)
    token.item()


def _gather(value: tuple) -> list[tuple]:
    values: list[tuple] = [()] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _sweep(options: argparse.Namespace, device: torch.device, node: str) -> int:
    ranks = dist.get_world_size()
    _say(f"# torch.distributed probe: torch {torch.__version__}, {dist.get_backend()}")
    for rank, (host, pid, index) in enumerate(_gather((node, os.getpid(), device.index or 0))):
        _say(f"#  Rank {rank:2} Group  0 Pid {pid:6} on {host} device {index:2} [{device.type}]")
    _say("#       size         count      type   redop    root       time     algbw     busbw  #wrong")
    _say("#        (B)    (elements)                                 (us)    (GB/s)    (GB/s)")
    size, total_wrong, bandwidths = options.smallest, 0, []
    while size <= options.largest:
        seconds, wrong = _measure(size, options.iterations, device)
        algbw = size / seconds / 1e9
        bandwidths.append(algbw * 2 * (ranks - 1) / ranks)
        _say(
            f"{size:12} {size // _FLOAT_BYTES:13}     float     sum      -1 {seconds * 1e6:10.1f}"
            f" {algbw:9.4f} {bandwidths[-1]:9.4f} {wrong:7}"
        )
        size, total_wrong = size * options.factor, total_wrong + wrong
    _say(f"# Out of bounds values : {total_wrong} {'FAILED' if total_wrong else 'OK'}")
    _say(f"# Avg bus bandwidth    : {sum(bandwidths) / len(bandwidths):.4f}")
    return total_wrong


def _run_rank(local_rank: int, options: argparse.Namespace) -> None:
    place = Placement()
    per_node = max(place.gpus, 1)
    device = torch.device(f"cuda:{local_rank}" if place.gpus else "cpu")
    if place.gpus:
        torch.cuda.set_device(device)
    if place.node_rank == local_rank == 0:
        host_store(place.master_addr, place.master_port)
    dist.init_process_group(
        "nccl" if place.gpus else "gloo",
        init_method=f"tcp://{place.master_addr}:{place.master_port}",
        rank=place.node_rank * per_node + local_rank,
        world_size=place.nodes * per_node,
        timeout=timedelta(seconds=options.timeout),
    )
    wrong = _sweep(options, device, place.node)
    # The first process to fail ends the others, and rank 0 must have printed its summary by then.
    _wait_for_all(device)
    dist.destroy_process_group()
    sys.exit(1 if wrong else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", dest="smallest", type=int, default=1024, help="the first size, in bytes")
    parser.add_argument("-e", dest="largest", type=int, default=2**24, help="the last size, in bytes")
    parser.add_argument("-f", dest="factor", type=int, default=2, help="from one size to the next")
    parser.add_argument("-n", dest="iterations", type=int, default=10, help="timed repeats of each size")
    parser.add_argument("--timeout", type=float, default=600, help="seconds to wait for the other ranks")
    options = parser.parse_args()
    if (
        not _FLOAT_BYTES <= options.smallest <= options.largest
        or options.factor < 2
        or options.iterations < 1
    ):
        parser.error("it needs 4 <= -b <= -e, -f of 2 or more, and -n of 1 or more")
    gpus = Placement().gpus
    if gpus and torch.cuda.device_count() < gpus:
        sys.exit(f"Invalid number of GPUs: {Placement().node} has {torch.cuda.device_count()} of {gpus}.")
    if gpus > 1:
        torch.multiprocessing.spawn(_run_rank, (options,), nprocs=gpus)
    else:
        _run_rank(0, options)


if __name__ == "__main__":
    main()
