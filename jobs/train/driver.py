"""Whether this torch can use the node's GPUs, and what to do if it can't."""

import re

import torch

from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement, driver_version

_OLDEST_DRIVERS = {"12": 525, "13": 580}
"""By CUDA's major version."""
_TOO_OLD = re.compile(r"driver .*(too old|insufficient)|Error 80[34]")


def require_gpus(wanted: int) -> None:
    if not torch.backends.cuda.is_built():
        raise Mistake(
            f"The job's torch ({torch.__version__}) has no CUDA. Give the cluster a `python` or a container "
            "that has, or set gpus_per_node to 0."
        )
    try:
        # Counting the devices needs no driver, so it would pass.
        torch.cuda.init()
    except RuntimeError as error:
        if _TOO_OLD.search(str(error)):
            raise _too_old() from None
        raise
    if (found := torch.cuda.device_count()) < wanted:
        node = Placement().node
        raise TransientError(f"{node} shows {found} of its {wanted} GPUs.", Cause.GPU_ERROR, culprit=node)


def _too_old() -> Mistake:
    cuda = str(torch.version.cuda)
    needed = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
    return Mistake(
        f"The driver of {Placement().node} ({driver_version() or 'unknown'}) doesn't suit the job's torch "
        f"{torch.__version__}, which is built for CUDA {cuda}"
        + (f" and needs {needed} or newer" if needed else "")
        + ". Have the driver upgraded, or give `python` or the container a torch for an older CUDA, such as "
        "PyPI's 2.10 for CUDA 12.",
        Cause.DRIVER,
    )
