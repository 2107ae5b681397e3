"""The options that commands share, and what they name: a run, and a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blocks.cluster import Connection
from blocks.kinds import load_cluster, names_block
from blocks.parsing import parse_settings, with_assignments
from blocks.settings import ClusterSettings
from blocks.yaml_file import read_yaml
from flows.cli.local_prefect import use_prefect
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
    written = read_yaml(file) if file else {}
    values = with_assignments(written, assignments)
    settings = parse_settings(RunSettings, values, source="" if assignments or not file else str(file))
    # A cluster file is found from where it was named: the run file's folder, or the shell's.
    in_file = file and not cluster and values.get("cluster") == written.get("cluster")
    settings.cluster = cluster or settings.cluster
    return settings, named_cluster(settings.cluster, file.parent if file and in_file else Path())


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
