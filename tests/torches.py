"""The versions of torch that are tested beside the pinned one."""

import os
from pathlib import Path

from tests.conftest import unavailable

PROJECT = Path(__file__).parents[1]
TORCHES = os.environ.get("TORCHES", "2.8 2.16").split()
"""The oldest that the jobs accept and the newest release, unless `make test-torches` names others."""


def python_with(torch):
    if not (venv := PROJECT / f".tools/torch-{torch}").joinpath("installed").exists():
        unavailable(f"Needs torch {torch}: run .ci/install-torch {torch}.")
    return str(venv / "bin/python")
