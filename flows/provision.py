"""The `provision` and `teardown` flows."""

from pathlib import Path
from typing import Any

from blocks.registered import AnyCluster, KubernetesCluster, SlurmCluster
from flows.cluster_lifecycle import SETTINGS, bring_up, finish_bringing_up, summary, without_run
from flows.hooks import cancel_if_asked
from flows.own_flow import own_flow
from jobs.contract.errors import Mistake
from tasks.provision import stage
from tasks.runs.opening import new_report, open_run


def _cancel_image_job(flow: Any, flow_run: Any, state: Any) -> None:
    """What the cloud has begun goes on: only `teardown` removes things."""
    cancel_if_asked(flow_run, lambda: SETTINGS)


@own_flow("provision", on_cancellation=[_cancel_image_job])
def provision(cluster: AnyCluster) -> dict[str, Any]:
    """Create the cluster and its training image, or adopt them if they exist.

    Args:
        cluster: A cluster with a `provision` or `build_image` section.
    """
    report = new_report(SETTINGS)
    reached = bring_up(SETTINGS, cluster.relative_to(Path.cwd()), report)
    with open_run(SETTINGS, reached, report=report) as run:
        finish_bringing_up(run)
        return summary(run)


@own_flow("teardown")
def teardown(
    cluster: SlurmCluster | KubernetesCluster,
    confirm: str,
    delete_storage: bool = False,
    even_if_busy: bool = False,
) -> None:
    """Remove what `provision` created.

    Args:
        cluster: A cluster with a `provision` section.
        confirm: Its provision.name, to show that this is the cluster you mean.
        delete_storage: Also delete the file system and the bucket, with every checkpoint and model on them.
        even_if_busy: End any jobs that are running. Otherwise a cluster in use is left alone.
    """
    if confirm != (name := stage.provisioned_name(cluster)):
        raise Mistake(f'Nothing was removed: `confirm` must be the cluster\'s name, "{name}".')
    report, located = new_report(SETTINGS).of("teardown"), cluster.relative_to(Path.cwd())
    without_run(
        report, SETTINGS.retries, lambda: stage.teardown(located, report, delete_storage, even_if_busy)
    )
