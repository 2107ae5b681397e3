"""What `check --gpu` makes of its tiny training. tests/flows runs the whole of it, compiled, on Slurm."""

import json
import signal
import subprocess
import sys

import pytest

from blocks.mock.settings import MockSettings
from jobs.contract.events import TAG
from jobs.contract.failures import Failure
from jobs.contract.train_settings import TrainSettings
from tasks.check.cluster import check_cluster
from tasks.check.training import findings_of, try_training
from tasks.runs.opening import dry_run
from tasks.runtime.work import Success
from tasks.settings import RunSettings
from tasks.train.plan import make_plan
from tests.conftest import wait_for

STEP = {"kind": "step", "step": 2, "loss": 6.5}
WHOLE = [STEP, {"kind": "validation", "step": 2, "loss": 6.4}, {"kind": "checkpoint", "step": 2}]
DONE, FAILED = Success(), Failure(kind="mistake", cause="error", message="failed with exit code 1.")
LOST_PEER = {"kind": "failure", "passing": True, "cause": "peer_lost", "message": "It lost a peer."}


def found(ending, events, **settings):
    log = "".join(f"{TAG}{json.dumps(event)}\n" for event in events) + "its last words\n"
    return {each.subject: each for each in findings_of(make_plan(TrainSettings(**settings), 8), ending, log)}


def verdicts(findings):
    return [(subject, each.ok) for subject, each in findings.items()]


def test_a_cold_start_is_told_with_its_fix_and_fails_nothing():
    findings = found(DONE, [{"kind": "note", "text": "Workers start cold: CUDA has started."}, *WHOLE])
    assert verdicts(findings) == [(subject, True) for subject in ("agent", "training", "validation", "save")]
    assert findings["agent"].detail == "Workers start cold: CUDA has started."
    assert "starts CUDA" in findings["agent"].fix
    assert "agent" not in found(DONE, WHOLE, restart_in_place=False)


def test_the_first_cause_is_laid_on_the_part_that_was_never_reached():
    crash = LOST_PEER | {
        "passing": False,
        "message": "KeyError: 1\nin forward",
        "node": "b",
        "unexplained": True,
    }
    findings = found(FAILED, [STEP, LOST_PEER, crash])
    assert verdicts(findings) == [("agent", True), ("training", True), ("validation", False)]
    assert findings["validation"].detail == "on b: KeyError: 1"
    assert "train.compile=false" in findings["validation"].fix


def test_a_failure_counts_though_the_agents_got_over_it():
    findings = found(DONE, [*WHOLE, LOST_PEER, STEP | {"round": 1, "step": 4}])
    assert verdicts(findings)[-1] == ("training", False)


def test_a_job_that_says_nothing_is_shown_by_its_last_words_and_is_not_called_warm():
    [finding] = found(FAILED, []).values()
    assert (finding.ok, finding.detail) == (False, "the test job failed with exit code 1.\nits last words")


def test_another_engine_gets_no_job_and_is_pointed_to_the_smoke_test():
    run = dry_run(RunSettings(train={"engine": "megatron"}), MockSettings(), ())
    [finding] = try_training(run, 2, 60)
    assert (finding.ok, "train.rehearse" in finding.detail, run.packages) == (True, True, {})


@pytest.mark.slow
@pytest.mark.thorough
def test_a_crash_in_validation_is_found_and_leaves_no_run(tmp_path):
    # Each validation fails, as under a torch whose evaluation mode is broken.
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import sys\n"
        "if 'jobs.train.engines.torch.pretrain' in sys.orig_argv:\n"
        "    import torch\n"
        "    torch.nn.Module.eval = lambda model: 1 / 0\n"
    )
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{tmp_path}/site" exec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    settings = RunSettings(train={"compile": False, "python": str(python), "recipe": "gpt3/126m"})
    *passed, last = check_cluster(MockSettings(workdir=str(tmp_path / "runs"), nodes=1), 300, settings)
    assert [each.subject for each in passed if each.ok][-4:] == ["NCCL", "checkpoint", "agent", "training"]
    assert passed[-1].detail.startswith("2 steps of a tiny gpt, uncompiled, in bf16")
    assert (last.subject, last.ok, "ZeroDivisionError" in last.detail) == ("validation", False, True)
    assert not list((tmp_path / "runs").glob("[!.]*"))


@pytest.mark.slow
def test_a_check_that_is_terminated_leaves_no_run(tmp_path):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\ntouch {tmp_path}/began; exec sleep 600\n")
    python.chmod(0o755)
    (tmp_path / "cluster.yaml").write_text(f"kind: mock\nworkdir: runs\npython: {python}\n")
    argv = [sys.executable, "-m", "flows.cli", "check", "--cluster", tmp_path / "cluster.yaml"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as check:
        try:
            wait_for((tmp_path / "began").exists)
        finally:
            check.send_signal(signal.SIGTERM)
    assert (check.returncode, list((tmp_path / "runs").glob("[!.]*"))) == (130, [])
