"""What can be told of a Slurm cluster from its login node."""

from collections.abc import Callable, Iterator
from typing import cast

from blocks import containers
from blocks.cluster import Connection, Finding, finding_of
from blocks.job import JobSpec, Resources
from blocks.slurm import options
from blocks.slurm.commands import Commands, words_of
from blocks.slurm.fields import SlurmFields
from blocks.slurm.scheduler import SlurmScheduler, fix_for_refusal
from jobs.contract.errors import PretrainError


def check(cluster: SlurmFields, connection: Connection) -> Iterator[Finding]:
    """Stops at the first failure that makes the rest meaningless."""
    commands = cast(SlurmScheduler, connection.scheduler).commands
    steps: dict[str, Callable[[], Finding]] = {
        "Slurm": lambda: _controller(commands),
        "partition": lambda: _partition(cluster, connection),
        "resources": lambda: _resources(cluster, commands),
    }
    for subject, step in steps.items():
        try:
            finding = step()
        except PretrainError as error:
            finding = finding_of(subject, error, "Ask the cluster's admins, or try again later.")
        yield finding
        if not finding.ok:
            return
    if cluster.container.image:
        yield from _container(cluster, connection, commands)


def _controller(commands: Commands) -> Finding:
    commands.rows("sinfo", "--noheader", "--summarize")
    config = commands.settings("config")
    accounting = "with" if "slurmdbd" in config.get("AccountingStorageType", "") else "without"
    return Finding("Slurm", True, f"{config.get('SLURM_VERSION', 'it answers')}, {accounting} accounting")


def _partition(cluster: SlurmFields, connection: Connection) -> Finding:
    nodes = connection.nodes.list()
    usable = [node for node in nodes if node.state in ("idle", "busy")]
    idle, gpus = sum(node.state == "idle" for node in nodes), max(node.gpus for node in nodes)
    counts = f"{len(usable)} of {len(nodes)} nodes up, {idle} idle, {gpus} GPUs each"
    detail = f"{cluster.partition or 'the default'}: {counts}"
    if not usable:
        return Finding(
            "partition", False, detail, "Choose another `partition`: `sinfo -R` says why these are out."
        )
    if cluster.gpus_per_node > gpus and cluster.gpu_request != "none":
        fix = f"Lower gpus_per_node to {gpus}, or set gpu_request to none if Slurm doesn't manage the GPUs."
        return Finding("partition", False, detail, fix)
    return Finding("partition", True, detail)


def _resources(cluster: SlurmFields, commands: Commands) -> Finding:
    resources = cluster.overridden_by(Resources())
    job = JobSpec((), uses_gpus=True, resources=resources, name="pf-check", folder=cluster.workdir)
    asked = [option for option in options.sbatch_options(job) if option != "--hold"]
    result = commands.attempt("sbatch", "--test-only", *asked, "--wrap=true")
    if result.code:
        why = words_of(result)
        return Finding(
            "resources", False, why, fix_for_refusal(why) or "Correct the cluster file's resources."
        )
    return Finding("resources", True, f"Slurm would take a job with {job.gpus} GPUs on a node")


def _container(cluster: SlurmFields, connection: Connection, commands: Commands) -> Iterator[Finding]:
    image = cluster.container.image
    if containers.is_file(image) and connection.files.stat(image) is None:
        yield Finding("image", False, f"{image} isn't there", "Correct container.image, or import the image.")
    if cluster.container.runtime == "pyxis":
        found = "--container-image" in commands.attempt("srun", "--help").output
        fix = "Have Pyxis and enroot installed, set container.runtime to apptainer, or leave out `container`."
        yield Finding(
            "Pyxis", found, f"srun has {'' if found else 'no '}--container-image", "" if found else fix
        )
