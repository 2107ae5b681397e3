"""DuckDB, within a fixed amount of memory. What doesn't fit goes to a folder on the shared disk."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

_MEMORY = "400MB"
_MOST_THREADS = 4
"""Each needs a share of that memory."""


@contextmanager
def database(folder: str, element: int, cores: int) -> Iterator[duckdb.DuckDBPyConnection]:
    Path(folder).mkdir(parents=True, exist_ok=True)
    prefix = f".{element:05d}.spill-"
    for left_by_a_kill in Path(folder).glob(f"{prefix}*"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with TemporaryDirectory(prefix=prefix, dir=folder) as spill:
        config: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": _MEMORY,
            "threads": min(cores, _MOST_THREADS),
            "temp_directory": spill,
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection


def listed(paths: list[str]) -> str:
    """As a literal for `read_parquet`, which takes each name for a glob. Parameters would load pandas."""
    return f"[{', '.join(quoted(glob.escape(path)) for path in paths)}]"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
