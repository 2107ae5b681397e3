"""The options that commands share, and what they name: a run, and a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blocks.cluster import Connection
from blocks.kinds import load_cluster, names_block
from blocks.settings import ClusterSettings
from flows.cli.local_prefect import use_prefect
from flows.run_file import read_run_file
from tasks.provision.stage import locate
from tasks.settings import RunSettings

RunFile = Annotated[
    Path | None, Parameter(name="RUN.yaml", help="The run file. Every key in it is optional.")
]
Cluster = Annotated[
    str, Parameter(name="--cluster", help="A cluster file, a saved block (slurm-cluster/NAME) or mock.")
]
Assignments = Annotated[
    Sequence[str], Parameter(name="--set", help="key=value, over the settings. May be given many times.")
]
DryRunFlag = Annotated[bool, Parameter(name="--dry-run", help="Show every script, and submit nothing.")]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON document.")]


def named_cluster(reference: str, folder: Path = Path()) -> ClusterSettings:
    if names_block(reference):
        use_prefect()
    return load_cluster(reference, folder)


def named_run(
    file: Path | None, cluster: str, assignments: Sequence[str]
) -> tuple[RunSettings, ClusterSettings]:
    settings, folder = read_run_file(file, assignments)
    settings.cluster = cluster or settings.cluster
    return settings, named_cluster(settings.cluster, Path() if cluster else folder)


@contextmanager
def reached_run(
    file: Path | None, cluster: str, assignments: Sequence[str]
) -> Iterator[tuple[ClusterSettings, Connection, str]]:
    """The cluster, a connection to it, and the run's folder."""
    settings, named = named_run(file, cluster, assignments)
    located = locate(named)
    connection = located.connect()
    try:
        yield located, connection, f"{located.workdir}/{settings.name}"
    finally:
        connection.close()
