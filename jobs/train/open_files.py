"""The limit on a process's open files, whose usual 1,024 is too few for a job of 64 nodes."""

import resource
from contextlib import suppress

from jobs.contract.errors import Mistake
from jobs.contract.placement import Placement

_ENOUGH = 1 << 20
"""A container's hard limit may be a billion, and some programs loop over every possible descriptor."""
_SOCKETS_A_RANK = 2
"""Rank 0 holds one for torch's store and one for gloo."""


def raise_open_files_limit() -> None:
    """Raise it as far as the node allows, for this process and those that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS refuses more than a limit of its own, whatever the hard limit says.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def require_open_files(ranks: int) -> None:
    """Refuse a job whose sockets can't fit on rank 0, which would otherwise look like a network's failure."""
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], _SOCKETS_A_RANK * ranks
    if limit != resource.RLIM_INFINITY and limit <= needed:
        raise Mistake(
            f"{ranks:,} processes need over {needed:,} open files on {Placement().node}, which allows "
            f"{limit:,}. Have the nodes' hard limit raised (ulimit -Hn), or lower train.nodes."
        )
