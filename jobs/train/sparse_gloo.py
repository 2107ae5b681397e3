"""A gloo group of all ranks that connects only the pairs which talk to each other.

gloo usually connects every pair, which is half a million sockets for 128 nodes, again in each round. Its
gathers, broadcasts and barriers need only a star around rank 0 and a few neighbours for each rank.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_LAZY = "TORCH_GLOO_LAZY_INIT"


def sparse_group(timeout: timedelta) -> Any:
    """Every rank must call this. The group takes one collective at a time, with rank 0 as any root."""
    with _connecting_lazily(), _without_native_output():
        group = dist.new_group(backend="gloo", timeout=timeout)
    _connect(group)
    return group


@contextmanager
def _connecting_lazily() -> Iterator[None]:
    """Only for our own group, since lazy connections have had races between concurrent collectives."""
    is_ours = _LAZY not in os.environ
    os.environ.setdefault(_LAZY, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_LAZY]


@contextmanager
def _without_native_output() -> Iterator[None]:
    """In torch 2.8, each rank of a lazy group prints the numbers of all the ranks that it hasn't met yet."""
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
