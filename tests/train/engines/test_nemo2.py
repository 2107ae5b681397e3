"""The real nemo-toolkit, on CPUs under the shim, through the pipeline. Run by `make test-nemo2`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from blocks.job import SETTINGS_FILE
from tests.train.engines.running import (
    NO_DATA,
    PROJECT,
    SMALL,
    attempts,
    converted_loss,
    job_for,
    losses,
    outputs,
    pipeline,
    resumed_at,
    shimmed_python,
)

pytestmark = [pytest.mark.slow, pytest.mark.nemo2]
SHRUNKEN = {
    "engine": "nemo2",
    "recipe": "llama/180m",
    "model": SMALL | {"kv_heads": 2, "init_std": 0.1},
    "optimizer": {"lr": 6e-3, "warmup_steps": 2},
    "global_batch_size": 8,
    "micro_batch_size": 2,
    "validation_batches": 2,
    "checkpoint_every": 4,
    "nodes": 1,
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if not (PROJECT / ".tools/nemo2/installed").exists():
        pytest.skip("NeMo's venv is missing: run make test-nemo2")
    return shimmed_python("nemo2", tmp_path_factory.mktemp("nemo2"))


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def killed(python, workdir):
    train = SHRUNKEN | {"python": python, "max_steps": 12, "processes_per_node": 2, "tensor_parallel": 2}
    stages = ["train", "convert", "evaluate", "export"]
    return pipeline(workdir, "llama", stages, train, {"env": {"SHIM_KILL_WHILE_SAVING": "8"}})


def test_a_kill_during_a_save_resumes_from_the_save_before_and_repeats_the_same_steps(killed):
    first, second = attempts(killed)
    assert resumed_at(second) == 4
    assert len(list(Path(killed["run_dir"]).glob("train/ledger/????.json"))) == 1
    assert [losses(second)[step] for step in (5, 6, 7, 8)] == [losses(first)[step] for step in (5, 6, 7, 8)]
    assert losses(second)[12] < losses(first)[1] - 0.3


def test_the_converted_model_has_nemos_loss_and_is_evaluated_and_exported(killed):
    theirs = losses(attempts(killed)[-1], "validation")[12]
    assert converted_loss(killed) == pytest.approx(theirs, abs=1e-4)
    assert outputs(killed, "evaluate")["loss"] == pytest.approx(theirs, abs=0.5)
    assert Path(outputs(killed, "export")["onnx"]).exists()
    assert Path(outputs(killed, "train")["checkpoint"], "context/io.json").exists()


def test_a_pipeline_in_bf16_saves_when_it_is_preempted(python, workdir):
    train = SHRUNKEN | {"python": python, "nodes": 2, "pipeline_parallel": 2, "precision": "bf16"}
    train |= {"model": SMALL | {"architecture": "gpt", "kv_heads": 4, "tie_embeddings": True}}
    train |= {"max_steps": 60, "checkpoint_every": 100}
    preempted = {"faults": [{"kind": "preempted", "at_step": 3}]}
    summary = pipeline(workdir, "gpt", ["train", "convert"], train, preempted)
    first, second = attempts(summary)
    assert 3 <= resumed_at(second) == max(losses(first)) < 60
    assert converted_loss(summary) == pytest.approx(losses(second, "validation")[60], abs=0.01)


def test_the_hyperpod_guides_recipe_builds_at_its_full_size(python):
    job = job_for(
        NO_DATA, engine="nemo2", recipe="llama/180m", nodes=2, overrides={"trainer.accelerator": "cpu"}
    )
    done = subprocess.run(
        [python, Path(__file__).with_name("build_nemo2_recipe.py")],
        input=job.inputs[SETTINGS_FILE],
        env=os.environ | {"PYTHONPATH": str(PROJECT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "class": "Llama3Config8B",
        "shape": [12, 768, 2688, 16, 8, 1024, 500000, 0.023],
        "world_size": 16,
        "context_parallel": 1,
        "async_save": True,
        "misspelt": "train.overrides: NeMo's recipe has no model.config.hiden_dropout.",
    }
