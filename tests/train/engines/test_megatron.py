"""The real megatron-core, on CPUs under the shim, through the pipeline."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from blocks.job import SETTINGS_FILE
from blocks.mock.settings import MockSettings
from flows.planning import tune_run
from tasks.recipes.files import recipe_names
from tasks.settings import RunSettings
from tests.conftest import unavailable
from tests.preloaded.interpreter import preloaded
from tests.train.engines.running import (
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
from tests.train.fine_tuning.samples import publish

pytestmark = [pytest.mark.slow, pytest.mark.megatron]
# Nodes of 8 GPUs, and the copies of the model that fit on them.
FULL_SIZES = {
    "tiny": (1, 8),
    "gpt3/126m": (2, 16),
    "gpt3/5b": (16, 128),
    "gpt3/7b_improved": (8, 16),
    "gpt3/20b": (64, 256),
    "gpt3/175b": (128, 32),
    "llama/180m": (2, 16),
    "llama3/8b": (16, 128),
    "llama3/70b": (32, 16),
    "qwen3/0.6b": (2, 16),
    "qwen3/1.7b": (2, 16),
    "qwen3/4b": (4, 16),
    "qwen3/8b": (8, 16),
    "qwen3/30b-a3b": (8, 64),
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if not (PROJECT / ".tools/megatron/installed").exists():
        unavailable("Megatron's venv is missing: run .ci/install-megatron")
    shimmed = shimmed_python("megatron", tmp_path_factory.mktemp("megatron"))
    with preloaded(shimmed, ["megatron.training"]) as python:
        yield python


@pytest.fixture(scope="module")
def run(python, preloaded_python, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs")

    def trained(name, stages, cluster=None, **train):
        # Large first weights, so that a tensor in the wrong place shows after a few steps.
        if "init_from" not in train:
            train["model"] = SMALL | {"init_std": 0.1} | train.get("model", {})
        usual = {
            "engine": "megatron",
            "python": python,
            "nodes": 1,
            "global_batch_size": 8,
            "micro_batch_size": 4,
        }
        cluster = {"python": preloaded_python} | (cluster or {})
        return pipeline(workdir, name, stages, usual | train, cluster, data={"source": "sample"})

    return trained


LLAMA = {
    "model": {"kv_heads": 2, "tie_embeddings": False},
    "global_batch_size": 8,
    "micro_batch_size": 4,
    "checkpoint_every": 4,
    "optimizer": {"warmup_steps": 2, "lr": 6e-3},
}


@pytest.fixture(scope="module")
def tensor_parallel(run):
    killed = {"env": {"SHIM_KILL_WHILE_SAVING": "8"}}
    stages = ["train", "convert", "evaluate", "export"]
    return run("llama", stages, killed, processes_per_node=2, tensor_parallel=2, max_steps=12, **LLAMA)


def test_a_kill_during_a_save_resumes_from_the_save_before_and_repeats_the_same_steps(tensor_parallel):
    first, second = attempts(tensor_parallel)
    assert (resumed_at(second), tensor_parallel["stages"]["train"]["attempts"]) == (4, 1)
    assert [losses(second)[step] for step in (5, 6, 7, 8)] == [losses(first)[step] for step in (5, 6, 7, 8)]
    assert losses(second)[12] < losses(first)[1] - 0.3
    kept = Path(tensor_parallel["run_dir"], "checkpoints").iterdir()
    assert sorted(path.name for path in kept) == [f"step-{step:08d}" for step in (4, 8, 12)]


def test_the_converted_model_has_megatrons_loss_and_is_evaluated_and_exported(tensor_parallel):
    theirs = losses(attempts(tensor_parallel)[-1], "validation")[12]
    assert converted_loss(tensor_parallel) == pytest.approx(theirs, abs=1e-4)
    assert outputs(tensor_parallel, "evaluate")["loss"] == pytest.approx(theirs, abs=0.5)
    assert Path(outputs(tensor_parallel, "export")["onnx"]).exists()


def test_a_fork_goes_on_in_another_layout_and_at_another_rate(run, tensor_parallel):
    # Another learning rate, too near the first to move the losses.
    settings = LLAMA | {"optimizer": {"warmup_steps": 2, "lr": 5.9999e-3}}
    fork = run("fork", ["train"], nodes=2, max_steps=12, resume_from="llama@8", **settings)
    (events,) = attempts(fork)
    original = losses(attempts(tensor_parallel)[-1])
    assert losses(events) == pytest.approx({step: original[step] for step in (9, 10, 11, 12)}, abs=1e-3)


def test_a_pipeline_across_two_nodes_saves_when_it_is_preempted(run):
    preempted = {"faults": [{"kind": "preempted", "at_step": 3}]}
    model = {"architecture": "gpt", "dropout": 0.1}
    summary = run(
        "gpt",
        ["train", "convert"],
        preempted,
        nodes=2,
        pipeline_parallel=2,
        max_steps=60,
        checkpoint_every=100,
        model=model,
    )
    first, second = attempts(summary)
    assert 3 <= resumed_at(second) == max(losses(first)) < 60
    assert converted_loss(summary) == pytest.approx(losses(second, "validation")[60], abs=1e-4)


def test_a_model_trained_in_bf16_converts(run):
    summary = run(
        "improved",
        ["train", "convert"],
        precision="bf16",
        max_steps=4,
        model={"architecture": "gpt_improved"},
    )
    assert converted_loss(summary) == pytest.approx(losses(attempts(summary)[0], "validation")[4], abs=0.01)


@pytest.fixture(scope="module")
def experts(run):
    model = {"architecture": "qwen3", "kv_heads": 2, "head_dim": 32, "experts": 4, "ffn": 32}
    settings = LLAMA | {"model": model, "max_steps": 12, "processes_per_node": 2, "expert_parallel": 2}
    killed = {"env": {"SHIM_KILL_WHILE_SAVING": "8"}}
    return run("experts", ["train", "convert"], killed, **settings)


def test_parallel_experts_survive_a_kill_and_convert_to_a_model_with_megatrons_loss(experts):
    first, second = attempts(experts)
    assert resumed_at(second) == 4
    assert [losses(second)[step] for step in (5, 6, 7, 8)] == [losses(first)[step] for step in (5, 6, 7, 8)]
    assert converted_loss(experts) == pytest.approx(losses(second, "validation")[12], abs=1e-4)
    config = json.loads(Path(outputs(experts, "convert")["model_dir"], "config.json").read_text())
    assert config["architectures"] == ["Qwen3MoeForCausalLM"]


def from_a_folder(run, name, folder, **train):
    """Each step's loss and gradient norm."""
    usual = {"init_from": folder, "model": {"context": 32}, "max_steps": 4, "validation_batches": 1}
    usual["optimizer"] = {"lr": 3e-3, "warmup_steps": 1, "schedule": "wsd", "cooldown_steps": 2}
    usual["optimizer"] |= train.pop("optimizer", {})
    [events] = attempts(run(name, ["train"], **usual | train))
    return [
        number for each in events if each["kind"] == "step" for number in (each["loss"], each["grad_norm"])
    ]


