"""Gives the other jobs their packages. It runs before they are there, so it uses the standard library only.

    python -m jobs.environment MODE FOLDER REQUIREMENT...

| mode | does |
|---|---|
| `venv` | builds a virtual environment in FOLDER |
| `add` | installs into FOLDER what this interpreter lacks, and leaves its torch alone |
| `plain` | takes this interpreter if it lacks nothing, and else builds a venv that needs no torch |
| `check` | fails if this interpreter lacks anything |
| `describe` | prints what it lacks |
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import NO_NETWORK, Mistake, PretrainError, TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.placement import ARCHITECTURE, RECORDS, driver_version

OLDEST_PYTHON = (3, 10)
_CUDA_13_DRIVER = 580
_BUILT_FOR_THE_IMAGE = re.compile(r"torch|torch(vision|audio)|(pytorch-)?triton|(nvidia|cuda)-.*")
_UNREACHED = re.compile(
    r"NewConnectionError|ConnectTimeout|ReadTimeout|ProxyError|name resolution|IncompleteRead"
)


def _name(requirement: str) -> str:
    return re.split(r"[\[<>=]", requirement)[0]


def _installed(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


def _release(version: str) -> tuple[int, ...]:
    """Parse a version without its suffix, so that NVIDIA's 2.8.0a0+5228986 counts as 2.8."""
    return tuple(int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number)


def lacking(requirements: list[str]) -> list[str]:
    """Return the requirements that are missing or too old. One that is newer than its range may well work."""

    def is_met(requirement: str) -> bool:
        version, oldest = _installed(_name(requirement)), re.findall(r">=([\d.]+)", requirement)
        return bool(version) and all(_release(version) >= _release(bound) for bound in oldest)

    return [requirement for requirement in requirements if not is_met(requirement)]


def check(folder: Path, requirements: list[str]) -> dict[str, Any]:
    if missing := lacking(requirements):
        found = [f"{r} (it has {v})" if (v := _installed(_name(r))) else r for r in missing]
        raise Mistake(
            f"{sys.executable} lacks {', '.join(found)}.\nLeave out `python` to have a venv built, or "
            f"run: {shlex.join([sys.executable, '-m', 'pip', 'install', *missing])}",
            Cause.ENVIRONMENT,
        )
    return {}


def describe(folder: Path, requirements: list[str]) -> dict[str, Any]:
    version = ".".join(map(str, sys.version_info[:3]))
    facts = {"python": sys.executable, "version": version, "torch": _installed("torch")}
    emit("interpreter", lacking=lacking(requirements), **facts)
    return {}


def venv(folder: Path, requirements: list[str]) -> dict[str, Any]:
    return _new_venv(folder, [*requirements, *for_the_driver()])


def plain(folder: Path, requirements: list[str]) -> dict[str, Any]:
    return _new_venv(folder, requirements) if lacking(requirements) else {"python": sys.executable}


def _new_venv(folder: Path, requirements: list[str]) -> dict[str, Any]:
    with _new_folder(folder, "venv") as home:
        _run(
            [sys.executable, "-m", "venv", str(home)],
            f"{sys.executable} can't make a venv. Have python3-venv installed, or name your own in `python`.",
        )
        python = str(home / "bin" / "python")
        _pip(python, requirements, home)
    return {"python": python}


def for_the_driver() -> list[str]:
    """Limit torch to a version that the driver can run. From 2.11, PyPI's torch is built for CUDA 13."""
    driver = driver_version()
    is_old = bool(driver) and _release(driver) < (_CUDA_13_DRIVER,)
    if platform.machine() != "aarch64" or not (driver or os.environ.get(ARCHITECTURE)):
        return ["torch<2.11"] if is_old else []
    # On Arm, PyPI's earlier builds are for CPUs alone.
    if is_old:
        raise Mistake(
            f"On Arm, PyPI's torch needs NVIDIA's driver {_CUDA_13_DRIVER} or newer, and this node has "
            f"{driver}. Use a container, such as nvcr.io/nvidia/pytorch:25.06-py3, or your own `python`.",
            Cause.ENVIRONMENT,
        )
    return ["torch>=2.11"]


