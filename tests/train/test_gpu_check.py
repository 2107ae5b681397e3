"""`benchmarks.gpu_check` in its CPU mode."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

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
        pytest.param(
            "muon", lambda result: len({*result["last_losses"].values()}) == 2, marks=pytest.mark.thorough
        ),
        pytest.param("mfu", lambda result: 0 < result["mfu"] < 1, marks=pytest.mark.thorough),
        pytest.param(
            "saves",
            lambda result: (
                (result["saves"], result["validations"]) == (3, 1)
                and result["validated_after_steps"] == result["timed_steps"][1:]
            ),
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "agent",
            lambda result: (
                result["met"] and result["restarted_against_unbroken"] == 0 < result["snapshot_gb_a_second"]
            ),
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "flex_attention",
            lambda result: result["met"] and result["errors_against_dense"]["logits"] < 1e-5,
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "experts",
            lambda result: result["met"] and min(result["aux_losses"]) > 1,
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


def test_each_parts_jobs_for_a_gpu_are_accepted(tmp_path, monkeypatch):
    """--cpu runs other sizes, so a mistake in these would first show on the GPU."""
    from benchmarks.gpu_check import bench
    from benchmarks.gpu_check.__main__ import PARTS

    plans, make_plan = [], bench.make_plan
    monkeypatch.setattr(bench, "make_plan", lambda *given: plans.append(make_plan(*given)) or plans[-1])
    steps = [{"kind": "step", "step": n, "time": n, "loss": 1, "aux_loss": 2} for n in range(1, 200)]
    ran = bench.Ran([step | {"mfu": 0.5, "seconds": 1} for step in steps], b"")
    on_a_gpu = bench.Bench(tmp_path, gpu=True, python=sys.executable)
    monkeypatch.setattr(on_a_gpu, "run", lambda *given: ran)
    # These three go on to need a checkpoint, a restart or a GPU, by when they have made all their jobs.
    monkeypatch.setattr(
        "benchmarks.gpu_check.correctness.TrainedModel", Mock(decode=Mock(side_effect=EOFError))
    )
    monkeypatch.setattr("benchmarks.gpu_check.agent.largest_difference", Mock(side_effect=EOFError))
    monkeypatch.setattr(
        "benchmarks.gpu_check.flex_attention._against_a_dense_mask", Mock(side_effect=EOFError)
    )
    for name in PARTS.keys() - {"memory"}:
        plans.clear()
        with suppress(EOFError):
            PARTS[name](on_a_gpu)
        assert plans, name
        for plan in plans:
            plan.engine.check(plan)
            assert plan.memory.state + plan.memory.activations < 64e9, name


def with_requirements(names):
    found = set()
    while names:
        if (name := canonicalize_name(names.pop())) not in found:
            found.add(name)
            needed = map(Requirement, metadata.requires(name) or ())
            names += [each.name for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def test_the_manual_lists_the_wheels_that_it_needs():
    program = "benchmarks.gpu_check.__main__"
    script = f"import sys; old = set(sys.modules); import {program}; print(*set(sys.modules) - old)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=PROJECT, text=True).split()
    owners = metadata.packages_distributions()
    needed = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    manual = (PROJECT / "docs/training.md").read_text()
    command = re.search(r"pip download --no-deps [^`]* --requirement (\S+)", manual)
    lines = (PROJECT / command[1]).read_text().splitlines()
    wheels = {canonicalize_name(Requirement(line).name) for line in lines if line and line[0] != "#"}
    expected = re.split(r",\s| and ", re.search(r"It also needs ([^.]+)\.", manual)[1])
    # Nothing comes along with a wheel, so pydantic's own requirements must be among them.
    assert with_requirements(["pydantic"]) <= wheels
    on_the_machine = {*map(canonicalize_name, expected), *with_requirements(["torch", "transformers"])}
    assert needed - {"pretrain-flows"} <= wheels | on_the_machine
