"""Prefect for a command: quiet, and with a server of the command's own where none is configured."""

import atexit
import importlib
import os
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import flows
from flows.cli import password
from jobs.contract.errors import Mistake
from tasks.prefect.internals import deliver_logs_and_events, reload_settings
from tasks.prefect.server import server_answers
from tasks.reporting.served_reports import FOLDER_VARIABLE

_SLOW_IMPORTS = ("prefect.flow_engine", "prefect.task_engine", "prefect.artifacts")


@cache
def use_prefect(port: int = 0) -> str:
    """Ready this process for Prefect's API, and return its address. A server on a given port has the UI."""
    silence()
    from prefect.settings import get_current_settings

    _log_in()
    url = get_current_settings().api.url
    # A command's own server shares its database with `serve`, whose UI therefore shows the run too.
    if not url or password.is_own_serve(url):
        os.environ[FOLDER_VARIABLE] = str(get_current_settings().home.absolute() / "reports")
    if url:
        _require_answer(url)
        return str(url)
    env = _start_server(port)
    os.environ.update(env)
    reload_settings()
    return env["PREFECT_API_URL"]


def configured_server() -> dict[str, str]:
    """The variables that reach the user's own Prefect server, if there is one. Ask before `use_prefect`."""
    silence()
    from prefect.settings import get_current_settings

    _log_in()
    variables = get_current_settings().to_environment_variables(exclude_unset=True, include_secrets=True)
    wanted = ("PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_API_AUTH_STRING")
    return {name: variables[name] for name in wanted if name in variables and wanted[0] in variables}


def _log_in() -> None:
    from prefect.settings import get_current_settings

    api = get_current_settings().api
    if api.url and not (api.key or api.auth_string) and password.find_password(str(api.url)):
        reload_settings()


def leave_if_prefect_is_gone(code: int) -> None:
    """Exit at once if Prefect's server is gone.

    It would try for minutes to deliver its last logs and events.
    """
    if "prefect.flow_engine" in sys.modules and _has_server() and not server_answers():
        leave(code)


def _has_server() -> bool:
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)


def leave(code: int) -> NoReturn:
    """Exit now, whatever other threads are waiting for."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def silence() -> None:
    """Logs still reach Prefect's server. The terminal gets our own account, with no tracebacks."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    # With its usual five, a server that has gone holds up a finished run for minutes.
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "3")
    # Prefect's own notice about its telemetry would be chatter, and clusters are often cut off anyway.
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")


def _require_answer(url: str) -> None:
    import httpx
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise Mistake(
                f"Prefect's server at {url} doesn't answer ({error}). Start it, or unset PREFECT_API_URL."
            )
        try:
            client.api_version()
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise Mistake(
                    f"Prefect's server at {url} wants another password. Set {password.VARIABLE}, "
                    "or for Prefect Cloud PREFECT_API_KEY."
                ) from error


def _start_server(port: int) -> dict[str, str]:
    """Returns the variables that reach it."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise Mistake(
            f"Can't listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with --port, "
            "or set PREFECT_API_URL to use the server that is there."
        ) from error
    with listener, tempfile.TemporaryFile() as log:
        env = {"PREFECT_API_URL": f"http://127.0.0.1:{listener.getsockname()[1]}/api"}
        # Others on a login node can reach its loopback, and the database holds the user's Secret blocks.
        env[password.VARIABLE] = password.configured_password() or (
            password.lasting_password(port) if port else password.new_password()
        )
        server = _spawn(listener, env, log, with_ui=bool(port))
        atexit.register(_stop, server)
        assert server.stdout
        # The command needs these next, and would otherwise wait twice.
        for module in _SLOW_IMPORTS:
            importlib.import_module(module)
        if server.stdout.readline() != b"ready\n":
            log.seek(0)
            ending = log.read().decode(errors="replace").strip().splitlines()[-5:]
            raise Mistake("Prefect's server didn't start:\n" + "\n".join(ending))
    return env


def _spawn(
    listener: socket.socket, env: dict[str, str], log: Any, with_ui: bool
) -> "subprocess.Popen[bytes]":
    from prefect.settings import get_current_settings

    own = {
        "PREFECT_UI_API_URL": env["PREFECT_API_URL"],
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_API_AUTH_STRING": env[password.VARIABLE],
    }
    # Only the UI lists all types of block, and saving a block registers its own.
    own |= {} if with_ui else {"PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
    return subprocess.Popen(
        [
            sys.executable,
            "-m",
            "flows.cli.local_server",
            str(listener.fileno()),
            *(["--ui"] if with_ui else []),
        ],
        cwd=Path(flows.__file__).parent.parent,
        env={**os.environ, **get_current_settings().to_environment_variables(exclude_unset=True), **own},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        pass_fds=[listener.fileno()],
        # Out of Ctrl-C's reach, so that the flow can still report how it ended.
        start_new_session=True,
    )


def _stop(server: "subprocess.Popen[bytes]") -> None:
    deliver_logs_and_events(timeout=10)
    server.communicate()
