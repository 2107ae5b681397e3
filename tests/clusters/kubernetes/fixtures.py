"""Fixtures for tests on a real Kubernetes. Import both into a conftest.py."""

from contextlib import ExitStack

import pytest

from tests.clusters.kubernetes.lab import start_lab, why_unavailable
from tests.conftest import unavailable

_LAB = pytest.StashKey()


@pytest.fixture(scope="session")
def kubernetes_lab(pytestconfig):
    if reason := why_unavailable():
        unavailable(reason)
    # Each conftest.py that imports this fixture gets its own copy of it, and all must share one cluster.
    if _LAB not in pytestconfig.stash:
        stack = ExitStack()
        pytestconfig.add_cleanup(stack.close)
        pytestconfig.stash[_LAB] = stack.enter_context(start_lab())
    return pytestconfig.stash[_LAB]


@pytest.fixture
def kubernetes(kubernetes_lab, tmp_path_factory):
    """A namespace of the test's own: see `Namespace.settings` and `Namespace.cluster_file`."""
    with kubernetes_lab.namespace(tmp_path_factory.mktemp("kubernetes")) as namespace:
        yield namespace
