"""Real training through the stage, on the mock and on a real Slurm, against a run that nothing disturbs."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jobs.contract.errors import Cancelled
from tasks.lineage.training_state import training_ledger
from tasks.settings import RunSettings
from tasks.train.attempt_metrics import read_attempts
from tasks.train.stage import train
from tasks.validate.stage import validate
from tests.conftest import wait_for
from tests.train.recovery.healing import nodes_of_attempts, opened
from tests.train.samples import events_in, largest_difference

pytestmark = pytest.mark.slow


def test_a_lost_node_a_hang_and_preemption_change_no_bit(mock, corpus, undisturbed, witness, tmp_path):
    faults = [
        {"kind": kind, "at_step": step} for kind, step in (("dies", 10), ("hangs", 18), ("preempted", 26))
    ]
    with opened(mock(faults=faults, local_disk=str(tmp_path)), hang_timeout=10, save_timeout=10) as run:
        seen = witness(run)
        trained = train(run, corpus, None)
        outputs, attempts = run.report.state.stages["train"].outputs, nodes_of_attempts(run)
    assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0
    assert trained.final_loss == undisturbed.final_loss < trained.first_loss - 1
    assert [row["cause"] for row in outputs["interruptions"]] == ["node_failed", "hang", "preempted"]
    assert outputs["interruptions"][2]["steps lost"] == 0
    dead, hung = attempts[0][-1], attempts[1][-1]
    assert f"Rank 1 on {hung} doesn't answer" in outputs["interruptions"][1]["detail"]
    assert outputs["excluded_nodes"] == sorted([dead, hung])
    assert not {dead, hung} & {*attempts[2], *attempts[3]}
    # Each node that took part, a replacement too, has the shards on a disk of its own.
    used = {node for nodes in attempts for node in nodes}
    assert {node: len(list((tmp_path / node).rglob("*.bin"))) for node in used} == dict.fromkeys(
        used, len(corpus.prefixes)
    )
    assert len(seen.messages) == 4
    assert any(
        re.match(r"step \d+/60, loss .*left, .*tokens/s, .*s/step, lr .*grad", line) for line in seen.lines
    )


def test_faults_that_no_check_sees_are_laid_on_their_nodes_and_change_no_bit(
    mock, corpus, undisturbed, witness
):
    faults = [
        {"kind": "gpu_error", "node": "node-01", "at_step": 3},
        {"kind": "nan", "node": "node-02", "at_step": 12},
    ]
    with opened(mock(nodes=4, faults=faults)) as run:
        seen = witness(run)
        trained, outputs = train(run, corpus, None), run.report.state.stages["train"].outputs
    assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) == 0
    assert (outputs["excluded_nodes"], outputs["skips"]) == (["node-01", "node-02"], {})
    assert [row["detail"].removeprefix("failed: ")[:60] for row in outputs["interruptions"]] == [
        "A GPU of node-01 failed. RuntimeError: CUDA error: uncorrect",
        "The loss of node-02 isn't finite at step 12.",
    ]
    assert "node-01 is suspected, and is avoided while there are spares." in seen.notes


def test_a_wrong_answer_is_found_beforehand_and_a_straggler_is_replaced(mock, corpus, witness):
    faults = [{"kind": "wrong_answer", "node": "node-00"}, {"kind": "straggler", "node": "node-02"}]
    long = {"max_steps": 250, "checkpoint_every": 100, "validate_every": 1000}
    with opened(mock(), **long) as run:
        calm = train(run, corpus, None)
    with opened(mock(nodes=4, faults=faults), stages=["validate", "train"], **long) as run:
        seen = witness(run)
        trained, outputs = train(run, corpus, validate(run)), run.report.state.stages["train"].outputs
    assert largest_difference(trained.checkpoint.path, calm.checkpoint.path) == 0
    assert outputs["excluded_nodes"] == ["node-00", "node-02"]
    assert [(row["cause"], row["steps lost"]) for row in outputs["interruptions"]] == [("straggler", 0)]
    assert seen.messages == ["run has a straggler", "run restarts (straggler)", "run is trained"]


PLANTED = """
import runpy, sys, time
from jobs.train.data.sequences import _Mapped
from jobs.train.engines.torch.learner import Learner
from jobs.contract.placement import Placement

read, learn = _Mapped.__getitem__, Learner.learn

def reading(self, number):
    # The one sequence of a batch with which the step comes out as NaN, on whichever node.
    return read(self, number) * (number != 8 * 19 + 1)

def stuck_on_a_disk():
    time.sleep(900)

def learning(self, step, batch, tokens):
    if (Placement().node, step) == ("node-00", 5):
        stuck_on_a_disk()
    losses, norm = learn(self, step, batch, tokens)
    poisoned = any(not row.any() for inputs, _ in batch for row in inputs)
    return losses._replace(language=losses.language * float("nan")) if poisoned else losses, norm

_Mapped.__getitem__, Learner.learn = reading, learning
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def test_a_stuck_rank_is_named_and_a_bad_batch_is_skipped_reproducibly(
    mock, corpus, preloaded_python, tmp_path
):
    (tmp_path / "planted.py").write_text(PLANTED)
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={tmp_path}:$PYTHONPATH exec {preloaded_python} -m planted "$@"\n'
    )
    python.chmod(0o755)
    with opened(mock(nodes=5), python=str(python), max_steps=24, hang_timeout=10, max_skips=1) as run:
        trained, outputs = train(run, corpus, None), run.report.state.stages["train"].outputs
    assert (
        run.report.state.stages["train"].facts["bad_batch"].text
        == "pretrain-flows inspect run@20 --cluster mock --skipped"
    )
    in_place, hang, *bad_steps = outputs["interruptions"]
    assert (in_place["cause"], in_place["job"]) == ("hang", hang["job"])
    assert re.search(r"Rank 0 on node-00 stopped at \S+ in stuck_on_a_disk", hang["detail"])
    assert [row["cause"] for row in bad_steps] == ["not_finite"] * 2
    assert (outputs["excluded_nodes"], outputs["skips"]) == (["node-00"], {"20": 1})
    with opened(mock(), max_steps=24, skips=outputs["skips"]) as run:
        repeated = train(run, corpus, None)
    assert largest_difference(trained.checkpoint.path, repeated.checkpoint.path) == 0


