"""`pretrain-flows serve`."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from deployments.nightly import load_schedules, nightly_deployment
from flows.cli.local_prefect import configured_server, use_prefect
from flows.cli.password import configured_password, password_file
from tasks.reporting.console import new_console, printable


def serve(
    schedules_file: Annotated[
        Path | None, Parameter(name="SCHEDULES.yaml", help="The clusters to validate each night.")
    ] = None,
    /,
    *,
    port: Annotated[int, Parameter(help="The port of the server that starts if none is configured.")] = 4200,
    work_pool: Annotated[str, Parameter(help="Deploy to this work pool and exit, in place of serving.")] = "",
) -> None:
    """Serve the flows and nightly validation in Prefect's UI."""
    schedules = load_schedules(schedules_file)
    with new_console(stderr=True).status("Starting Prefect"):
        is_own_server, has_password = not configured_server(), bool(configured_password())
        api = use_prefect(0 if work_pool else port)
        from prefect.exceptions import TerminationSignal
        from prefect.runner import Runner
        from prefect.settings import get_current_settings

        from blocks.base_block import synchronously
        from deployments.catalog import deploy, on_demand, register_blocks
        from flows.left_running import mark_left_running

        deployments = [*on_demand(register_blocks()), *map(nightly_deployment, schedules)]
    names = ", ".join(deployment.name for deployment in deployments)
    if work_pool:
        deploy(deployments, work_pool)
        print(f'Deployed to work pool "{work_pool}": {names}.')
        return
    _keep_scratch_in(get_current_settings().home / "tmp")
    # Not `prefect.serve`, which would store them only after the address is shown. Storing them twice can
    # find SQLite locked for long, while the server schedules their runs.
    runner = Runner(query_seconds=2, pause_on_shutdown=True)
    ids = [synchronously(runner.add_deployment, deployment) for deployment in deployments]
    address = (get_current_settings().ui_url or api.removesuffix("/api")).rstrip("/")
    print(f"Serving {names}.\nOpen {address} and choose Deployments, then train-a-model.", flush=True)
    if is_own_server and not has_password:
        print(f"To log in, paste the password from {password_file()}.", flush=True)
    print("Ctrl-C stops serving and the schedules. A real cluster's jobs keep running.", flush=True)
    with suppress(KeyboardInterrupt, TerminationSignal):
        asyncio.run(runner.start())
    for message in mark_left_running(ids):
        print(printable(message))


def _keep_scratch_in(folder: Path) -> None:
    """Prefect's runner would use /tmp/runner_storage, which belongs to the first user who ran one."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(folder)