def test_from_a_published_qwen3_it_learns_as_the_torch_engine_does(run, tmp_path):
    base = publish(tmp_path / "base", "qwen3", head_dim=32, max_position_embeddings=8)
    options = {"z_loss": 0.01, "document_masking": True, "model": {"context": 32, "yarn_factor": 4}}
    ours = from_a_folder(run, "qwen", base, processes_per_node=2, tensor_parallel=2, **options)
    theirs = from_a_folder(run, "qwen-torch", base, engine="torch", python="", **options)
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_from_published_experts_with_muon_it_learns_about_as_the_torch_engine_does(run, experts):
    base, options = outputs(experts, "convert")["model_dir"], {"optimizer": {"name": "muon"}, "aux_loss": 0}
    ours = from_a_folder(run, "tuned", base, processes_per_node=2, expert_parallel=2, **options)
    theirs = from_a_folder(run, "tuned-torch", base, engine="torch", python="", **options)
    assert ours[:2] == pytest.approx(theirs[:2], rel=1e-4)
    # Its Newton-Schulz iteration has other coefficients, and takes a gate and its partner as one matrix.
    assert ours[::2] == pytest.approx(theirs[::2], abs=0.02)


def test_muon_in_bf16_is_sharded_and_resumes_after_a_kill(run):
    settings = LLAMA | {"optimizer": {"name": "muon", "warmup_steps": 2}, "precision": "bf16", "max_steps": 8}
    killed = {"env": {"SHIM_KILL_WHILE_SAVING": "8"}}
    summary = run("muon", ["train", "convert"], killed, processes_per_node=2, **settings)
    first, second = attempts(summary)
    assert losses(second) == {step: losses(first)[step] for step in (5, 6, 7, 8)}
    assert losses(second)[8] < losses(first)[1] - 0.2
    assert converted_loss(summary) == pytest.approx(losses(second, "validation")[8], abs=0.01)


def test_megatrons_own_checks_accept_every_recipe_at_its_full_size(python):
    def case(nodes, **train):
        job = job_for(engine="megatron", nodes=nodes, **train)
        return 8 * nodes, json.loads(job.inputs[SETTINGS_FILE])["flags"]

    # The first has no model, and the second is for the torch engine.
    assert sorted([*FULL_SIZES, "finetune", "olmo3/7b"]) == recipe_names()
    cases = {name: case(nodes, recipe=name) for name, (nodes, _) in FULL_SIZES.items()}
    tuned = {"num-layers-per-virtual-pipeline-stage": 1, "recompute-granularity": "selective"}
    cases["tuned"] = case(128, recipe="gpt3/175b", activation_checkpointing=False, overrides=tuned)
    cases["misspelt"] = case(1, overrides={"recompute-granularty": "full"})
    cases["wrong"] = case(1, overrides={"recompute-granularity": "some"})
    argv = [python, "-m", "tests.train.engines.check_megatron_flags"]
    env = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    done = subprocess.run(argv, input=json.dumps(cases), cwd=PROJECT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    verdicts = json.loads(done.stdout.splitlines()[-1])
    assert 'Did you mean "recompute-granularity"?' in verdicts.pop("misspelt")[1]
    assert "invalid choice: 'some'" in verdicts.pop("wrong")[1]
    assert verdicts.pop("tuned") == ["data parallel 32"] * 2
    # With Transformer Engine's flags, and without.
    assert verdicts == {name: [f"data parallel {copies}"] * 2 for name, (_, copies) in FULL_SIZES.items()}


@pytest.mark.thorough
def test_tune_times_its_layouts(python, preloaded_python, tmp_path):
    train = {"engine": "megatron", "python": python, "nodes": 2, "global_batch_size": 8, "model": SMALL}
    settings = RunSettings(data={"source": "synthetic"}, train=train)
    found = tune_run(settings, MockSettings(workdir=str(tmp_path), python=preloaded_python), trials=2)
    assert [each["status"] for each in found["trials"]] == ["done", "done"]
    assert found["best"].keys() >= {"pipeline_parallel", "expert_parallel"}