def require_architecture() -> None:
    """Packages that are built on an x86 login node can't be loaded on Arm."""
    if (wanted := os.environ.get(ARCHITECTURE)) and wanted != platform.machine():
        raise Mistake(
            f"The platform's nodes are {wanted}, but their packages would be installed on {platform.node()}, "
            f"which is {platform.machine()}. Install on the nodes themselves (`internet: compute`, with a "
            "`proxy` if they need one), or correct `platform` or `partition`.",
            Cause.ENVIRONMENT,
        )


def add(folder: Path, requirements: list[str]) -> dict[str, Any]:
    missing, torch = lacking(requirements), _installed("torch")
    if not missing:
        return {}
    if torch and (wanted := [requirement for requirement in missing if _name(requirement) == "torch"]):
        raise Mistake(
            f"The container has torch {torch}, and the jobs need {wanted[0]}. Use a newer image, "
            "such as nvcr.io/nvidia/pytorch:25.06-py3.",
            Cause.ENVIRONMENT,
        )
    # NVIDIA's images pin every package that they have, by this variable.
    os.environ.pop("PIP_CONSTRAINT", None)
    with _new_folder(folder, "packages") as home:
        _pip(sys.executable, ["--no-deps", "--target", str(home), *_resolve(requirements, home)], home)
    return {"packages": str(home)}


def _resolve(requirements: list[str], home: Path) -> list[str]:
    """What pip would add. `--target` alone ignores what is installed, and would bring a second torch."""
    report, pins = home / ".report.json", home / ".pins.txt"
    has_torch = bool(_installed("torch"))
    # The image's compiled packages were built against these two.
    unmet = {_name(requirement) for requirement in lacking(requirements)}
    kept = [name for name in ("torch", "numpy") if _installed(name) and name not in unmet]
    pins.write_text("".join(f"{name}=={_installed(name)}\n" for name in kept))
    wanted = [requirement for requirement in requirements if _name(requirement) not in kept]
    _pip(sys.executable, ["--dry-run", "--report", str(report), "--constraint", str(pins), *wanted], home)
    chosen = [item["metadata"] for item in json.loads(report.read_text(encoding="utf-8"))["install"]]
    return [
        f"{package['name']}=={package['version']}"
        for package in chosen
        if not (has_torch and _BUILT_FOR_THE_IMAGE.fullmatch(package["name"].lower().replace("_", "-")))
    ]


@contextmanager
def _new_folder(parent: Path, label: str) -> Iterator[Path]:
    """Give a new folder to build in, since a venv can't be moved. Only the record says that it is whole."""
    folder = parent / f"{label}-{uuid.uuid4().hex[:6]}"
    folder.mkdir(parents=True)
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _pip(python: str, arguments: list[str], home: Path) -> None:
    # torch's wheels are larger than many a node's /tmp and many a home folder's quota.
    scratch = home / ".tmp"
    scratch.mkdir()
    options = ["--no-input", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
    _run(
        [python, "-m", "pip", "install", *options, *arguments],
        "pip couldn't install the jobs' packages (it must be 22.2 or newer).",
        os.environ | {"TMPDIR": str(scratch)},
    )
    shutil.rmtree(scratch, ignore_errors=True)


def _run(command: list[str], failure: str, env: dict[str, str] | None = None) -> None:
    last: deque[str] = deque(maxlen=100)
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            last.append(line)
            if line.startswith(("Collecting", "Installing")):
                emit("progress", done=0, total=0, unit="packages", text=" ".join(line.split()[:2]).lower())
    if process.returncode and _UNREACHED.search("".join(last)):
        raise TransientError(f"pip can't reach its index. {NO_NETWORK}", Cause.NETWORK)
    if process.returncode:
        raise Mistake(failure, Cause.ENVIRONMENT)


def main() -> None:
    mode, folder, *requirements = sys.argv[1:]
    try:
        if sys.version_info < OLDEST_PYTHON:
            raise Mistake(
                f"The jobs need Python 3.10 or newer, and {sys.executable} is {sys.version.split()[0]}."
            )
        require_architecture()
        work = {"venv": venv, "plain": plain, "add": add, "check": check, "describe": describe}[mode]
        record = json.dumps({"format": 1, **work(Path(folder), requirements)})
    except PretrainError as error:
        emit("failure", passing=isinstance(error, TransientError), cause=error.cause, message=str(error))
        sys.exit(1)
    if records := os.environ.get(RECORDS):
        write_atomically(Path(records, "0.json"), record.encode())


if __name__ == "__main__":
    main()
