"""The flow's side of training, on the mock, with a stand-in for the job."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blocks.cluster import Unreachable
from blocks.local_files import LocalFiles
from blocks.slurm.settings import SlurmSettings
from jobs.contract.errors import Mistake
from jobs.contract.train import TrainJob
from jobs.contract.validation import Health, NodeHealth
from tasks.lineage.training_state import kept_checkpoints, training_ledger
from tasks.reporting.report import Display
from tasks.runs.opening import dry_run, new_report
from tasks.runtime.failures import GaveUp
from tasks.settings import RunSettings
from tasks.train.monitor import Slowdown
from tasks.train.preflight import will_start
from tasks.train.resolve import resolve
from tasks.train.stage import train
from tests.conftest import wait_for

pytestmark = pytest.mark.slow


def last_task(run):
    return TrainJob.model_validate_json(
        run.files.read(f"{training_ledger(run).latest().job.folder}/settings.json")
    )


def state_of(run):
    return run.report.state.stages["train"]


def test_a_finished_run_is_cached_and_goes_on_when_max_steps_rises(scripted, corpus):
    first = scripted()
    assert will_start(first, resolve(first))
    train(first, corpus, None)
    again = scripted(hang_timeout="1m", micro_batch_size=1)
    train(again, corpus, None)
    assert not will_start(again, resolve(again))
    assert (state_of(again).status, state_of(again).outputs) == ("cached", state_of(first).outputs)

    longer = scripted(max_steps=9)
    train.admit(longer)
    assert will_start(longer, resolve(longer))
    assert train(longer, corpus, None).steps == 9
    assert last_task(longer).recipe.optimizer.decay_steps == 6
    with pytest.raises(Mistake, match="at step 9 already"):
        train.admit(scripted(max_steps=7))


@pytest.mark.parametrize(("first", "second"), [({}, {"max_time": 0}), ({"max_time": 0}, {})])
def test_a_form_that_spells_out_no_time_limit_finds_the_same_run(scripted, corpus, first, second):
    train(scripted(**first), corpus, None)
    again = scripted(**second)
    assert not will_start(again, resolve(again))
    train(again, corpus, None)
    assert (state_of(again).status, training_ledger(again).head().number) == ("cached", 1)


def test_identity_may_change_only_until_the_first_checkpoint(scripted, corpus):
    with pytest.raises(GaveUp):
        train(scripted((1, "timed_out"), retries=0, seed=1), corpus, None)
    train(scripted(), corpus, None)
    for change, said in [
        ({"model": {"layers": 3}}, "train.model.layers was 2 and is now 3"),
        ({"seed": 1}, "train.seed was 1234 and is now 1"),
        ({"global_batch_size": 4}, "train.global_batch_size"),
        ({"optimizer": {"decay_steps": 50}}, "train.optimizer.decay_steps"),
    ]:
        with pytest.raises(Mistake, match=said):
            train.admit(scripted(**change))
    run = scripted()
    with pytest.raises(Mistake, match="corpus differs"):
        train(run, corpus.model_copy(update={"fingerprint": "other"}), None)
    assert [checkpoint.step for checkpoint in kept_checkpoints(run)] == [2, 4, 6]


def test_a_fork_names_a_kept_step_of_the_same_model(scripted, corpus):
    train(scripted(name="parent"), corpus, None)
    for settings, said in [
        ({"resume_from": "parent@3"}, "It has 2, 4, 6"),
        ({"resume_from": "nobody"}, "has no checkpoint"),
        ({"resume_from": "parent"}, "must be above the fork's step"),
        ({"resume_from": "parent@2", "model": {"heads": 8}}, "train.model.heads was 4"),
    ]:
        with pytest.raises(Mistake, match=said):
            train.admit(scripted(**settings))
    fork = scripted(resume_from="parent@4", optimizer={"lr": 1e-4})
    train(fork, corpus, None)
    assert (last_task(fork).fork.step, [each.step for each in kept_checkpoints(fork)]) == (4, [6])
    halved = scripted(name="halved", resume_from="parent@4", global_batch_size=4)
    train(halved, corpus, None)
    assert (4 + last_task(halved).fork.skipped_batches) * 4 == 4 * 8


def test_attempts_that_progress_cost_no_retries_and_are_summed_up(scripted, corpus, witness):
    run = scripted((3, "timed_out"), (4, "preempted"), retries=0)
    seen = witness(run)
    train(run, corpus, None)
    rows = seen.views["train-interruptions"].rows
    assert [(r["cause"], r["step"], r["steps lost"]) for r in rows] == [
        ("timed_out", 3, 1),
        ("preempted", 4, 0),
    ]
    assert seen.views["train-loss"].series["training"] == [(step, 1 / step) for step in range(1, 7)]
    assert seen.views["train-throughput"].series["training"][0] == (2, 8 * 16 / 0.01)
    assert seen.messages == ["run restarts (timed_out)", "run restarts (preempted)", "run is trained"]
    assert state_of(run).outputs["interruptions"] == rows


def test_saving_a_step_that_the_run_had_passed_is_no_progress(scripted, corpus):
    run = scripted((4, "preempted"), *[(4, "preempted")] * 9, retries=2)
    newest = Path(run.dir, "checkpoints", "step-00000004")
    # Each attempt finds step 4 gone, as after a damaged save, and gets there again.
    run.notify = lambda subject, body: shutil.rmtree(newest, ignore_errors=True)
    with pytest.raises(GaveUp):
        train(run, corpus, None)
    assert [outcome.progressed for _, outcome in training_ledger(run).history()] == [True, *[False] * 3]


@pytest.mark.parametrize("lost", ["", "step-*", "step-*/*"])
@pytest.mark.parametrize("max_steps", [6, 9])
def test_a_run_whose_checkpoints_are_gone_is_neither_done_nor_begun_again(scripted, corpus, lost, max_steps):
    train(run := scripted(), corpus, None)
    folder = Path(run.dir, "checkpoints")
    for path in list(folder.glob(lost)) if lost else [folder]:
        run.files.remove(str(path))
    with pytest.raises(Mistake, match=r"had saved step 6, and .* has no whole checkpoint"):
        train(scripted(max_steps=max_steps), corpus, None)
    assert len(training_ledger(run).attempts()) == 1


def test_more_steps_need_the_disk_for_them(scripted, corpus, monkeypatch):
    train(scripted(), corpus, None)
    monkeypatch.setattr(LocalFiles, "free_bytes", lambda self, path: 10)
    train.admit(scripted())
    with pytest.raises(Mistake, match="Free some space"):
        train.admit(scripted(max_steps=9))


def test_reports_that_cannot_be_written_end_no_job(scripted, corpus, monkeypatch):
    run, write = scripted(), LocalFiles.write

    def stale(self, path, *arguments):
        if path.endswith(("story.json", "run.json")) or "/views/" in path:
            raise Unreachable("Stale file handle.")
        write(self, path, *arguments)

    monkeypatch.setattr(LocalFiles, "write", stale)
    assert train(run, corpus, None).steps == 6
    assert [outcome.failure for _, outcome in training_ledger(run).history()] == [None]


def test_a_lasting_slowdown_is_notified(scripted, corpus, witness):
    run = scripted((100, "done", [10] * 41 + [20]), max_steps=100, checkpoint_every=100)
    seen = witness(run)
    train(run, corpus, None)
    assert seen.messages == ["run has slowed down", "run is trained"]


def test_slow_steps_and_short_drops_are_no_slowdown():
    slowdown = Slowdown()
    seconds = [1] * 40 + ([1] * 19 + [900]) * 3 + [2] * 100 + [1] * 20 + [2] * 280
    assert not any(slowdown.add(1 / each, each) for each in seconds)


def test_nodes_that_validation_found_bad_stay_excluded_for_a_later_flow(scripted, corpus):
    health = Health(nodes={"node-00": NodeHealth(verdict="faulty", reason="slow")})
    train(scripted(), corpus, health)
    run = scripted(max_steps=8)
    train(run, corpus, None)
    ledger = training_ledger(run)
    assert [ledger.outcome(each.number).endings[0].nodes for each in ledger.attempts()] == [("node-01",)] * 2
    assert state_of(run).outputs["excluded_nodes"] == ["node-00"]


@pytest.mark.slow
def test_with_no_spare_node_it_waits_until_the_lost_one_is_back(scripted, corpus, witness):
    run = scripted(
        (3, "wait"),
        cluster={"nodes": 2, "faults": [{"kind": "dies", "at_step": 3, "node": "node-00"}]},
        nodes=2,
    )
    seen = witness(run)
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(train, run, corpus, None)
        try:
            wait_for(lambda: training.done() or any("waiting for 2 healthy" in line for line in seen.lines))
            assert len(training_ledger(run).attempts()) == 1
            run.nodes.resume("node-00")
            assert training.result(timeout=200).steps == 6
        finally:
            run.dispatcher.markers.cancel()
    assert "node-00 passes its checks again, and may train." in seen.notes
    assert seen.messages == ["run restarts (node_failed)", "run waits for nodes", "run is trained"]


def test_a_dry_run_shows_the_estimates_and_keeps_the_clusters_resources(corpus, monkeypatch):
    training = {"recipe": "gpt3/5b", "nodes": 16, "wandb": {"project": "p", "api_key": "env:NOT_SET"}}
    settings = RunSettings(stages=["train"], data={"source": "synthetic"}, train=training)
    cluster = SlurmSettings(workdir="/fsx/runs", gpus_per_node=8, partition="big", python="python3")
    run, shown = dry_run(settings, cluster, [train], new_report(settings)), []
    monkeypatch.setattr(Display, "show", lambda self, title, text: shown.append(text))
    run.report.displays.append(Display())
    train(run, corpus, None)
    plan, script = shown[0], next(text for text in shown if "pf-synthetic-train" in text)
    assert all(part in plan for part in ("128 data-parallel (hybrid)", "of each GPU's 80 GiB", "GPU-hours"))
    assert all(part in script for part in ("nodes=16", "gpus-per-node=8", "partition=big", "--exclusive"))
