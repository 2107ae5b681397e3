"""Four processes in each layout against one process of plain PyTorch, all in one launch."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from jobs.train.checkpoints import store
from tests.conftest import free_port
from tests.train.samples import events_in, largest_difference, make_documents, make_job, stored_tensors

pytestmark = pytest.mark.slow

TOLERANCE = 1e-5
BF16_TOLERANCE = 2e-2
MUON_TOLERANCE = 5e-4
"""Newton-Schulz rounds to bf16, so a gradient's last bit can change an update's third digit."""
MODELS = {
    "gpt": {"architecture": "gpt", "tie_embeddings": True},
    "llama": {"architecture": "llama", "kv_heads": 2},
    "improved": {"architecture": "gpt_improved"},
    "qwen3": {"architecture": "qwen3", "kv_heads": 2, "head_dim": 16},
    "olmo3": {"architecture": "olmo3", "layers": 4, "sliding_window": 4},
    "experts": {"architecture": "qwen3", "experts": 3, "ffn": 16},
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
    "context 2": {"data_parallel": "hybrid", "context_parallel": 2},
    "context 4": {"data_parallel": "sharded", "context_parallel": 4, "activation_checkpointing": True},
    "context+tensor": {"data_parallel": "sharded", "context_parallel": 2, "tensor_parallel": 2},
}
WHOLE_SEQUENCES = [name for name in LAYOUTS if "context" not in name]
CASES = [(model, layout) for model in ("gpt", "llama") for layout in WHOLE_SEQUENCES]
CASES += [("improved", "tensor+sharded"), ("gemma", "sharded"), ("experts", "context 2", "documents")]
CASES += [("llama", "context 4"), ("improved", "context 2"), ("olmo3", "context 4", "documents")]
CASES += [
    ("qwen3", layout, "documents") for layout in ("sharded", "context 2", "context 4", "context+tensor")
]
CASES += [("qwen3", layout, "muon") for layout in LAYOUTS if layout not in ("bf16", "context 4")]
CASES += [("gpt", "tensor+sharded", "muon")]
EXPERTS_IN = ("replicated", "sharded")
AFTER_A_MOVE = [("llama", "after"), ("qwen3", "after", "muon")]


def job_for(folder, corpus, model, layout, option="", max_steps=4):
    # Ten sequences divide neither four ranks nor their micro-batches.
    sizes = {"nodes": 2, "processes_per_node": 2, "global_batch_size": 10, "micro_batch_size": 2}
    optimizer = {
        "warmup_steps": 2,
        "decay_steps": 6,
        "lr": 3e-3,
        "name": "muon" if option == "muon" else "adamw",
    }
    settings = {"model": MODELS[model], "max_steps": max_steps, "optimizer": optimizer, "aux_loss": 0}
    settings |= {"document_masking": True, "z_loss": 0.01} if option == "documents" else {}
    return make_job(folder, corpus, **sizes, **settings, **LAYOUTS[layout])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, corpus, preloaded_python):
    """Each case's job and log."""
    folder = tmp_path_factory.mktemp("layouts")
    documents, experts = (
        make_documents(folder / "documents"),
        [("experts", each, "muon") for each in EXPERTS_IN],
    )
    jobs = {
        case: job_for(folder / "-".join(case), documents if "documents" in case else corpus, *case)
        for case in CASES + experts
    }
    jobs["llama", "before"] = job_for(folder / "moved", corpus, "llama", "tensor+sharded", max_steps=2)
    jobs["llama", "after"] = job_for(folder / "moved", corpus, "llama", "hybrid")
    for name, layout, steps in [("before", "tensor+sharded", 2), ("after", "hybrid", 4)]:
        jobs["qwen3", name, "muon"] = job_for(folder / "muon-moved", corpus, "qwen3", layout, "muon", steps)
    for steps in (2, 4):
        jobs["resumed", str(steps)] = job_for(
            folder / "muon-resumed", corpus, "qwen3", "hybrid", "muon", steps
        )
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


@pytest.mark.parametrize("case", CASES + AFTER_A_MOVE, ids="-".join)
def test_a_layout_matches_one_process(trained, case):
    from tests.train.one_process import plain_losses, reference_error

    job, log = trained[case]
    steps = events_in(log, "step")
    assert [event["step"] for event in steps] == ([3, 4] if case[1] == "after" else [1, 2, 3, 4])
    losses, norms = plain_losses(job)[-len(steps) :].T
    tolerance = BF16_TOLERANCE if "bf16" in case else MUON_TOLERANCE if "muon" in case else TOLERANCE
    np.testing.assert_allclose([event["loss"] for event in steps], losses, rtol=0, atol=tolerance)
    np.testing.assert_allclose([event["grad_norm"] for event in steps], norms, rtol=10 * tolerance)
    assert reference_error(f"{job.checkpoints}/step-00000004") < 5 * tolerance


def test_validation_is_the_same_in_every_layout(trained):
    losses = [
        events_in(trained["gpt", name][1], "validation")[0]["loss"]
        for name in WHOLE_SEQUENCES
        if name != "bf16"
    ]
    assert np.ptp(losses) < TOLERANCE


@pytest.mark.parametrize("layout", ["context 2", "context 4", "context+tensor"])
def test_split_sequences_give_the_gradients_and_the_validation_of_whole_ones(trained, layout):
    whole, split = (trained["qwen3", each, "documents"][0] for each in ("sharded", layout))
    # AdamW's first moment is a weighted sum of the gradients.
    ours, theirs = (stored_tensors(f"{job.checkpoints}/step-00000004") for job in (split, whole))
    moments = [name for name in ours if "exp_avg" in name and "exp_avg_sq" not in name]
    assert moments
    for name in moments:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-6, err_msg=name)
    ours, theirs = (store.kept(job.checkpoints)[-1] for job in (split, whole))
    assert ours.validation_loss == pytest.approx(theirs.validation_loss, abs=TOLERANCE)
    assert ours.validation_by_position == pytest.approx(theirs.validation_by_position, abs=TOLERANCE)


def test_muon_resumes_bit_for_bit(trained):
    jobs = (trained[case][0] for case in [("resumed", "4"), ("qwen3", "hybrid", "muon")])
    assert [event["step"] for event in events_in(trained["resumed", "4"][1], "step")] == [3, 4]
    assert largest_difference(*(f"{job.checkpoints}/step-00000004" for job in jobs)) == 0


def test_muon_gives_experts_the_same_losses_whether_or_not_they_are_sharded(trained):
    whole, sharded = (
        [e["loss"] for e in events_in(trained["experts", each, "muon"][1], "step")] for each in EXPERTS_IN
    )
    assert sharded == pytest.approx(whole, abs=MUON_TOLERANCE)
