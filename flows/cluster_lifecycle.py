"""Where provisioning meets a run: before it is opened, after its validation, and when it is over."""

import shlex
import time
from collections.abc import Callable
from typing import Any, TypeVar

from blocks.kubernetes.settings import KubernetesSettings
from blocks.settings import ClusterSettings
from blocks.slurm.settings import SlurmSettings
from blocks.ssh.settings import SshSettings
from jobs.contract.validation import Health
from tasks.provision import stage as provisioning
from tasks.reporting.report import Report, in_flow
from tasks.runtime.context import Context, named_errors
from tasks.runtime.retries import with_retries
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.settings import RunSettings
from tasks.validate.stage import Unfit, validate

T = TypeVar("T")
SETTINGS = RunSettings(name="provision", stages=["provision"])
"""The `provision` command is a run of one stage."""


def without_run(report: Report, retries: int, call: Callable[[], T]) -> T:
    """A step that has no cluster to keep a run on: retried, and inside a flow a task."""

    def retried() -> T:
        return with_retries(call, report, retries, time.sleep)

    if not in_flow():
        return retried()
    from tasks.runtime.prefect_task import as_task

    result: T = as_task(report.stage, report.state.name, retried)
    return result


def bring_up(
    settings: RunSettings, cluster: ClusterSettings, report: Report, dry: bool = False
) -> ClusterSettings:
    """The settings that reach the cluster, which is created first if the run asks for that."""
    if not provisioning.wanted(cluster):
        return cluster
    if "provision" not in settings.stages and not dry:
        return provisioning.locate(cluster)
    own = report.of("provision")
    with own.running(), named_errors(own):
        ready = without_run(own, settings.retries, lambda: provisioning.provision(cluster, own, dry))
        own.mark("done")
    return ready


@stage(outputs=("image",), recall=False)
def provision(ctx: Context) -> None:
    """The part of provisioning that runs on the cluster itself."""
    provisioning.prepare_image(ctx)
    if not ctx.run.dry:
        ctx.report.note(f"The {ctx.run.cluster.kind} cluster is up, with {len(ctx.run.nodes.list())} nodes.")
    ctx.report.mark("done")


def finish_bringing_up(run: Run) -> None:
    if run.cluster.simulated or provisioning.wanted(run.cluster):
        provision(run)
    else:
        run.report.of("provision").mark("skipped")


def validate_and_repair(run: Run) -> Health:
    try:
        health = validate(run)
    except Unfit as unfit:
        # Too few nodes are left, which replacing the faulty ones fixes.
        if not provisioning.replace_faulty(run, unfit.health):
            raise
        return validate(run)
    return validate(run) if provisioning.replace_faulty(run, health) else health


def teardown_warning(settings: RunSettings, cluster: ClusterSettings) -> str:
    """Why the cluster will stay although `teardown` is set, if it will."""
    if not (settings.teardown and getattr(cluster, "provision", None)):
        return ""
    if "export" in settings.stages and settings.export.formats:
        return ""
    named = "CLUSTER.yaml" if settings.cluster == "mock" else shlex.quote(settings.cluster)
    return (
        "teardown happens only after an export, and this run makes none. The cluster stays, and keeps "
        f"costing money.\nTo remove it: pretrain-flows teardown --cluster {named}"
    )


def tear_down(settings: RunSettings, cluster: ClusterSettings, report: Report) -> None:
    own = report.of("teardown")
    if warning := teardown_warning(settings, cluster):
        own.note(warning)
    elif settings.teardown:
        without_run(own, settings.retries, lambda: provisioning.teardown(cluster, own, delete_storage=False))


def summary(run: Run) -> dict[str, Any]:
    cluster = run.cluster
    return {
        "status": "done",
        "nodes": len(run.nodes.list()),
        "partition": cluster.partition,
        "image": cluster.container.image,
        "ssh": _ssh_command(cluster.ssh) if isinstance(cluster, SlurmSettings) and cluster.ssh.host else "",
    } | ({"kubeconfig": cluster.kubeconfig} if isinstance(cluster, KubernetesSettings) else {})


def _ssh_command(ssh: SshSettings) -> str:
    options = {
        "Port": ssh.port,
        "User": ssh.user,
        "IdentityFile": ssh.key_file and f'"{ssh.key_file}"',
        "UserKnownHostsFile": ssh.known_hosts and f'"{ssh.known_hosts}"',
        "ProxyJump": ssh.proxy_jump,
        "ProxyCommand": ssh.proxy_command,
    }
    return shlex.join(["ssh", *(f"-o{name}={value}" for name, value in options.items() if value), ssh.host])
