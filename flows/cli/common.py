"""The options that commands share, and what they name: a run, and a cluster."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from cyclopts import Parameter

from blocks.cluster import Connection
from blocks.connecting import connected
from blocks.kinds import load_cluster, names_block
from blocks.parsing import parse_settings, with_assignments
from blocks.settings import ClusterSettings
from flows.cli.local_prefect import use_prefect
from flows.run_file import read_run_file
from jobs.contract.errors import Mistake
from tasks.provision.stage import locate
from tasks.runs.request import stored_request
from tasks.runs.stored import last_account
from tasks.settings import RunSettings

RunFile = Annotated[
    Path | None,
    Parameter(name="RUN.yaml", help="The run file, in which every key is optional, or a run's name."),
]
Cluster = Annotated[
    str, Parameter(name="--cluster", help="A cluster file, a saved block (slurm-cluster/NAME) or mock.")
]
Assignments = Annotated[
    Sequence[str], Parameter(name="--set", help="key=value, over the settings. May be given many times.")
]
Step = Annotated[str, Parameter(name="NAME[@STEP]", help="A run's name or file, and a step, latest or best.")]
DryRunFlag = Annotated[bool, Parameter(name="--dry-run", help="Show every script, and submit nothing.")]
DetachFlag = Annotated[
    bool, Parameter(name="--detach", help="Leave the run to a controller on the cluster, and return.")
]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON document.")]


def named_cluster(reference: str, folder: Path = Path()) -> ClusterSettings:
    if names_block(reference):
        use_prefect()
    return load_cluster(reference, folder)


def is_name(file: Path | None) -> bool:
    """Whether what was given for a run file is a run's name."""
    return bool(file and len(file.parts) == 1 and file.suffix not in (".yaml", ".yml") and not file.is_file())


def split_step(given: str) -> tuple[Path, str]:
    name, _, step = given.rpartition("@")
    return (Path(name), step) if name and re.fullmatch(r"\d+|latest|best", step) else (Path(given), "")


@contextmanager
def reached_cluster(reference: str) -> Iterator[tuple[ClusterSettings, Connection]]:
    located = locate(named_cluster(reference or "mock"))
    with connected(located) as connection:
        yield located, connection


def named_run(
    file: Path | None, cluster: str, assignments: Sequence[str]
) -> tuple[RunSettings, ClusterSettings]:
    if is_name(file):
        file, assignments = None, [f"name={json.dumps(str(file))}", *assignments]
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


@contextmanager
def whole_run(
    file: Path | None, cluster: str, assignments: Sequence[str], reads_source: bool = True
) -> Iterator[tuple[RunSettings, ClusterSettings]]:
    """Like `named_run`, but a run's name also brings the settings and files that its folder keeps."""
    settings, named = named_run(file, cluster, [] if is_name(file) else assignments)
    if not is_name(file):
        yield settings, named
        return
    located = locate(named)
    with connected(located) as connection, TemporaryDirectory() as folder:
        run_dir = f"{located.workdir}/{settings.name}"
        if "baseline" in last_account(connection, run_dir).stages:
            raise Mistake(
                f'"{settings.name}" only holds the scores of a published model, which `status` and `compare` '
                "show. To score it again, give `evaluate` its folder or its hub id."
            )
        request = stored_request(connection.files, run_dir)
        keys = request.unpack(Path(folder)) | {"name": settings.name, "cluster": settings.cluster}
        settings = parse_settings(RunSettings, with_assignments(keys, assignments))
        if reads_source and "[secret]" in str(
            settings.data.model_dump(include={"source", "mirror", "corpora"})
        ):
            raise Mistake(
                "The data's address had a password or a signature, which isn't stored. Give it with --set."
            )
        with chdir(
            request.folder if located.simulated and Path(request.folder).is_dir() and request.folder else "."
        ):
            yield settings, named
