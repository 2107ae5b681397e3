import pytest

from tests.blocks.kubernetes.driver import Driver
from tests.clusters.kubernetes.fixtures import charts, kubernetes, kubernetes_lab  # noqa: F401


@pytest.fixture
def drive(kubernetes):  # noqa: F811
    """Connect to the test's namespace with these cluster keys."""
    drivers = []

    def connect(**keys):
        drivers.append(Driver(kubernetes, kubernetes.settings(**{"grace_period": 5} | keys)))
        return drivers[-1]

    yield connect
    for driver in drivers:
        driver.connection.close()


@pytest.fixture
def impatient(monkeypatch):
    """Obstacles needn't last as long as on a real cluster. The command line's tests keep the real time."""
    monkeypatch.setattr("blocks.kubernetes.waiting.PATIENCE_SECONDS", 2.0)
