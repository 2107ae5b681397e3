"""Join one range of all shards' keys: pair each document with the first that shares a key with it.

NNNNN.pairs is Parquet, in the order of `id`. An id is a shard's number times 2**32, plus the document's.
"""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.curation import MatchRequest, Written, shard_file
from jobs.contract.placement import Placement

_PAIRS = """
    WITH keys AS NOT MATERIALIZED (
        SELECT key, (file_index::BIGINT << 32) + document AS id
        FROM read_parquet({files}, hive_partitioning = false) WHERE key BETWEEN {low} AND {high}
    ), shared AS (
        SELECT key, min(id) AS first FROM keys GROUP BY key HAVING count(*) > 1
    )
    SELECT DISTINCT id, first FROM keys JOIN shared USING (key)
    WHERE id > first AND id BETWEEN {own} AND {last}
"""
_MEMORY = "400MB"
_MOST_THREADS = 4
"""Each needs a share of that memory."""


def match_range(request: MatchRequest) -> Written:
    """Join the range of keys that this array element stands for."""
    placement = Placement()
    shards = sum(scan.shards for scan in request.scans)
    pairs = pairs_query(request, placement.element, range(shards - request.scans[-1].shards, shards))
    path = shard_file(request.folder, placement.element, "pairs")
    with output_file(Path(path)) as file, database(request.folder, placement.element, placement.cpus) as db:
        db.execute(
            f"COPY ({pairs} ORDER BY id) TO {quoted(file.name)} "
            "(FORMAT parquet, USE_TMP_FILE false, ROW_GROUP_SIZE 16384)"
        )
    return Written(file_sizes={path: os.path.getsize(path)})


def pairs_query(request: MatchRequest, part: int, shards: range) -> str:
    """For one range of the keys, and for the documents of these shards."""
    files = [shard_file(scan.folder, n, "keys") for scan in request.scans for n in range(scan.shards)]
    low, high = (-(1 << 63) + (n << 64) // request.ranges for n in (part, part + 1))
    return _PAIRS.format(
        files=listed(files), low=low, high=high - 1, own=shards.start << 32, last=(shards.stop << 32) - 1
    )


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
    """Write paths as a literal for `read_parquet`, which takes each for a glob.

    Parameters would load pandas.
    """
    return f"[{', '.join(quoted(glob.escape(path)) for path in paths)}]"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


if __name__ == "__main__":
    program.main(MatchRequest, match_range)
