"""Completing a stage's job with our code and the packages that it needs.

Packages are checked in a named interpreter, added to a container, or built into a venv. Each is done once,
by a job of its own, and shared by all runs in the workdir.
"""

import hashlib
from dataclasses import replace

from blocks.job import PYTHON, JobSpec
from blocks.platforms import is_arm
from blocks.settings import ClusterSettings
from blocks.slurm.fields import SlurmFields
from jobs.contract.fingerprints import fingerprint
from jobs.contract.placement import ARCHITECTURE, WORKDIR
from jobs.contract.records import Record
from tasks.runtime.context import Context
from tasks.runtime.job_code import code_archive, environment_command, requirements
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.runtime.submission import job_name
from tasks.runtime.work import Packages, Work

_LOGIN_NODE = "login node"


class Environment(Record):
    python: str = ""
    """A venv's interpreter."""
    packages: str = ""
    """A folder of packages for a container."""

    def paths(self) -> list[str]:
        # Not the interpreter itself: it is a link to a file that the flow's machine may not have.
        return list(filter(None, [self.python.rpartition("/")[0], self.packages]))


def prepare(ctx: Context, job: JobSpec, ledger: Ledger) -> JobSpec:
    """The job with its name, resources, code, environment and secrets."""
    name = job_name(ctx.settings.name, ctx.stage, ledger)
    job = _with_environment(ctx, replace(job, name=name, resources=ctx.resources(job.resources)))
    python_path = (send_code(ctx.run, "jobs", code_archive()), *job.python_path)
    env = job.env | {WORKDIR: ctx.run.cluster.workdir}
    return replace(job, python_path=python_path, env=env, secrets=ctx.run.secrets() | job.secrets)


def send_code(run: Run, name: str, archive: bytes) -> str:
    """Send the code as one zip file named for its content, and return its path."""
    path = f"{run.cluster.workdir}/.code/{name}-{hashlib.sha256(archive).hexdigest()[:12]}.zip"
    if run.lacking({path: len(archive)}):
        run.files.write(path, archive)
    return path


def _with_environment(ctx: Context, job: JobSpec) -> JobSpec:
    run, cluster = ctx.run, ctx.run.cluster
    if cluster.simulated or PYTHON not in job.command:
        return job
    python, image = job.python or cluster.python, (job.container or cluster.container).image
    mode = "add" if image else "check" if python else "venv"
    wanted = _wanted(ctx, job, mode)
    # An image file may be replaced under its name.
    file = run.files.stat(image) if image.startswith("/") else None
    # Beside Arm GPU nodes, the login node and other partitions are often x86, so each builds its own.
    places = [_place(cluster, job)] if is_arm(cluster) else []
    is_for_arm = places == [_place(cluster, JobSpec((), resources=run.resources("train")))]
    identity = fingerprint(mode, python, image, file and (file.size, int(file.modified)), wanted, *places)
    folder = f"{cluster.workdir}/environments/{identity}"
    # The job's own time limit may be a probe's few minutes, which is too short to install torch.
    modest = {"exclusive": False, "cpus": min(job.resources.cpus, 2), "time_limit": cluster.time_limit}
    builder = JobSpec(
        environment_command(python or ("python3" if image else ""), mode, folder, wanted),
        container=job.container,
        on_login_node=job.on_login_node or places == [_LOGIN_NODE],
        env={ARCHITECTURE: "aarch64"} if is_for_arm else {},
        excluded=job.excluded,
        needs_internet=mode != "check",
        resources=job.resources.model_copy(update=modest),
    )
    previews = {
        "venv": Environment(python=f"{folder}/<venv>/bin/python"),
        "add": Environment(packages=f"{folder}/<packages>"),
    }
    work = Work(builder, folder, Environment, lambda _: previews.get(mode, Environment()))
    # As a stage of its own, or a second flow would take it for this stage's work under other settings.
    with run.lock(folder), replace(ctx.of("packages"), exclusive=False).running() as own:
        (built,) = own.execute(work)
    packages = (built.packages,) if built.packages else ()
    return replace(job, python=built.python or job.python, python_path=(*job.python_path, *packages))


def _place(cluster: ClusterSettings, job: JobSpec) -> str:
    """Jobs with the same place run on the same kind of node."""
    if isinstance(cluster, SlurmFields) and cluster.runs_on_login_node(job):
        return _LOGIN_NODE
    return fingerprint(job.resources.partition, job.resources.constraint, job.resources.node_selector)


def _wanted(ctx: Context, job: JobSpec, mode: str) -> list[str]:
    """All that the run will need of this interpreter, so that a gap shows now and not after the training."""
    own, everyone = ctx.run.packages.get(ctx.stage, Packages()), list(ctx.run.packages.values())
    if mode == "venv" and not (job.container and ctx.run.cluster.container.image):
        return requirements(extras=[extra for each in everyone for extra in each.extras])
    alone = own.apart or job.python or job.container
    sharing = [own] if alone else [each for each in everyone if not each.apart]
    return requirements(
        [g for each in sharing for g in each.groups], [e for each in sharing for e in each.extras]
    )
