"""torch's store has no password, and by itself listens on every interface. Here it gets the job's address."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

_hosted: list[Any] = []


def host_store(address: str, port: int) -> None:
    """Call it in the process that torch would make the store's host. torch then shares this one."""
    from torch.distributed import TCPStore

    family, _, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    # On Debian a host's own name stands for a loopback address, where other nodes couldn't reach it.
    if ip_address(place[0]).is_loopback and place[0] != address:
        return
    # Behind NAT, the address that others use isn't one of this node's.
    with suppress(OSError):
        listener = socket.create_server(place[:2], family=family, backlog=socket.SOMAXCONN)
        options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
        _hosted.append(TCPStore(address, port, is_master=True, **options))


def host_store_if_first() -> None:
    """For a rank that has torchrun's variables. Where torchrun itself runs, that hosts the store."""
    if os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not _hosted:
        host_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
