"""Fixtures for tests on a real Kubernetes. Import them into a conftest.py."""

from contextlib import ExitStack

import pytest

from tests.clusters.kubernetes.charts import Charts
from tests.clusters.kubernetes.lab import start_lab, why_unavailable
from tests.conftest import RUNNING_KUBERNETES, unavailable


@pytest.fixture
def kubernetes_lab(pytestconfig):
    """One cluster for all the tests in a row that have the marker, whichever conftest.py imports this."""
    if RUNNING_KUBERNETES not in pytestconfig.stash:
        if reason := why_unavailable():
            unavailable(reason)
        stack = ExitStack()
        pytestconfig.add_cleanup(stack.close)
        pytestconfig.stash[RUNNING_KUBERNETES] = stack, stack.enter_context(start_lab())
    return pytestconfig.stash[RUNNING_KUBERNETES][1]


@pytest.fixture
def kubernetes(kubernetes_lab, tmp_path_factory):
    """A namespace of the test's own: see `Namespace.settings` and `Namespace.cluster_file`."""
    with kubernetes_lab.namespace(tmp_path_factory.mktemp("kubernetes")) as namespace:
        yield namespace


@pytest.fixture
def charts(kubernetes_lab, tmp_path, monkeypatch):
    """Stand-ins for the operators' charts, with Helm on PATH. What a test installs is removed after it."""
    (charts := Charts(kubernetes_lab, tmp_path / "charts")).write()
    for name, value in (charts.variables | {"XDG_STATE_HOME": str(tmp_path / "state")}).items():
        monkeypatch.setenv(name, value)
    yield charts
    charts.remove()
