"""The nemo1 engine's job, with a stand-in for NeMo's two scripts."""

import json
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from jobs.contract.errors import Mistake
from jobs.train.engines.nemo.progress import Step, read_step
from jobs.train.engines.nemo.v1 import _write_vocabulary
from tests.train.engines.running import attempts, losses, outputs, pipeline, resumed_at

STAND_IN = str(Path(__file__).with_name("nemo1"))
BAR = (
    "Epoch 0: :   2%|▏         | {} [40:46<37:16:04, v_num=m9yd, reduced_train_loss={}, global_step={}, "
    "consumed_samples=92160.0, train_step_timing in s=13.40]"
)


@pytest.mark.parametrize(
    ("line", "step"),
    [
        (BAR.format("180/10050", "5.640", "179.0"), Step(180, 5.64, 13.4)),
        ("12: " + BAR.format("181/10050", "5.640", "179.0"), Step(180, 5.64, 13.4)),
        (BAR.format("123457/600000", "2.1", "1.23e+5"), Step(123457, 2.1, 13.4)),
        (
            "Epoch 0: :   0%| | 1/60 [00:35<58:51:56, reduced_train_loss=11.00, global_step=0.000]",
            Step(1, 11, 0),
        ),
        ("Epoch 0: :   0%|          | 0/2000 [00:00<?]", None),
        ("Sanity Checking DataLoader 0: 100%|████████| 2/2 [00:07<00:00,  3.92s/it]", None),
    ],
)
def test_the_progress_bar_is_read(line, step):
    assert read_step(line) == step


def test_a_tokenizer_becomes_the_two_files_that_nemo_reads(tmp_path):
    model = {"vocab": {"a": 0, "Ġ": 1, "Ġa": 2}, "merges": [["Ġ", "a"]]}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    _write_vocabulary(tmp_path / "tokenizer.json", tmp_path / "bpe")
    assert json.loads((tmp_path / "bpe/vocab.json").read_text()) == model["vocab"]
    assert (tmp_path / "bpe/merges.txt").read_text() == "#version: 0.2\nĠ a\n"


def run(workdir, stages=("train",), wrong=None, overrides=None, cluster=None, **train):
    train = {
        "engine": "nemo1",
        "python": sys.executable,
        "precision": "bf16",
        "nodes": 1,
        "max_steps": 10,
        "global_batch_size": 8,
        "checkpoint_every": 4,
        "validate_every": 4,
        "overrides": {"nemo_dir": STAND_IN, "stand_in": wrong or {}, **(overrides or {})},
    } | train
    return pipeline(workdir, "it's ${mine}", list(stages), train, cluster, data={"source": "synthetic"})


@pytest.mark.slow
def test_it_survives_a_kill_in_a_save_and_a_quiet_end_and_makes_a_nemo_file(tmp_path):
    wrong = {"killed_saving": 8, "ends_quietly": 9}
    summary = run(tmp_path, ["train", "convert"], wrong, nodes=2, processes_per_node=2, tensor_parallel=2)

    assert [resumed_at(events) for events in attempts(summary)] == [0, 4, 8]
    assert losses(attempts(summary)[-1]) == {9: 9.1, 10: 9.0}
    assert losses(attempts(summary)[1], "validation") == {8: 8.2}
    assert (outputs(summary, "train")["steps"], outputs(summary, "train")["first_loss"]) == (10, 9.9)
    run_dir = Path(summary["run_dir"])
    assert {path.read_text() for path in run_dir.rglob("weights")} == {f"whole at {n}" for n in (4, 8, 10)}
    ranks = {path.name for path in run_dir.glob("nemo1/*/rank-*")}
    assert ranks == {f"rank-{rank}-local-{rank % 2}" for rank in range(4)}
    with tarfile.open(outputs(summary, "convert")["nemo_file"]) as archive:
        assert archive.extractfile("./model_weights/weights").read() == b"whole at 10"
        assert (
            yaml.safe_load(archive.extractfile("./model_config.yaml"))["cfg"]["optim"]["name"] == "fused_adam"
        )


@pytest.mark.slow
def test_a_launchers_checkpoint_is_taken_over_and_a_preemption_loses_no_step(tmp_path):
    theirs = tmp_path / "megatron_gpt--val_loss=8.70-step=3-consumed_samples=24.0-last"
    theirs.mkdir()
    (theirs / "weights").write_text("whole at 3")
    summary = run(
        tmp_path / "runs",
        wrong={"waits_for_signal": 6},
        overrides={"exp_manager.resume_from_checkpoint": str(theirs)},
        cluster={"faults": [{"kind": "preempted", "at_step": 6}]},
    )
    assert [list(losses(events)) for events in attempts(summary)] == [[4, 5, 6], [7, 8, 9, 10]]
    assert (theirs / "weights").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wrong": {"out_of_memory": 2}}, "out of memory.*micro_batch_size"),
        ({"overrides": {"nemo_dir": "/nowhere"}}, "/nowhere/.*isn't there. Set train.image"),
    ],
)
def test_a_mistake_is_named_and_not_retried(tmp_path, change, message):
    with pytest.raises(Mistake, match=message):
        run(tmp_path, **change)
    assert len(list(tmp_path.glob("*/train/**/settings.json"))) == 1


@pytest.mark.slow
def test_max_time_ends_the_run_for_good_with_a_checkpoint(tmp_path):
    summary = run(tmp_path, wrong={"waits_for_signal": 1}, max_time=0.001)
    assert (len(attempts(summary)), outputs(summary, "train")["steps"]) == (1, 1)


@pytest.mark.slow
def test_with_a_spare_it_restarts_in_place(tmp_path):
    summary = run(tmp_path, wrong={"killed_saving": 8}, nodes=2, processes_per_node=2, spares=1)
    assert [resumed_at(events) for events in attempts(summary)] == [0, 4]
    assert (summary["stages"]["train"]["attempts"], outputs(summary, "train")["steps"]) == (1, 10)
    assert outputs(summary, "train")["replaced_nodes"] == ["node-00"]
