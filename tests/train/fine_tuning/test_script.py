import json
from pathlib import Path

import psutil
import pytest

import data
from blocks.local_files import LocalFiles
from flows.pipeline import run_pipeline
from flows.run_file import read_run_file
from jobs.contract.errors import Mistake
from jobs.contract.script import Progress, Reading
from tasks.runs.stored import stored_views
from tasks.settings import RunSettings
from tests.conftest import wait_for
from tests.runs.study import in_the_background
from tests.train.fine_tuning.samples import steps_of

pytestmark = pytest.mark.slow
EXAMPLE = Path(data.__file__).parent / "examples/own-trainer"
# It prints on its last rank, and hangs once.
COUNTER = """import os, pathlib, sys, time
saved = pathlib.Path(sys.argv[1], "last")
first = int(saved.read_text()) + 1 if saved.exists() else 1
if os.environ["RANK"] == "1":
    for step in range(first, 7):
        print(f"step {step}, loss {1 / step}")
        saved.write_text(str(step))
        time.sleep(900 * (step == 3))
"""
POLITE = """import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
if not (saved := pathlib.Path(sys.argv[1], "last")).exists():
    saved.touch()
    print("step 1 loss 2")
    time.sleep(900)
print("step 2 loss 1")
"""
PATTERN = r"step (?P<step>\d+).*loss (?P<loss>\S+)"


@pytest.mark.slurm
@pytest.mark.xdist_group("fine_tuning")
@pytest.mark.thorough
def test_a_trainer_script_loses_a_node_on_slurm_and_finishes_on_a_spare(study, slurm):
    study.use(slurm.cluster())
    stages = "stages=download,tokenize,train,convert,evaluate"
    given = [stages, "name=gpt", f"data={json.dumps(study.keys()['data'])}", "train.max_steps=200"]
    settings, _ = read_run_file(EXAMPLE / "run.yaml", given)
    with in_the_background(lambda: run_pipeline(settings, study.cluster)) as ended:
        wait_for(lambda: ended or list(study.dir.glob("script/checkpoint-*/trainer_state.json")), 400)
        lost = slurm.run(
            "scontrol", "show", "hostnames", slurm.run("squeue", "-h", "-t", "running", "-o", "%N")
        ).split()[-1]
        slurm.run("scontrol", "update", f"nodename={lost}", "state=down", "reason=test")
    [state] = ended
    train = state.stages["train"].outputs
    assert (train["steps"], [each["cause"] for each in train["interruptions"]]) == (200, ["node_failed"])
    steps = [step["step"] for step in steps_of(study)]
    assert (steps.count(5), set(steps)) == (1, set(range(5, 201, 5)))
    assert state.stages["evaluate"].outputs["loss"] == pytest.approx(train["final_loss"], abs=0.3)
    assert train["first_loss"] > train["final_loss"] + 1
    [chart] = (
        view for view in stored_views(LocalFiles(), str(study.dir))["train"] if view.key == "train-loss"
    )
    assert len(chart.series["training"]) == 40


def scripted(study, source, stages="download,tokenize,train", **train):
    (study.folder / "train.py").write_text(source)
    script = {
        "run": ["train.py", "{checkpoints}"],
        "files": [str(study.folder / "train.py")],
        "progress": PATTERN,
    }
    train = {"engine": "script", "script": script | train.pop("script", {})} | train
    settings = RunSettings(name="gpt", stages=stages, data={"source": "synthetic"}, train=train, retries=1)
    return run_pipeline(settings, study.cluster).stages["train"]


def test_a_hang_is_ended_and_the_script_goes_on_by_itself(study, command):
    # On a busy machine, torchrun takes several seconds from the last step to its exit.
    stage = scripted(study, COUNTER, hang_timeout=12, save_timeout=12)
    train = stage.outputs
    assert len(stage.jobs) == 1
    lines = [each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])]
    assert not [line for line in lines if str(study.dir / "script") in line]
    assert (train["steps"], train["first_loss"], [each["cause"] for each in train["interruptions"]]) == (
        6,
        1,
        ["hang"],
    )
    assert [step["step"] for step in steps_of(study)] == [1, 2, 3, 4, 5, 6]
    (study.folder / "train.py").unlink()
    assert "left no Hugging Face folder" in command("generate", "gpt", code=1)
    assert scripted(study, COUNTER).status == "cached"
    assert scripted(study, COUNTER.replace("7", "9")).outputs["steps"] == 8


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("raise KeyError('planted')", "KeyError: 'planted'"),
        ("print('step 1 loss nan')", "no finite number"),
    ],
)
def test_these_endings_are_not_done(study, source, said):
    with pytest.raises(Mistake, match=said):
        scripted(study, source, nodes=1)
    assert not study.steps()


def test_an_exit_with_0_after_a_sigterm_is_not_done(study):
    study.use({"kind": "mock", "faults": [{"kind": "preempted", "at_step": 1}]})
    train = scripted(study, POLITE, nodes=1).outputs
    assert (train["steps"], [each["cause"] for each in train["interruptions"]]) == (2, ["preempted"])


@pytest.mark.parametrize(
    ("train", "said"),
    [
        ({"optimizer": {"lr": 1}}, "train.optimizer.lr has no effect"),
        ({"script": {"run": ["torchrun", "train.py"]}}, "Start it with the program"),
        ({"script": {"files": ["none.py"]}}, "can't read none.py"),
        ({"engine": "torch"}, "is for train.engine: script"),
    ],
)
def test_refusals(study, train, said):
    with pytest.raises(Mistake, match=said):
        scripted(study, "", **train)
    assert not study.starts("jobs")


@pytest.mark.parametrize(
    ("lines", "reading"),
    [
        (
            [
                "  9%|▉ | 9/100 [00:01<00:09]",
                "{'loss': '2.5', 'epoch': '1'}",
                " 10%|█ | 10/100 [00:01<00:09]",
            ],
            Reading(10, 100, 2.5),
        ),
        (
            ["{'loss': 2.5}", " 10%|█ | 10/100 [00:01]", "100%|██| 7/7 [00:01]", "{'eval_loss': 3.0}"],
            Reading(10, 100, None, 3),
        ),
        (
            ["[titan] - root - INFO - \x1b[31mstep:  20  \x1b[32mloss:  7.1234  \x1b[38mgrad_norm:  1.5"],
            Reading(20, 0, 7.1234),
        ),
        (
            [" [2026-01-01 00:00:00] iteration       10/     100 | lm loss: 1.05E+01 |"],
            Reading(10, 100, 10.5),
        ),
        (
            [" validation loss at iteration 10 | lm loss value: 9.5E+00 | lm loss PPL: 1.3E+04 |"],
            Reading(0, 0, None, 9.5),
        ),
        (["Loading weights: 100%|██| 21/21 [00:00<00:00]"], None),
    ],
)
def test_the_ready_patterns(lines, reading):
    assert list(map(Progress("auto").read, lines))[-1] == reading
