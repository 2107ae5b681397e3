"""`pretrain-flows save-cluster`."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blocks.kinds import load_cluster
from flows.cli.local_prefect import use_prefect
from jobs.contract.errors import Mistake


def save_cluster(
    cluster_file: Annotated[Path, Parameter(name="CLUSTER.yaml", help="The cluster file.")],
    name: Annotated[str, Parameter(help="The block's name. By default, the file's.")] = "",
    *,
    overwrite: Annotated[bool, Parameter(help="Replace a block of that name.")] = False,
) -> None:
    """Save a cluster file as a Prefect block, for the UI's picker and for --cluster."""
    cluster = load_cluster(str(cluster_file))
    name = name or re.sub(r"[^a-z0-9]+", "-", cluster_file.stem.lower()).strip("-")
    if not re.fullmatch(r"[a-z0-9-]+", name):
        raise Mistake(f'A block\'s name has only lower-case letters, digits and dashes, unlike "{name}".')
    use_prefect()
    from blocks.registered import save

    print(f"Saved. Use it with: --cluster {save(cluster, name, overwrite)}")
