"""A Prefect server that lives as long as the command that started it.

Prefect's own temporary server outlives a killed flow, and two that start at once on a new database collide.
"""

import asyncio
import fcntl
import gc
import os
import socket
import sys
import threading
from typing import TYPE_CHECKING

from tasks.prefect.internals import server_app

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_SHUTDOWN_SECONDS = 3


def _for_people(app: "ASGIApp") -> "ASGIApp":
    from flows.cli.busy_database import RepeatWhileBusy
    from flows.cli.checked_blocks import CheckedBlocks
    from flows.cli.report_pages import ReportPages

    return ReportPages(CheckedBlocks(RepeatWhileBusy(app)))


async def _serve(listener: socket.socket, with_ui: bool, orphaned: threading.Event) -> None:
    import uvicorn
    from prefect.settings import get_current_settings

    app = server_app(with_ui)
    config = uvicorn.Config(_for_people(app) if with_ui else app, log_level="error", lifespan="on")
    server = uvicorn.Server(config)
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    with (home / "pretrain-flows.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if orphaned.is_set():
            return
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started:
            if serving.done():
                return
            await asyncio.sleep(0.02)
    gc.freeze()
    gc.enable()
    if not orphaned.is_set():
        print("ready", flush=True)
    # Not during start-up, which may be migrating the database.
    await asyncio.to_thread(orphaned.wait)
    server.should_exit = True
    await asyncio.wait([serving], timeout=_SHUTDOWN_SECONDS)
    os._exit(0)


def _main() -> None:
    # Nothing becomes garbage while the server is built, and looking for it takes a fifth of that time.
    gc.disable()
    orphaned = threading.Event()

    def wait_for_parent() -> None:
        os.read(0, 1)
        orphaned.set()

    threading.Thread(target=wait_for_parent, daemon=True).start()
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1])), "--ui" in sys.argv, orphaned))


if __name__ == "__main__":
    _main()
