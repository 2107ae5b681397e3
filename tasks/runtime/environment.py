"""The packages that a job needs on the cluster: checked in a named interpreter, added to a container, or
built into a venv. Each is done once, by a job of its own, and shared by all runs in the workdir."""

import tomllib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from blocks.job import PYTHON, JobSpec
from jobs.contract.records import Record, fingerprint
from tasks.runtime.stage import acting_as
from tasks.runtime.work import Work

if TYPE_CHECKING:
    from tasks.runtime.run import Run

_STAGE = "packages"
_PROGRAM = ("-m", "jobs.environment")
# On many login nodes, python3 is the system's own and too old.
_ANY_PYTHON = (
    "for python in python3 python3.12 python3.13 python3.11 python3.10; do "
    '$python -c "import sys; sys.exit(sys.version_info < (3, 10))" 2>/dev/null && exec $python "$@"; done; '
    'echo "No Python 3.10 or newer is on the PATH. Name a module in modules, or set python or container."; '
    "exit 1"
)


class Environment(Record):
    python: str = ""
    """A venv's interpreter."""
    packages: str = ""
    """A folder of packages for a container."""

    def paths(self) -> list[str]:
        # Not the interpreter itself: it is a link to a file that the flow's machine may not have.
        return list(filter(None, [self.python.rpartition("/")[0], self.packages]))


@cache
def package_lists() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads((files("data") / "requirements" / "jobs.toml").read_text(encoding="utf-8"))


def requirements(stages: Iterable[str] | None = None, extras: Iterable[str] = ()) -> list[str]:
    """For these stages, or for all."""
    lists = package_lists()
    names = lists["stages"] if stages is None else stages
    groups = ["base", *(group for stage in names for group in lists["stages"].get(stage, []))]
    chosen = [lists["groups"][group] for group in groups] + [lists["extras"][extra] for extra in extras]
    return sorted({requirement for group in chosen for requirement in group})


def environment_command(python: str, mode: str, folder: str, wanted: list[str]) -> tuple[str, ...]:
    """With no `python`, it takes the first on the node that is new enough."""
    launcher = (python,) if python else ("sh", "-c", _ANY_PYTHON, "sh")
    return (*launcher, *_PROGRAM, mode, folder, *wanted)


def with_environment(run: "Run", job: JobSpec) -> JobSpec:
    if run.cluster.simulated or PYTHON not in job.command:
        return job
    python, image = job.python or run.cluster.python, (job.container or run.cluster.container).image
    mode = "add" if image else "check" if python else "venv"
    wanted = _wanted(run, job, mode)
    # An image file may be replaced under its name.
    file = run.files.stat(image) if image.startswith("/") else None
    identity = fingerprint(mode, python, image, file and (file.size, int(file.modified)), wanted)
    folder = f"{run.cluster.workdir}/environments/{identity}"
    # The job's own time limit may be a probe's few minutes, which is too short to install torch.
    modest = {"exclusive": False, "cpus": min(job.resources.cpus, 2), "time_limit": run.cluster.time_limit}
    builder = JobSpec(
        environment_command(python or ("python3" if image else ""), mode, folder, wanted),
        container=job.container,
        excluded=job.excluded,
        needs_internet=mode != "check",
        resources=job.resources.model_copy(update=modest),
    )
    previews = {
        "venv": Environment(python=f"{folder}/<venv>/bin/python"),
        "add": Environment(packages=f"{folder}/<packages>"),
    }
    # As a stage of its own, or a second flow would take it for this stage's work under other settings.
    with acting_as(run.report, _STAGE):
        (built,) = run.execute(
            Work(builder, folder, Environment, lambda _: previews.get(mode, Environment()))
        )
    packages = (built.packages,) if built.packages else ()
    return replace(job, python=built.python or job.python, python_path=(*job.python_path, *packages))


def _wanted(run: "Run", job: JobSpec, mode: str) -> list[str]:
    stage = run.report.stage
    if mode == "venv":
        return requirements(extras=run.extras)
    by_engine = {"torch": set(), "nemo1": {"train", "convert"}}.get(run.settings.train.engine, {"train"})
    if stage in by_engine:
        # NeMo and Megatron come with their own packages, which newer ones would break.
        return requirements([], run.extras & {"wandb"})
    if job.python or job.container:
        return requirements([stage], run.extras & {"wandb"})
    # All that the run will need, so that a gap shows now and not after the training.
    return requirements({stage, *run.settings.stages} - by_engine, run.extras)
