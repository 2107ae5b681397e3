"""A job as a bash script. Every value in it has been through `quote`, so none can run as shell."""

import re
from importlib.resources import files

import jinja2

from blocks import containers
from blocks.job import Container, JobSpec
from blocks.platforms import domain_size, job_environment, load_platform
from blocks.sharing import sharing_command
from blocks.slurm import options
from blocks.slurm.fields import SlurmFields
from blocks.ssh.shell import join, quote
from jobs.contract.errors import Mistake

SCRIPT_FILE = "job.sh"
SECRETS_FILE = "secrets.sh"
LOGIN_NODE_PARALLEL = 4

# srun and the container runtimes read these before the job's own process exists.
_FOR_LAUNCHERS = re.compile(
    r"(SLURM|PMIX|ENROOT|MELLANOX|NVIDIA|APPTAINER)_.*|(https?|no)_proxy", re.IGNORECASE
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(lambda name: (files("data") / "slurm" / name).read_text(encoding="utf-8")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
    comment_start_string="{##",
    finalize=lambda value: value if isinstance(value, _Code) else _as_words(value),
)


class _Code(str):
    """Goes into a template as it is. Anything else is quoted on its way in."""


def _as_words(value: object) -> str:
    return join(map(str, value)) if isinstance(value, list | tuple) else quote(str(value))


def container_of(cluster: SlurmFields, job: JobSpec) -> Container:
    return job.container or cluster.container


def secrets_text(secrets: dict[str, str]) -> str:
    return "".join(f"export {quote(f'{name}={value}')}\n" for name, value in secrets.items())


def render(cluster: SlurmFields, job: JobSpec) -> str:
    variables = _variables(cluster, job)
    command = job.argv(cluster.python or "python3")
    for name, value in [*variables.items(), *(("the command", word) for word in command)]:
        if "\0" in (value or ""):
            raise Mistake(f"{name} holds a NUL character, which no program can be given.")
    on_login_node = cluster.runs_on_login_node(job)
    platform = load_platform(cluster.platform)
    asked = [] if on_login_node else options.sbatch_options(job, domain_size(cluster))
    srun, launcher = _launch(cluster, job, on_login_node)
    return _TEMPLATES.get_template("login.sh" if on_login_node else "batch.sh").render(
        job=job,
        directives=[_directive(option) for option in asked],
        secrets_file=SECRETS_FILE,
        sharing=_Code(sharing_command(cluster.workdir)),
        exported=[f"{k}={v}" for k, v in variables.items() if v is not None and _FOR_LAUNCHERS.fullmatch(k)],
        srun=[*srun, *options.srun_options(job, platform.mpi)],
        launcher=launcher,
        unset=[name for name, value in variables.items() if value is None],
        variables=[f"{name}={value}" for name, value in variables.items() if value is not None],
        python_path=":".join(job.python_path),
        library_path=":".join(platform.library_path),
        topology_files=[] if "NCCL_TOPO_FILE" in variables else platform.topology_files,
        command=command,
        groups=[",".join(job.pinned[element]) for element in job.elements if job.pinned],
        several_tasks=job.tasks_per_node * max(map(job.node_count, job.elements)) > 1,
        shared=options.is_shared(job),
        after=job.after.folder if job.after else "",
        parallel=job.resources.max_parallel or LOGIN_NODE_PARALLEL,
    )


def _variables(cluster: SlurmFields, job: JobSpec) -> dict[str, str | None]:
    names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
    proxy = dict.fromkeys(names if job.needs_internet and cluster.proxy else (), cluster.proxy)
    container, defaults = container_of(cluster, job), {}
    if container.image:
        # The container has no home folder, and its own files may be read-only.
        defaults["XDG_CACHE_HOME"] = f"{cluster.workdir}/.cache"
    if container.image and container.runtime == "pyxis" and not job.gpus:
        # NGC's images ask for every GPU, and enroot's hook then fails on a node that has none.
        defaults["NVIDIA_VISIBLE_DEVICES"] = "void"
    merged = {**defaults, **proxy, **job_environment(cluster, job)}
    return {name: value for name, value in merged.items() if name not in job.secrets}


def _launch(cluster: SlurmFields, job: JobSpec, on_login_node: bool) -> tuple[list[str], list[str]]:
    """What the container adds: options of srun, or words in front of the command."""
    container = container_of(cluster, job)
    if not container.image:
        return [], []
    mounts = [cluster.workdir, *(load_platform(cluster.platform).mounts if job.gpus else [])]
    mounts += [cluster.local_disk] if job.training and cluster.local_disk else []
    if container.runtime == "apptainer":
        return [], containers.apptainer_command(container, mounts, job.folder, gpus=bool(job.gpus))
    if on_login_node:
        return [], containers.enroot_command(container, mounts, ["PF_ELEMENT", "PF_NODE", *job.secrets])
    return containers.pyxis_options(container, mounts, job.folder), []


def _directive(option: str) -> _Code:
    """sbatch reads these lines by rules of its own: double quotes, and backslashes within them."""
    if re.search(r"""[\s"'#\\]""", option):
        option = '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'
    return _Code(option)
