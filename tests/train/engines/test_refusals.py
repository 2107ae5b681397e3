"""What NVIDIA's engines can't do is refused before any job."""

import pytest

from blocks.slurm.settings import SlurmSettings
from flows.pipeline import check_offline
from jobs.contract.errors import Mistake
from tasks.settings import RunSettings

CLUSTER = SlurmSettings(workdir="/fsx/runs", gpus_per_node=8)
TO_TRAIN = ["download", "tokenize", "train"]


def check(engine, stages=TO_TRAIN, cluster=CLUSTER, **train):
    train = {"engine": engine, "recipe": "gpt3/126m", **train}
    settings = RunSettings(stages=stages, data={"source": "pile"}, train=train)
    check_offline(settings, cluster)


@pytest.mark.parametrize(
    ("engine", "train", "message"),
    [
        ("megatron", {"overrides": {"--num_layers": 3}}, "can't change num-layers. Set train.model"),
        ("megatron", {"overrides": {"save": "/elsewhere"}}, "Resuming or the data depend on it"),
        ("megatron", {"overrides": {"context-parallel-size": 3}}, "context parallel size of 3"),
        ("megatron", {"overrides": {"context-parallel-size": "two"}}, "must be a whole number"),
        ("megatron", {"model": {"config": {"model_type": "qwen3"}}}, "lacks num_hidden_layers"),
        ("megatron", {"model": {"config": {"model_type": "gemma2"}}}, "doesn't take gemma2 models"),
        ("megatron", {"recipe": "olmo3/7b"}, "can't train olmo3/7b"),
        ("megatron", {"expert_parallel": 2}, "needs a model with experts"),
        (
            "megatron",
            {"recipe": "qwen3/30b-a3b", "expert_parallel": 3, "nodes": 8},
            "must divide both the 128 experts",
        ),
        ("megatron", {"recipe": "qwen3/0.6b", "context_parallel": 2}, "either document masking or context"),
        ("nemo2", {"model": {"architecture": "qwen3"}}, "doesn't take the qwen3 architecture"),
        ("torch", {"recipe": "qwen3/30b-a3b", "expert_parallel": 8}, "is for train.engine: megatron"),
        ("torch", {"context_parallel": 2}, "and not gpt_bigcode"),
        ("torch", {"recipe": "tiny", "context_parallel": 8}, "must divide the model's . heads"),
        ("nemo2", {"overrides": {"data": {"seq_length": 8192}}}, "can't change data.seq_length"),
        ("nemo2", {"overrides": {"trainer.max_steps": 5}}, "Set train.max_steps"),
        ("nemo1", {"overrides": {"~model.optim": True}}, "can't change ~model.optim"),
        ("nemo1", {"overrides": {"model": {"hidden_size": 64}}}, "Set train.model.hidden"),
        ("nemo1", {"checkpoint_every": "10m"}, "saves by steps"),
        ("nemo1", {"split": "1,0,0"}, "Give each a share"),
        ("nemo1", {"precision": "fp32"}, "bf16 or fp8"),
    ],
)
def test_settings(engine, train, message):
    with pytest.raises(Mistake, match=message):
        check(engine, **train)


@pytest.mark.parametrize("engine", ["megatron", "nemo2", "nemo1"])
def test_a_cluster_without_gpus(engine):
    check(engine)
    with pytest.raises(Mistake, match="needs GPUs"):
        check(engine, cluster=SlurmSettings(workdir="/fsx/runs"))


@pytest.mark.parametrize("stages", [[*TO_TRAIN, "convert", "evaluate"], ["export"]])
def test_stages_that_nemo1_cannot_feed(stages):
    check("nemo1", [*TO_TRAIN, "convert"])
    with pytest.raises(Mistake, match=f"nemo1.*{stages[-1]}|{stages[-1]}.*nemo1"):
        check("nemo1", stages)


@pytest.mark.parametrize(
    ("engine", "key"), [("megatron", "qk-layernorm"), ("nemo2", "model.config.qk_layernorm")]
)
def test_a_model_that_could_not_be_converted(engine, key):
    check(engine, overrides={key: True})
    with pytest.raises(Mistake, match="can't be converted"):
        check(engine, [*TO_TRAIN, "convert"], overrides={key: True})
