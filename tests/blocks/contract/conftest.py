"""One suite for every kind of cluster. A new kind adds a branch to `driver`."""

from contextlib import closing

import pytest

from blocks.mock.settings import MockSettings
from tests.blocks.contract.driver import Driver
from tests.clusters.kubernetes.fixtures import kubernetes, kubernetes_lab  # noqa: F401
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401

KINDS = [
    "mock",
    pytest.param("slurm", marks=pytest.mark.slurm),
    pytest.param("kubernetes", marks=pytest.mark.kubernetes),
]


@pytest.fixture(params=KINDS)
def driver(request, tmp_path):
    keys = {"env": {"FROM_BOTH": "cluster", "UNSET": None}}
    if request.param == "mock":
        cluster = MockSettings(workdir=str(tmp_path), nodes=4, **keys)
    else:
        cluster = request.getfixturevalue(request.param).settings(**keys)
    with closing(Driver(cluster)) as opened:
        yield opened
