"""Paths of the flow's own machine that a settings file names."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FILE_SECRET = "file:"


def beside(folder: Path, written: str) -> str:
    """The path from `folder`, the naming file's own, if something is there. Otherwise from the shell's.

    Where both are one place, the text stays as it was written, and so does any fingerprint of it.
    """
    path = (folder / os.path.expanduser(written)).absolute()
    if not (written and os.path.exists(path)):
        return written
    return written if os.path.realpath(path) == os.path.realpath(os.path.expanduser(written)) else str(path)


def with_paths_beside(folder: Path, values: Any, *keys: str) -> Any:
    """A file's values, with `beside` applied to these dotted keys. `*` stands for every key or item."""
    for key in keys:
        values = _changed(values, key.split("."), lambda path: beside(folder, path))
    return values


def with_secrets_beside(folder: Path, values: Any, *keys: str) -> Any:
    """The same, for keys that hold the place of a secret."""

    def located(place: str) -> str:
        is_file = place.startswith(_FILE_SECRET)
        return _FILE_SECRET + beside(folder, place.removeprefix(_FILE_SECRET)) if is_file else place

    for key in keys:
        values = _changed(values, key.split("."), located)
    return values


def _changed(values: Any, steps: list[str], change: Callable[[str], str]) -> Any:
    """A value of the wrong type is left for the settings' own check to name."""
    if not steps:
        return change(values) if isinstance(values, str) else values
    step, *rest = steps
    if isinstance(values, dict):
        return {k: _changed(v, rest, change) if step in ("*", k) else v for k, v in values.items()}
    if isinstance(values, list) and step == "*":
        return [_changed(value, rest, change) for value in values]
    return values
