"""The jobs' code as one archive, the packages that it needs, and the command that installs those."""

import io
import tomllib
import zipfile
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import jobs
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake

_PROGRAM = ("-m", "jobs.environment")
# On many nodes python3 is the system's own, and too old. Google's Slurm images bring the last of these.
_ANY_PYTHON = (
    "for python in {first}python3 python3.12 python3.13 python3.11 python3.10 "
    "/slurm/python/venv/bin/python3; do "
    '"$python" -c "import sys; sys.exit(sys.version_info < (3, {minor}))" 2>/dev/null '
    '&& exec "$python" "$@"; done; echo "No Python 3.{minor} or newer is on the PATH. {fix}"; exit 1'
)
_ROOT = Path(jobs.__file__).parents[1]


@cache
def code_archive() -> bytes:
    return _archive(["jobs"], {})


@cache
def flow_archive() -> bytes:
    """All that a controller runs, as a program."""
    start = {"__main__.py": (_ROOT / "data/controller/unpack.py").read_bytes()}
    return _archive(["blocks", "data", "deployments", "flows", "jobs", "tasks"], start)


def _archive(packages: list[str], more: dict[str, bytes]) -> bytes:
    paths = sorted(path for package in packages for path in (_ROOT / package).rglob("*") if path.is_file())
    ours = {p.relative_to(_ROOT).as_posix(): p.read_bytes() for p in paths if "__pycache__" not in p.parts}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in (ours | more).items():
            # A bare ZipInfo has a fixed date, so the same code gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def package_lists() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads((files("data") / "requirements" / "jobs.toml").read_text(encoding="utf-8"))


def requirements(groups: Iterable[str] | None = None, extras: Iterable[str] = ()) -> list[str]:
    """Return the requirements of these groups and extras, or of all groups."""
    lists = package_lists()
    chosen = [lists["groups"][name] for name in (lists["groups"] if groups is None else ["base", *groups])]
    return sorted({each for group in chosen + [lists["extras"][name] for name in extras] for each in group})


def check_extras(cluster: ClusterSettings, extras: Mapping[str, str]) -> None:
    """The mock's jobs use this interpreter. A real cluster's get the extras with their environment."""
    for extra, module in extras.items() if cluster.simulated and not cluster.python else ():
        if find_spec(module) is None:
            raise Mistake(
                f'{module} is not installed. In the project\'s folder, run: pip install ".[{extra}]"'
            )


def environment_command(python: str, mode: str, folder: str, wanted: list[str]) -> tuple[str, ...]:
    """Return the command that builds an environment.

    With no `python`, it takes the node's first usable one.
    """
    fix = "Name a module in modules, or set python or container."
    launcher = (python,) if python else ("sh", "-c", _ANY_PYTHON.format(first="", minor=10, fix=fix), "sh")
    return (*launcher, *_PROGRAM, mode, folder, *wanted)


def flow_python(first: str) -> tuple[str, ...]:
    """The start of a command that runs the flow's code, which needs a newer Python than the jobs do."""
    fix = "Set controller.python in the cluster file, or on Kubernetes controller.image."
    return "sh", "-c", _ANY_PYTHON.format(first='"$0" ', minor=11, fix=fix), first or "python3"


def controller_requirements(cluster_kind: str) -> list[str]:
    """A controller reports to the same server as this process, so it gets the same version of Prefect."""
    lists = package_lists()["controller"]
    return [*lists["flow"], *lists.get(cluster_kind, []), f"prefect=={version('prefect')}"]


def flow_environment_command(python: str, mode: str, folder: str, wanted: list[str]) -> tuple[str, ...]:
    return (*flow_python(python), *_PROGRAM, mode, folder, *wanted)
