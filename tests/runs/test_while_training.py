import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jobs.contract.retention import surplus
from jobs.contract.train import Checkpoint, Milestones, pin_path
from tests.conftest import wait_for
from tests.runs.study import TRAINING, weights_of

PERIODIC = (
    "stages=tokenize,download,extract,train,convert,evaluate",
    "evaluate.every=20",
    "train.keep_checkpoints=1",
    "train.validate_every=60",
)


@pytest.mark.slow
def test_slow_evaluations_leave_training_alone_and_lose_no_step(study, undisturbed):
    study.hold("jobs.model.convert")
    with study.running(*PERIODIC) as ended:
        wait_for(lambda: list(study.dir.glob("train/*/records/0.json")), 300, "the end of training")
        assert study.steps() == [20, 40, 60]
    [state] = ended
    history = state.stages["evaluate"].outputs["history"]
    assert [each["step"] for each in history] == [20, 40, 60]
    first, second, last = (each["loss"] for each in history)
    # The text is random words, so by step 40 there is nothing left to learn.
    assert first > max(second, last) > min(second, last)
    assert last == state.stages["evaluate"].outputs["loss"]
    assert weights_of(state) == undisturbed[1]
    assert (study.steps(), list(study.dir.glob("checkpoints/.pin-*"))) == ([60], [])
    assert "perplexity by step" in (study.dir / "report.html").read_text()
    tensorboard = EventAccumulator(str(study.dir / "tensorboard/evaluation")).Reload()
    assert [point.step for point in tensorboard.Scalars("evaluation/loss")] == [20, 40, 60]


@pytest.mark.slow
def test_a_failed_evaluation_costs_only_its_result(study):
    (study.folder / "fail").write_text("jobs.model.convert\n")
    with study.running(*PERIODIC, "train.max_steps=30", "retries=0", "train.keep_every=10") as ended:
        pass
    stages = json.loads((study.dir / "run.json").read_text())["stages"]
    assert (stages["train"]["status"], stages["convert"]["status"]) == ("done", "failed")
    assert "convert" in str(ended[0])
    assert (study.steps(), len(study.starts(TRAINING))) == ([10, 20, 30], 1)


@pytest.mark.slow
def test_a_live_runs_checkpoint_is_evaluated_and_exported_by_name(study, command):
    study.run("train.max_steps=20", "train.keep_every=10", "stages=download,extract,tokenize,train")
    study.hold(TRAINING)
    with study.running("train.max_steps=30", "train.keep_every=10") as ended:
        wait_for(lambda: len(study.starts(TRAINING)) == 2)
        evaluated = command("evaluate", "gpt@10", "--json")["stages"]
        assert (evaluated["convert"]["outputs"]["step"], evaluated["evaluate"]["status"]) == (10, "done")
        exported = command("export", "gpt@10", "--set", "export.formats=huggingface", "--json")["stages"]
        assert (exported["convert"]["status"], exported["export"]["status"]) == ("cached", "done")
        assert "10, 20" in command("evaluate", "gpt@15", code=1)
        status = command("status", "gpt", "--json")
        assert [job["stage"] for job in status["jobs"]] == ["train"]
        [row] = command("runs", "--json")["runs"]
        assert (row["name"], row["state"], row["step"]) == ("gpt", "running", 20)
    assert ended[0].stages["convert"].outputs["step"] == 30
    assert len(study.starts(TRAINING)) == 2


def test_milestones_the_best_and_pinned_checkpoints_stay():
    losses = {10: 3, 20: 1, 30: 2, 40: 2, 50: 2, 60: 2, 70: 2}
    found = [
        Checkpoint(path=f"/r/checkpoints/step-{step:08d}", id=f"{step}", step=step, validation_loss=loss)
        for step, loss in losses.items()
    ]
    pins = [pin_path(found[3].path, "fork").rpartition("/")[2]]
    assert [each.step for each in surplus(found, 1, Milestones(every=30), pins)] == [10, 50]
    assert [each.step for each in surplus(found, 3, Milestones(), [])] == [10, 30, 40]


@pytest.mark.slow
def test_the_step_that_a_fork_waits_for_is_not_pruned(study):
    parent = ("stages=download,extract,tokenize,train", "train.keep_checkpoints=1")
    study.run(*parent, "train.max_steps=10")
    study.hold("jobs.data.tokenize")
    # Its data has to be tokenized first.
    with study.running(
        "name=fork", "train.resume_from=gpt@10", "data.text_documents=line", "train.max_steps=12", parent[0]
    ) as ended:
        wait_for(lambda: list(study.dir.glob("checkpoints/.pin-*")), 100)
        study.run(*parent, "train.max_steps=30")
        assert study.steps() == [10, 30]
    assert ended[0].status == "done"