def test_from_four_nodes_to_three_stays_within_rounding(mock, corpus, undisturbed):
    cluster = mock(nodes=4, faults=[{"kind": "dies", "at_step": 20}])
    with opened(cluster, nodes=4, min_nodes=3, data_parallel="sharded") as run:
        trained = train(run, corpus, None)
        [(_, _, metrics)] = read_attempts(run.files, training_ledger(run))
        assert [each.nodes for each in metrics.rounds] == [4, 3, 0]
    assert trained.final_loss == pytest.approx(undisturbed.final_loss, abs=1e-4)
    assert largest_difference(trained.checkpoint.path, undisturbed.checkpoint.path) < 1e-3


def test_a_rehearsal_saves_resumes_and_times_each_rank(mock, corpus):
    with opened(mock(), rehearse=True, nodes=1, processes_per_node=2) as run:
        train(run, corpus, None)
        state = run.report.state.stages["train"]
    logs = sorted(Path(run.dir).glob("rehearsals/*/train/ledger/*/0.log"))
    assert [events_in(log.read_text(), "resumed")[0]["step"] for log in logs] == [0, 5]
    assert sorted(state.outputs["slowest_ranks"]) == ["rank 0 on node-00", "rank 1 on node-00"]
    assert state.outputs["tokens_per_second"] > 0
    assert "60 steps would take" in state.headlines["rehearsal"]
    assert not list(Path(run.dir).rglob("*.distcp"))
    assert RunSettings(train={"rehearse": True}).stages[-1] == "train"


@pytest.mark.slurm
def test_a_lost_node_and_a_time_limit_on_real_slurm(slurm, corpus, preloaded_python, tmp_path):
    # Slurm's shortest limit is a minute. Attempts after the lost node are told that most of it has gone.
    python, hurry = tmp_path / "python", tmp_path / "hurry"
    python.write_text(
        f'#!/bin/sh\n[ -e {hurry} ] && PF_DEADLINE=$((PF_DEADLINE - 50))\nexec {preloaded_python} "$@"\n'
    )
    python.chmod(0o755)
    endless = {"max_steps": 10**6, "checkpoint_every": "2s"}
    cluster = slurm.settings(gpus_per_node=0, python=str(python))
    with opened(cluster, {"time_limit": "1m"}, **endless) as run, ThreadPoolExecutor(1) as thread:
        training, ledger = thread.submit(train, run, corpus, None), training_ledger(run)

        def logs():
            return [Path(attempt.job.folder, "0.log") for attempt in ledger.attempts()]

        def resumed_after_the_limit():
            time.sleep(1)
            texts = [log.read_text() for log in logs() if log.exists()]
            stops = [n for n, text in enumerate(texts[:-1]) if "near its time limit" in text]
            return stops and events_in(texts[-1], "step") and texts[stops[-1] :]

        try:
            wait_for(lambda: training.done() or list(Path(run.dir).glob("checkpoints/step-*")), 400)
            hosts = slurm.run("scontrol", "show", "hostnames", slurm.run("squeue", "-h", "-o", "%N"))
            victim = hosts.split()[-1]
            hurry.touch()
            slurm.run("scontrol", "update", f"nodename={victim}", "state=down", "reason=test")
            texts = wait_for(lambda: training.done() or resumed_after_the_limit(), 600)
        finally:
            run.dispatcher.markers.cancel()
        with pytest.raises(Cancelled):
            training.result()
        causes = [ledger.outcome(attempt.number).failure.cause for attempt in ledger.attempts()]
        assert "timed_out" in causes[causes.index("node_failed") :]
        assert list(ledger.excluded()) == [victim]
        assert victim not in nodes_of_attempts(run)[-1]
    assert events_in(texts[-1], "step")[0]["step"] == events_in(texts[0], "step")[-1]["step"] + 1


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("state", "reason", "has_trained"),
    [("fail", "Action:Replace", False), ("drain", "bad fan", True), ("drain", "bad fan", False)],
)
def test_nodes_that_are_out_are_waited_for(
    slurm, corpus, stand_in_trainer, witness, monkeypatch, state, reason, has_trained
):
    monkeypatch.setattr("blocks.slurm.waiting.DOUBT_SECONDS", 0)
    cluster = slurm.settings()
    if has_trained:
        with opened(cluster, nodes=1, max_steps=2) as run:
            train(run, corpus, None)
    slurm.run("scontrol", "update", "nodename=gpu-07", f"state={state}", f"reason={reason}")
    with opened(cluster, nodes=8) as run, ThreadPoolExecutor(1) as thread:
        seen, training = witness(run), thread.submit(train, run, corpus, None)
        wait_for(lambda: training.done() or seen.messages)
        slurm.run("scontrol", "update", "nodename=gpu-07", "state=resume")
        if has_trained or state == "fail":
            assert training.result().steps == 60
            assert seen.messages == ["run waits for nodes", "run is trained"]
            assert any(f"gpu-07 is drained ({reason})" in note for note in seen.notes)
        else:
            assert "can never start" in str(training.exception())
