"""Create, find, repair and remove the cluster that a cluster file describes. It knows no cloud by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from blocks.kubernetes.settings import KubernetesSettings
from blocks.provision.fields import ProvisionSettings
from blocks.provision.provisioner import (
    Access,
    KubernetesAccess,
    Login,
    Provisioner,
    ProvisionReport,
    Repairer,
)
from blocks.secrets import resolve_secret
from blocks.settings import ClusterSettings
from blocks.slurm.settings import SlurmSettings
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.settings import format_duration, format_money
from jobs.contract.validation import Health
from tasks.provision import readiness
from tasks.provision.image import build_image, for_training, with_image
from tasks.runtime.context import Context
from tasks.runtime.run import Run


def _section(cluster: ClusterSettings) -> ProvisionSettings | None:
    return cluster.provision if isinstance(cluster, SlurmSettings | KubernetesSettings) else None


def wanted(cluster: ClusterSettings) -> bool:
    """Whether the cluster file asks for a cluster or an image to be made."""
    return bool(_section(cluster) or (isinstance(cluster, SlurmSettings) and cluster.build_image.base))


def provision(cluster: ClusterSettings, report: ProvisionReport, dry: bool) -> ClusterSettings:
    """Create what is missing, and return the settings that reach it."""
    if isinstance(cluster, SlurmSettings):
        _check_image(cluster)
    if not (section := _section(cluster)):
        return locate(cluster)
    provisioner = _provisioner(cluster, section)
    _tell_costs(section, cluster.node_hour_price, report)
    if dry:
        reached = _reached(cluster, provisioner.plan(report))
        if isinstance(cluster, KubernetesSettings):
            report.note(
                "`setup` then installs what the cluster lacks of the operators, roles and pull secret."
            )
        return reached
    if cluster.ngc_key:
        # Its absence would otherwise show only once the nodes are being paid for.
        resolve_secret(cluster.ngc_key)
    with _with_costs(provisioner):
        access = provisioner.create(report)
        reached = _reached(cluster, access)
        if isinstance(reached, KubernetesSettings):
            from tasks.provision.kubernetes import make_ready

            make_ready(reached, section.nodes * access.new, report)
        elif access.new and isinstance(reached, SlurmSettings):
            readiness.await_slurm(reached, section.nodes, report)
    return reached


def _tell_costs(settings: ProvisionSettings, price: float, report: ProvisionReport) -> None:
    if hourly := settings.nodes * price:
        until = "while they run" if settings.idle_teardown else "until the teardown, busy or not"
        report.note(
            f"Its {settings.nodes} GPU nodes cost {format_money(hourly)} an hour, or "
            f"{format_money(24 * hourly)} a day, {until}. The other nodes and the storage come on top."
        )
    if settings.idle_teardown:
        report.note(
            f"Warning: a GPU node is released after {format_duration(settings.idle_teardown)} without a job, "
            "and the cloud may have no capacity to give it back. A reservation keeps that, at its own price."
        )


def locate(cluster: ClusterSettings) -> ClusterSettings:
    """The settings that reach what exists. Creates nothing."""
    if section := _section(cluster):
        return _reached(cluster, _provisioner(cluster, section).find())
    return with_image(cluster) if isinstance(cluster, SlurmSettings) else cluster


def prepare_image(ctx: Context) -> None:
    if extended := for_training(ctx.run):
        build_image(ctx, extended)
    if isinstance(ctx.run.cluster, SlurmSettings) and ctx.run.cluster.build_image.base:
        build_image(ctx, ctx.run.cluster)


def repairs(cluster: ClusterSettings) -> bool:
    """Whether its cloud can reboot or replace a node."""
    if not isinstance(cluster, SlurmSettings) or not cluster.provision:
        return False
    return isinstance(_provisioner(cluster, cluster.provision), Repairer)


def replace_faulty(run: Run, health: Health) -> bool:
    """Reboot or replace the faulty nodes, if the cluster file asks. True if they need validating again."""
    cluster, report = run.cluster, run.report.of("validate")
    faulty = [name for name, node in health.nodes.items() if node.verdict == "faulty"]
    if not (faulty and isinstance(cluster, SlurmSettings) and cluster.provision):
        return False
    provisioner = _provisioner(cluster, cluster.provision)
    if not isinstance(provisioner, Repairer):
        return False
    try:
        repaired = provisioner.repair(faulty, report)
    except PretrainError as error:
        # The healthy nodes are idle meanwhile, and training can go around the others.
        report.note(f"The faulty nodes weren't repaired, and stay out of training. {error}")
        return False
    if repaired:
        readiness.await_nodes(run.nodes.list, repaired, report)
    return bool(repaired)


def provisioned_name(cluster: ClusterSettings) -> str:
    if not (section := _section(cluster)):
        raise Mistake("The cluster has no `provision` section, and only what that created is ever removed.")
    return section.name


def check_teardown(cluster: ClusterSettings, delete_storage: bool) -> None:
    """Refuse a teardown that would take results with it. Needs no connection."""
    if not (section := _section(cluster)) or delete_storage:
        return
    folder = section.goes_with_cluster(cluster.workdir)
    if isinstance(cluster, KubernetesSettings) and cluster.workdir_goes_with_cluster:
        folder = cluster.workdir
    if folder:
        raise Mistake(
            f"{folder} is on the cluster's own machines, so a teardown would delete it. "
            "Copy your results off, and then run `pretrain-flows teardown --delete-storage`."
        )


def inventory(cluster: ClusterSettings, storage: bool) -> list[str]:
    """What a teardown would remove, in words."""
    return _provisioner(cluster, section).inventory(storage) if (section := _section(cluster)) else []


def teardown(
    cluster: ClusterSettings, report: ProvisionReport, delete_storage: bool, even_if_busy: bool = False
) -> None:
    """Remove what `provision` made. Another run may be training there, so by default it must be idle."""
    if not (section := _section(cluster)):
        return
    check_teardown(cluster, delete_storage)
    provisioner = _provisioner(cluster, section)
    with _with_costs(provisioner):
        if not even_if_busy:
            _require_idle(cluster, provisioner, report)
        doomed = provisioner.inventory(delete_storage)
        provisioner.destroy(report, delete_storage)
    report.note(_listed("Removed:", doomed) or "There was nothing to remove.")
    if kept := provisioner.inventory(storage=True):
        report.note(_listed("Kept, until `pretrain-flows teardown --delete-storage`:", kept))


def _provisioner(cluster: ClusterSettings, settings: ProvisionSettings) -> Provisioner[Any]:
    if isinstance(cluster, SlurmSettings):
        return settings.provisioner(Login(cluster.ssh.user, cluster.ssh.key_file))
    return settings.provisioner(Login())


def _reached(cluster: ClusterSettings, access: Access | KubernetesAccess) -> ClusterSettings:
    if isinstance(access, KubernetesAccess):
        return cluster.model_copy(update={"kubeconfig": access.kubeconfig})
    assert isinstance(cluster, SlurmSettings)
    ssh = cluster.ssh
    filled = {
        "host": access.host,
        "user": access.user,
        "key_file": access.key_file,
        "known_hosts": ssh.known_hosts or access.known_hosts,
        "accept_new_host_key": True,
        "proxy_command": ssh.proxy_command or ("" if ssh.proxy_jump else access.proxy_command),
    }
    update = {"ssh": ssh.model_copy(update=filled), "partition": cluster.partition or access.partition}
    return with_image(cluster.model_copy(update=update))


def _check_image(cluster: SlurmSettings) -> None:
    if cluster.build_image.base and cluster.container.runtime != "pyxis":
        raise Mistake("build_image makes a .sqsh file, which needs container.runtime to be pyxis.")


def _require_idle(cluster: ClusterSettings, provisioner: Provisioner[Any], report: ProvisionReport) -> None:
    try:
        access = provisioner.find()
    except Mistake as mistake:
        if mistake.cause != Cause.NOT_PROVISIONED:
            raise
        return
    if busy := _unfinished(_reached(cluster, access), report):
        raise Mistake(
            f"The cluster wasn't torn down, as other jobs are running or waiting: {len(busy)} of them.",
            Cause.BUSY,
        )


def _unfinished(cluster: ClusterSettings, report: ProvisionReport) -> list[str]:
    if isinstance(cluster, KubernetesSettings):
        from tasks.provision.kubernetes import unfinished_pods

        return unfinished_pods(cluster, report)
    assert isinstance(cluster, SlurmSettings)
    return readiness.unfinished_jobs(cluster, report)


@contextmanager
def _with_costs(provisioner: Provisioner[Any]) -> Iterator[None]:
    """Add to a failure what it leaves behind."""
    try:
        yield
    except PretrainError as error:
        if error.cause != Cause.MISSING_TOOL:
            error.args = (f"{error}\n{_left_behind(provisioner)}",)
        raise


def _left_behind(provisioner: Provisioner[Any]) -> str:
    try:
        left = provisioner.inventory(storage=True)
    except PretrainError:
        return "Whatever was created before still exists. `pretrain-flows teardown` lists it before it acts."
    title = "These still exist. `pretrain-flows teardown` removes them, and --delete-storage their storage:"
    return _listed(title, left) or "Nothing of this cluster file's exists, so nothing is being paid for."


def _listed(title: str, items: list[str]) -> str:
    return "\n  ".join([title, *items]) if items else ""
