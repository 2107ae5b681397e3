"""Four processes in each layout against one process of plain PyTorch, all in one launch."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import free_port
from tests.train.samples import events_in, make_job

pytestmark = pytest.mark.slow

TOLERANCE = 1e-5
BF16_TOLERANCE = 2e-2
MODELS = {
    "gpt": {"architecture": "gpt", "tie_embeddings": True},
    "llama": {"architecture": "llama", "kv_heads": 2},
    "improved": {"architecture": "gpt_improved"},
    "gemma": {
        "context": 16,
        "config": {
            "model_type": "gemma2",
            "num_hidden_layers": 2,
            "hidden_size": 32,
            "head_dim": 8,
            "intermediate_size": 64,
            "sliding_window": 4,
            "attn_logit_softcapping": None,
        },
    },
}
LAYOUTS = {
    "replicated": {"data_parallel": "replicated"},
    "sharded": {"data_parallel": "sharded", "activation_checkpointing": True},
    "hybrid": {"data_parallel": "hybrid"},
    "tensor": {"data_parallel": "replicated", "tensor_parallel": 2},
    "tensor+sharded": {"data_parallel": "sharded", "tensor_parallel": 2, "activation_checkpointing": True},
    "bf16": {"data_parallel": "hybrid", "precision": "bf16"},
}
CASES = [(model, layout) for model in ("gpt", "llama") for layout in LAYOUTS]
CASES += [("improved", "tensor+sharded"), ("gemma", "sharded")]


def job_for(folder, corpus, model, layout, max_steps=4):
    # Ten sequences divide neither four ranks nor their micro-batches.
    sizes = {"nodes": 2, "processes_per_node": 2, "global_batch_size": 10, "micro_batch_size": 2}
    optimizer = {"warmup_steps": 2, "decay_steps": 6, "lr": 3e-3}
    settings = {"model": MODELS[model], "max_steps": max_steps, "optimizer": optimizer}
    return make_job(folder, corpus, **sizes, **settings, **LAYOUTS[layout])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, corpus, preloaded_python):
    """Each case's job and log."""
    folder = tmp_path_factory.mktemp("layouts")
    jobs = {case: job_for(folder / "-".join(case), corpus, *case) for case in CASES}
    jobs["llama", "before"] = job_for(folder / "moved", corpus, "llama", "tensor+sharded", max_steps=2)
    jobs["llama", "after"] = job_for(folder / "moved", corpus, "llama", "hybrid")
    paths = {case: folder / f"{'-'.join(case)}.json" for case in jobs}
    for case, job in jobs.items():
        paths[case].write_text(job.model_dump_json())
    done = subprocess.run(
        [preloaded_python, "-m", "tests.train.many_jobs", *paths.values()],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PF_MASTER_PORT": str(free_port())},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert "Warning" not in done.stderr
    return {case: (job, paths[case].with_suffix(".log").read_text()) for case, job in jobs.items()}


@pytest.mark.parametrize("case", [*CASES, ("llama", "after")], ids="-".join)
def test_a_layout_matches_one_process(trained, case):
    from tests.train.one_process import plain_losses, reference_error

    job, log = trained[case]
    steps = events_in(log, "step")
    assert [event["step"] for event in steps] == ([3, 4] if case[1] == "after" else [1, 2, 3, 4])
    losses, norms = plain_losses(job)[-len(steps) :].T
    tolerance = BF16_TOLERANCE if case[1] == "bf16" else TOLERANCE
    np.testing.assert_allclose([event["loss"] for event in steps], losses, rtol=0, atol=tolerance)
    np.testing.assert_allclose([event["grad_norm"] for event in steps], norms, rtol=10 * tolerance)
    assert reference_error(f"{job.checkpoints}/step-00000004") < 5 * tolerance


def test_validation_is_the_same_in_every_layout(trained):
    losses = [
        events_in(trained["gpt", name][1], "validation")[0]["loss"] for name in LAYOUTS if name != "bf16"
    ]
    assert np.ptp(losses) < TOLERANCE
