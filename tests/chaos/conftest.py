import os
import sys
import time

import pytest
import yaml

from flows.pipeline import run_pipeline
from tasks.settings import RunSettings
from tests.chaos.runs import Witnessed, weights_of
from tests.clusters.kubernetes.fixtures import kubernetes, kubernetes_lab  # noqa: F401
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.data.fixtures import site  # noqa: F401


@pytest.fixture(scope="session")
def python(request):
    """At full length the jobs import torch themselves, so that their start can be struck too."""
    return sys.executable if "CHAOS_MOMENTS" in os.environ else request.getfixturevalue("preloaded_python")


@pytest.fixture(scope="session")
def calm(tmp_path_factory, python):
    """An undisturbed run's weights, and how long it took."""
    run, began = (
        Witnessed(tmp_path_factory.mktemp("calm") / "run", {"kind": "mock"}, python),
        time.monotonic(),
    )
    settings = RunSettings(**yaml.safe_load((run.folder / "run.yaml").read_text()))
    return weights_of(run_pipeline(settings, run.cluster).summary()), time.monotonic() - began
