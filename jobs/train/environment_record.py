"""Write down what a training job runs on, for the provenance of its models."""

import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import jobs
from jobs.contract.atomic import write_in_folder
from jobs.contract.placement import ATTEMPT, Placement, driver_version
from jobs.contract.provenance import ENVIRONMENT, IMAGE, Environment

_INSTALLED = re.compile(r"([\w.]+)-(\d[^-]*?)(-py.*)?\.(dist|egg)-info")


def record_environment() -> None:
    """Once for each job. A disk's error here is left for training itself to meet."""
    placement = Placement()
    with suppress(OSError, KeyError):
        if not (placement.node_rank or (path := Path(os.environ[ATTEMPT], ENVIRONMENT)).exists()):
            write_in_folder(path, _environment(placement).encode())


def _environment(placement: Placement) -> Environment:
    archive = re.search(r"jobs-(\w+)\.zip", jobs.__file__)
    # From the driver's files, since CUDA must not be started before the workers are forked.
    told = "".join(each.read_text() for each in Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return Environment(
        pretrain_flows=jobs.__version__,
        code=archive[1] if archive else "",
        image=os.environ.get(IMAGE, ""),
        python=platform.python_version(),
        packages=_packages(),
        machine=platform.machine(),
        gpu=", ".join(sorted(set(re.findall(r"Model:\s*(.+)", told)))) if placement.gpus else "",
        driver=driver_version(),
        nodes=placement.nodes,
        gpus_per_node=placement.gpus,
    )


def _packages() -> dict[str, str]:
    """By their folders' names. `importlib.metadata` would open hundreds of files on the shared disk."""
    names = (each.name for folder in reversed(sys.path) for each in Path(folder).glob("*-info"))
    found = {each[1].lower().replace("_", "-"): each[2] for each in map(_INSTALLED.fullmatch, names) if each}
    return dict(sorted(found.items()))
