"""Prefect's undocumented names stay in one place, and a controller gets the client's own Prefect."""

import re
from importlib.metadata import version
from pathlib import Path

from tasks.runtime.job_code import controller_requirements

ROOT = Path(__file__).parents[2]
UNDOCUMENTED = re.compile(
    r"(from|import) prefect\.(_|utilities|server|\w*_engine|\w+\.worker|logging\.handlers)"
    r"|_sync=|\._final_state|GLOBAL_SETTINGS_CONTEXT"
)


def test_only_two_modules_use_prefects_undocumented_names():
    layers = ("blocks", "deployments", "flows", "pretrain_flows", "tasks")
    sources = [path for layer in layers for path in (ROOT / layer).rglob("*.py")]
    users = {str(path.relative_to(ROOT)) for path in sources if UNDOCUMENTED.search(path.read_text())}
    assert users == {"blocks/base_block.py", "tasks/prefect/internals.py"}


def test_a_controller_gets_the_version_that_detached_it():
    wanted = [each for each in controller_requirements("slurm") if each.startswith("prefect")]
    assert wanted == [f"prefect=={version('prefect')}"]
