"""`benchmarks.gpu_check` in its CPU mode."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow
PROJECT = Path(__file__).parents[2]


def gpu_check(*arguments):
    argv = [sys.executable, "-m", "benchmarks.gpu_check", *arguments]
    return subprocess.run(argv, cwd=PROJECT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("part", "holds"),
    [
        ("correctness", lambda result: result["met"] and result["resumed_against_unbroken"] == 0),
        pytest.param("memory", lambda result: result["met"], marks=pytest.mark.thorough),
        pytest.param(
            "speed", lambda result: min(result["tokens_per_second"].values()) > 0, marks=pytest.mark.thorough
        ),
        pytest.param("mfu", lambda result: 0 < result["mfu"] < 1, marks=pytest.mark.thorough),
        pytest.param(
            "saves",
            lambda result: (result["saves"], result["validations"]) == (3, 1),
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_each_part_prints_one_result(part, holds, preloaded_python):
    done = gpu_check(part, "--cpu", "--python", preloaded_python)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert (result["part"], result["device"]) == (part, "cpu")
    assert holds(result), result


def test_a_missing_peer_fails_loudly():
    done = gpu_check("speed")
    assert (done.returncode, done.stdout) == (1, "")
    assert "torchtitan" in done.stderr


def with_requirements(names):
    found = set()
    while names:
        if (name := canonicalize_name(names.pop())) not in found:
            found.add(name)
            needed = map(Requirement, metadata.requires(name) or ())
            names += [each.name for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def test_the_manual_lists_the_wheels_that_it_needs():
    script = "import sys; old = set(sys.modules); import benchmarks.gpu_check; print(*set(sys.modules) - old)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=PROJECT, text=True).split()
    owners = metadata.packages_distributions()
    needed = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    [command] = [
        line for line in (PROJECT / "docs/training.md").read_text().splitlines() if "pip download" in line
    ]
    listed = [word for word in command.split()[4:] if word != "torchtitan==0.2.2"]
    assert needed - {"pretrain-flows"} <= with_requirements(["torch", "transformers", *listed])
