"""The settings that GPUs train with, on CPUs and on each torch of `tests/torches.py`: compiled, in bf16."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import free_port
from tests.torches import PROJECT, TORCHES, python_with
from tests.train.samples import events_in, largest_difference, make_documents, make_job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu-settings")]

STEPS, MICRO_BATCHES, LAYERS = 4, 2, 2
CONFIG = {"num_hidden_layers": LAYERS, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2}
QWEN = {"config": CONFIG | {"model_type": "qwen3"}, "context": 16}
MIXTRAL = {"config": CONFIG | {"model_type": "mixtral", "num_local_experts": 4}, "context": 16}
SPLIT = {"processes_per_node": 2, "tensor_parallel": 2}
CASES = {
    "llama": {"model": {"kv_heads": 2}},
    "gpt, documents": {"model": {"architecture": "gpt", "tie_embeddings": True}, "document_masking": True},
    "gpt_improved, selective": {
        "model": {"architecture": "gpt_improved"},
        "activation_checkpointing": "selective",
        "z_loss": 0.01,
    },
    "FlexAttention": {"model": {"kv_heads": 2, "hidden": 64}, "document_masking": True},
    "LoRA": {"lora": {"rank": 4}, "resume_from": "none"},
    "experts, recomputed": {"model": MIXTRAL, "activation_checkpointing": True},
    "fp8": {"precision": "fp8"},
    "sharded, recomputed": {
        "processes_per_node": 2,
        "data_parallel": "sharded",
        "activation_checkpointing": True,
    },
    "qwen3, context parallel": {
        "processes_per_node": 2,
        "context_parallel": 2,
        "model": {"architecture": "qwen3", "kv_heads": 1, "head_dim": 16},
        "document_masking": True,
    },
    "split llama": SPLIT | {"model": {"kv_heads": 2}},
    "split gpt": SPLIT | {"model": {"architecture": "gpt"}},
    "split qwen, selective": SPLIT | {"model": QWEN, "activation_checkpointing": "selective"},
}
each_case = pytest.mark.parametrize("name", CASES)


def job_for(folder, corpus, name):
    usual = {
        "compile": True,
        "precision": "bf16",
        "max_steps": STEPS,
        "checkpoint_every": 3,
        "save_best": False,
    }
    # Five sequences leave a row of padding in the last micro-batch.
    usual |= {"global_batch_size": 5, "micro_batch_size": 3, "validate_every": 2}
    job = make_job(folder, corpus, **usual | CASES[name], optimizer={"warmup_steps": 1})
    return job.model_copy(update={"name": name})


def run_cases(python, folder, corpus, names):
    """Each case's job and outcome. There is one launch for each number of processes."""
    jobs = {name: job_for(folder / str(number), corpus, name) for number, name in enumerate(names)}
    paths = {name: Path(f"{job.folder}.json") for name, job in jobs.items()}
    for name, job in jobs.items():
        paths[name].write_text(job.model_dump_json())
    packages = os.pathsep.join([str(PROJECT), str(Path(python).parents[1] / "fp8")])
    for processes in {job.settings.processes_per_node for job in jobs.values()}:
        chosen = [paths[name] for name, job in jobs.items() if job.settings.processes_per_node == processes]
        done = subprocess.run(
            [python, "-m", "tests.train.traced_jobs", str(processes), *chosen],
            env=os.environ | {"PF_MASTER_PORT": str(free_port()), "PYTHONPATH": packages},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-5000:]
    return {name: (jobs[name], json.loads(paths[name].with_suffix(".outcome").read_text())) for name in names}


@pytest.fixture(scope="module", params=TORCHES)
def ran(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    outcomes = run_cases(python_with(request.param), folder, make_documents(folder / "corpus"), list(CASES))

    def outcome(name):
        assert "error" not in outcomes[name][1], outcomes[name][1]["error"]
        return outcomes[name]

    return outcome


@each_case
def test_it_learns_as_plain_pytorch_does_in_fp32(ran, name):
    from tests.train.one_process import plain_losses

    job, outcome = ran(name)
    steps, (losses, norms) = events_in(outcome["log"], "step"), plain_losses(job).T
    assert [step["loss"] for step in steps] == pytest.approx(losses, abs=0.06 if name == "fp8" else 0.02)
    assert [step["grad_norm"] for step in steps] == pytest.approx(norms, rel=0.05)


@each_case
def test_it_validates_saves_resumes_bit_for_bit_and_converts(ran, name):
    job, outcome = ran(name)
    unbroken, resumed = (events_in(outcome[log], "validation") for log in ("log", "resumed_log"))
    assert [each["step"] for each in unbroken] == [2, STEPS]
    assert [each["step"] for each in events_in(outcome["resumed_log"], "step")] == [STEPS]
    assert resumed[-1]["loss"] == unbroken[-1]["loss"]
    assert largest_difference(f"{job.checkpoints}/step-{STEPS:08d}", f"{job.folder}/unbroken") == 0
    assert outcome["logit_error"] < 0.02


def test_the_pinned_torch_converts_its_checkpoint_and_trains_on_from_it(ran, engine, tmp_path):
    from tests.train.traced_jobs import converted

    job, _ = ran("split llama")
    shutil.copytree(job.checkpoints, tmp_path / "run/checkpoints")
    same = {"corpus": job.corpus, "model": CASES["split llama"]["model"], "precision": "bf16"}
    as_it_was = engine(**same, max_steps=STEPS)
    assert converted(job.model_copy(update={"folder": str(tmp_path)}), as_it_was).logit_error < 0.02
    further = engine(**same, max_steps=STEPS + 1)
    assert further.checkpoint.recent_losses[:-1] == as_it_was.checkpoint.recent_losses
    assert further.checkpoint.recent_losses[-1] < as_it_was.first_loss - 0.3


@each_case
def test_all_blocks_share_one_graph_that_has_no_break(ran, name):
    _, outcome = ran(name)
    # With LoRA the first block's input needs no gradient, which takes a graph of its own.
    assert (outcome["training"], outcome["validation"]) == (2 if name == "LoRA" else 1, 1)
    assert outcome["breaks"] == []


@pytest.mark.parametrize("name", [name for name in CASES if "experts" not in name])
def test_a_step_waits_for_the_device_once(ran, name):
    assert ran(name)[1]["steps"][1]["syncs"] == 1


@pytest.mark.parametrize("name", [name for name in CASES if "split" in name])
def test_tensor_parallelism_takes_four_all_reduces_a_layer(ran, name):
    job, outcome = ran(name)
    counted = outcome["steps"][1]
    activations = 2 * job.recipe.micro_batch_size * job.recipe.model.context * job.recipe.model.hidden
    # What is left over are the few numbers of the loss, the gradient's norm and Qwen's norms.
    assert counted["collective_bytes"]["tensor all-reduce"] // activations == 4 * LAYERS * MICRO_BATCHES
    assert counted["collectives"]["tensor all-reduce"] <= 4 * LAYERS * MICRO_BATCHES + 3
