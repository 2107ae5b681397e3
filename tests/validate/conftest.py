import pytest

from blocks.mock.hardware import install_tools
from tasks.validate.stage import Unfit, validate
from tests.clusters.kubernetes.fixtures import kubernetes, kubernetes_lab  # noqa: F401
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401


@pytest.fixture
def validated(mock_run):
    """Validates a mock whose nodes have `faults`, and gives the findings, even of a validation that fails."""

    def validation(faults=None, cluster=None, **settings):
        planted = [{"node": node, "kind": kind} for node, kind in (faults or {}).items()]
        run = validation.run = mock_run(
            {"faults": planted, **(cluster or {})}, stages=["validate"], validation=settings
        )
        try:
            return validate(run)
        except Unfit as error:
            return error.health

    return validation


@pytest.fixture
def tools(tmp_path):
    """Puts shell scripts in front of the simulated tools, which they can call as `$REAL`."""
    path = install_tools(tmp_path / "simulated")["PATH"]
    (tmp_path / "front").mkdir()

    def install(**scripts):
        for name, body in scripts.items():
            tool = tmp_path / "front" / name.replace("nvidia_", "nvidia-").replace("nv_", "nv-")
            tool.write_text(f"#!/bin/sh\nREAL='{tmp_path}/simulated/{tool.name}'\n{body}\n")
            tool.chmod(0o755)
        return {"env": {"PATH": f"{tmp_path}/front:{path}"}}

    return install


def not_healthy(health):
    return {name: node.verdict for name, node in health.nodes.items() if node.verdict != "healthy"}
