from contextlib import ExitStack, closing

import pytest

from tests.blocks.contract.driver import Driver
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401


@pytest.fixture
def drive(slurm):  # noqa: F811
    """Connects to the session's cluster, with these keys in the cluster file."""
    with ExitStack() as stack:
        yield lambda **keys: stack.enter_context(closing(Driver(slurm.settings(**keys))))
