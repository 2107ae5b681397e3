"""The config that NeMo 1 is given, against what NVIDIA's launcher resolves."""

import pytest
import yaml

from tasks.train.engines.shared import flatten
from tests.train.engines.running import NO_DATA, PILE, job_for, launcher_resolved, nemo1_config

OUR_PATHS = {"model.tokenizer.vocab_file", "model.tokenizer.merge_file", "model.data.index_mapping_dir"}
FSDP_IS_OFF = {
    "model.fsdp_sharding_strategy",
    "model.fsdp_grad_reduce_dtype",
    "model.fsdp_sharded_checkpoint",
}
# Each differs on purpose, for the reason above it.
DELIBERATE = {
    "train-gpt3-20b": {
        *OUR_PATHS,
        *FSDP_IS_OFF,
        # The job keeps the time.
        "trainer.max_time",
        # Shards are weighted by their size.
        "model.data.data_prefix",
        # Profiling is off.
        "model.nsys_profile",
        # Tuning for one kind of GPU and network, which is for overrides. Overlap also needs MPI.
        "model.ub_tp_comm_overlap",
        "model.ub_tp_comm_overlap_cfg",
        "model.gc_interval",
        # Only Apex's optimizer reads these.
        "model.optim.bucket_cap_mb",
        "model.optim.contiguous_grad_buffer",
        "model.optim.contiguous_param_buffer",
    },
    "train-gpt3-7b-improved-mock-data": {
        *OUR_PATHS,
        *FSDP_IS_OFF,
        # The job keeps the time.
        "trainer.max_time",
        # Mock data reads no files.
        "model.data.data_prefix",
        # The launcher spells out NeMo's defaults.
        "model.attention_type",
        "model.do_layer_norm_weight_decay",
        "model.ffn_dropout",
        "model.headscale",
        "model.normalize_attention_scores",
        "model.openai_gelu",
        "model.transformer_block_type",
        "model.use_scaled_init_method",
        # layernorm1p implies it.
        "model.layernorm_zero_centered_gamma",
        # We overlap for every model, and the launcher only for some.
        "model.optim.overlap_grad_sync",
        "model.optim.overlap_param_sync",
    },
}
RUNS = {
    "train-gpt3-20b": {
        "recipe": "gpt3/20b",
        "nodes": 64,
        "optimizer": {"decay_steps": 62500},
        "activation_checkpointing": False,
    },
    "train-gpt3-7b-improved-mock-data": {
        "corpus": NO_DATA,
        "recipe": "gpt3/7b_improved",
        "nodes": 4,
        "max_steps": 2000,
        "validate_every": 240,
        "sequence_parallel": False,
    },
}


@pytest.mark.parametrize("name", RUNS)
def test_a_recipe_agrees_with_the_launcher_key_by_key(name):
    theirs = flatten(yaml.safe_load(launcher_resolved(name).read_text()))
    ours = nemo1_config(job_for(engine="nemo1", validation_batches=50, **RUNS[name]))
    keys = [key for key in theirs | ours if key.startswith(("model.", "trainer."))]
    sections = ("model.nsys_profile", "model.ub_tp_comm_overlap_cfg")
    differing = {
        next((section for section in sections if key.startswith(section)), key)
        for key in keys
        if ours.get(key, "absent") != theirs.get(key, "absent")
    }
    assert differing == DELIBERATE[name]


def test_the_data_the_curve_and_the_layout_are_spelt_as_nemo_reads_them():
    two = PILE.model_copy(update={"prefixes": ["/a", "/b"], "shard_tokens": [30, 10], "vocab_size": 32000})
    job = job_for(two, engine="nemo1", recipe="llama3/8b", nodes=4, tensor_parallel=2, precision="fp8",
                  max_steps=5000, optimizer={"decay_steps": 9000}, checkpoint_every=300)  # fmt: skip
    expected = {
        "model.data.data_prefix": [0.75, "/a", 0.25, "/b"],
        "model.data.splits_string": "99990,8,2",
        "model.tokenizer.library": "huggingface",
        "model.optim.sched.max_steps": 9000,
        "model.optim.sched.constant_steps": 0,
        "model.num_query_groups": 8,
        "model.rotary_base": 500000,
        "model.fp8": True,
        "exp_manager.checkpoint_callback_params.every_n_train_steps": 300,
    }
    assert {key: nemo1_config(job)[key] for key in expected} == expected
    assert (job.tasks_per_node, job.mpi, job.env) == (8, False, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


def test_overrides_may_be_nested_or_dotted_and_may_remove_a_key():
    overrides = {
        "model": {"ub_tp_comm_overlap": True},
        "model.optim.name": "fused_adam",
        "~model.sharp": True,
    }
    job = job_for(engine="nemo1", recipe="gpt3/5b", nodes=16, overrides=overrides)
    config = nemo1_config(job)
    assert (config["model.optim.name"], "model.sharp" in config, job.mpi) == ("fused_adam", False, True)
