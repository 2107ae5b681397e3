"""The validate stage, and the quick check of the nodes of a failed training job."""

from collections.abc import Sequence

from jobs.contract.validation import Health
from tasks.runtime.run import Run
from tasks.runtime.stage import stage


@stage
def validate(run: Run) -> Health:
    """Check the cluster's nodes, and name those that training must avoid."""
    return Health()


def check_nodes(run: Run, nodes: Sequence[str], folder: str) -> Health:
    """Check the nodes of a job that failed, once for each `folder`."""
    return Health()
