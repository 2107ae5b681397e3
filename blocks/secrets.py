"""Fetch the secret that a `SecretReference` points to, on the flow's own machine."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from pydantic import SecretStr

from jobs.contract.errors import Mistake

_LONGEST = 1 << 20
# It lasts for a `with` block, and reaches into the flow that this calls, whose parameters can't carry it.
_carried: ContextVar[Mapping[str, str] | None] = ContextVar("secrets", default=None)


@contextmanager
def carrying(secrets: Mapping[str, str]) -> Iterator[None]:
    """Supply secrets by their places, for a flow that runs away from the machine that has them."""
    token = _carried.set(secrets)
    try:
        yield
    finally:
        _carried.reset(token)


def carried(reference: str) -> str:
    return (_carried.get() or {}).get(reference, "")


def resolve_secret(reference: str) -> SecretStr:
    place, _, name = reference.partition(":")
    value = carried(reference) or {"env": _from_variable, "file": _from_file, "block": _from_block}[place](
        name
    )
    if not value:
        raise Mistake(f"The secret {reference} is missing or empty.")
    return SecretStr(value)


def _from_variable(name: str) -> str:
    return os.environ.get(name, "")


def _from_file(path: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(_LONGEST + 1)
    except OSError as error:
        raise Mistake(f"Can't read the secret in {path}: {error.strerror}.") from error
    except ValueError:
        # With no cause, which would hold the secret's bytes.
        raise Mistake(f"The secret in {path} is not UTF-8 text.") from None
    if len(text) > _LONGEST:
        raise Mistake(f"{path} is over 1 MiB, too large for a secret.")
    return text.strip()


def _from_block(name: str) -> str:
    from prefect.blocks.system import Secret

    from blocks.base_block import synchronously

    try:
        return str(synchronously(Secret.load, name.removeprefix("secret/")).get())
    except ValueError as error:
        raise Mistake(f'Prefect has no Secret block named "{name}".') from error
