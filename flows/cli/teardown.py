"""`pretrain-flows teardown`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from flows.cli.common import Cluster, named_cluster
from flows.cli.output import fail
from flows.cli.running import on_console
from jobs.contract.errors import Mistake
from tasks.provision.stage import check_teardown, inventory, provisioned_name
from tasks.reporting.console import printable
from tasks.runs.unmirrored import storage_warning


def teardown(
    *,
    cluster: Cluster,
    yes: Annotated[bool, Parameter(help="Don't ask first.")] = False,
    delete_storage: Annotated[
        bool, Parameter(help="Also delete the file system and the bucket, with all that is on them.")
    ] = False,
) -> int:
    """Remove what `provision` created. The file system and the bucket are kept."""
    named = named_cluster(cluster)
    name = provisioned_name(named)
    check_teardown(named, delete_storage)
    if delete_storage:
        print(printable(storage_warning(named)), file=sys.stderr)
    if not yes and (doomed := inventory(named, delete_storage)):
        _confirm(name, doomed, delete_storage)
    try:
        with on_console():
            from blocks.registered import SlurmCluster, as_block
            from flows.provision import teardown as flow

            block = as_block(named)
            assert isinstance(block, SlurmCluster)
            flow(block, name, delete_storage, even_if_busy=True)
    except (KeyboardInterrupt, SystemExit):
        return fail("Stopped, and some of the cluster may be left. The same command carries on.")
    return 0


def _confirm(name: str, doomed: list[str], delete_storage: bool) -> None:
    storage = "Every checkpoint and model on it will be lost." if delete_storage else "Its storage is kept."
    print(
        "\n  ".join([f"This ends any jobs on the cluster. {storage} It removes:", *doomed]), file=sys.stderr
    )
    if not sys.stdin.isatty():
        raise Mistake("Nothing was removed: there is no terminal to ask on. Add --yes.")
    print(f'Type "{name}" to go on: ', end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip() != name:
        raise Mistake("Nothing was removed.")
