"""Reaching a cluster: once for all who need it, again after a cut, or not at all for a dry run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from blocks.cluster import Connection, Files, Unreachable
from blocks.settings import ClusterSettings
from blocks.sharing import share_if_group_writable

T = TypeVar("T")

_RECONNECT_PAUSES = (0.3, 1.0, 2.0)
_RECONNECT_SECONDS = 20
# It lasts for a `with` block, and reaches into the flow that this calls, whose parameters can't carry it.
_connections: ContextVar[tuple[tuple[str, Connection], ...]] = ContextVar("connections", default=())


@contextmanager
def connected(cluster: ClusterSettings) -> Iterator[Connection]:
    """Nested uses share one connection, so that a login asks for its password or code once."""
    key, outer = repr([getattr(cluster, name) for name in type(cluster).model_fields]), _connections.get()
    if key in dict(outer):
        yield dict(outer)[key]
        return
    if cluster.is_here:
        share_if_group_writable(cluster.workdir)
    connection = reconnecting(cluster.connect)
    _connections.set((*outer, (key, connection)))
    try:
        yield connection
    finally:
        _connections.set(tuple(each for each in _connections.get() if each[1] is not connection))
        connection.close()


def reconnecting(call: Callable[[], T]) -> T:
    """Call it again a few times if the connection is cut. A wrong address is still reported soon."""
    began = time.monotonic()
    for pause in _RECONNECT_PAUSES:
        try:
            return call()
        except Unreachable:
            if time.monotonic() - began > _RECONNECT_SECONDS:
                raise
            time.sleep(pause)
    return call()


_LISTINGS = ("list", "list_many", "walk", "stat_many", "read_many", "tail_many", "usage")


class _Answers:
    """Gives each call the answer that is listed under its name."""

    workdir = ""

    def __init__(self, **answers: Any) -> None:
        self._answers = answers

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments, **options: self._answers.get(name)


def no_connection(files: Files | None = None) -> Connection:
    """A cluster with no nodes and no jobs. Without `files`, its disk is empty and keeps nothing."""
    disk = files or _Answers(create=True, free_bytes=1 << 62, **{name: {} for name in _LISTINGS})
    return Connection(cast(Any, _Answers(live_jobs=[])), cast(Any, disk), cast(Any, _Answers(list=[])))
