"""The password of the server that `serve` starts, which others on a login node can reach."""

import atexit
import os
import secrets
from contextlib import suppress
from pathlib import Path

from jobs.contract.atomic import PRIVATE, create_exclusively, write_atomically

VARIABLE = "PREFECT_API_AUTH_STRING"


def password_file() -> Path:
    from prefect.settings import get_current_settings

    return get_current_settings().home.absolute() / "pretrain-flows.password"


def _address_file() -> Path:
    return password_file().with_suffix(".address")


def configured_password() -> str:
    """By Prefect's own settings for a server or for its clients."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    given = settings.server.api.auth_string or settings.api.auth_string
    return given.get_secret_value() if given else ""


def new_password() -> str:
    return f"admin:{secrets.token_urlsafe()}"


def lasting_password(port: int) -> str:
    """The same each time, so that a browser stays logged in."""
    create_exclusively(password_file(), new_password().encode(), PRIVATE)
    write_atomically(_address_file(), str(port).encode(), PRIVATE)
    atexit.register(_address_file().unlink, missing_ok=True)
    return password_file().read_text().strip()


def is_own_serve(url: str) -> bool:
    with suppress(FileNotFoundError):
        port = _address_file().read_text()
        return url.rstrip("/") in {f"http://{host}:{port}/api" for host in ("127.0.0.1", "localhost")}
    return False


def find_password(url: str) -> bool:
    """Set the variable if `url` is the user's own `serve`. No other server gets to see that password."""
    with suppress(FileNotFoundError):
        if is_own_serve(url):
            os.environ[VARIABLE] = password_file().read_text().strip()
            return True
    return False
