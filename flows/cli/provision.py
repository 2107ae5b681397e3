"""`pretrain-flows provision`."""

from blocks.settings import ClusterSettings
from flows.cli.common import Cluster, DryRunFlag, JsonFlag, named_cluster
from flows.cli.output import fail, print_json
from flows.cli.running import on_console, print_dry_run
from flows.cluster_lifecycle import SETTINGS, bring_up, finish_bringing_up
from jobs.contract.errors import Mistake
from tasks.provision.stage import wanted
from tasks.reporting.console import printable
from tasks.runs import opening

_STOPPED = (
    "Stopped. What the cloud has begun goes on, and is paid for.\n"
    "The same command carries on, and `pretrain-flows teardown` removes it."
)


def provision(*, cluster: Cluster, dry_run: DryRunFlag = False, as_json: JsonFlag = False) -> int:
    """Create a cloud cluster and its training image, or adopt them if they exist."""
    named = named_cluster(cluster)
    if not (wanted(named) or named.simulated):
        raise Mistake(
            f"{cluster} has no `provision` or `build_image` section, so there is nothing to create."
        )
    if dry_run:
        print_dry_run(lambda: _show(named), {"cluster": named.model_dump(mode="json")}, as_json)
        return 0
    try:
        with on_console():
            from blocks.registered import as_block
            from flows.provision import provision as flow

            result = flow(as_block(named))
    except (KeyboardInterrupt, SystemExit):
        return fail(_STOPPED, as_json)
    if as_json:
        print_json(result)
    else:
        print(printable("\n".join(f"{key + ':':<11}{value}" for key, value in result.items() if value)))
    return 0


def _show(cluster: ClusterSettings) -> None:
    report = opening.new_report(SETTINGS)
    finish_bringing_up(opening.dry_run(SETTINGS, bring_up(SETTINGS, cluster, report, dry=True), (), report))
