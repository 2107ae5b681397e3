import pytest

from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The tests' own ~/.ssh, and no agent."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / ".ssh").mkdir()
    return tmp_path
