"""The plan's figures against the models themselves."""

from unittest.mock import Mock

import pytest

from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.train.plan import make_plan
from tests.train.engines.running import NO_DATA

pytestmark = pytest.mark.slow
MIXTRAL = {"hidden": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab_size": 32000}


def planned(nodes=2, **settings):
    return make_plan(TrainSettings(nodes=nodes, **settings), gpus_per_node=8)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2"},
        {"model_type": "qwen3", "num_hidden_layers": 3, "head_dim": 256, "tie_word_embeddings": True},
        {"model_type": "mixtral"},
        {"model_type": "qwen2_moe", "num_hidden_layers": 4, "mlp_only_layers": [0]},
        {"model_type": "deepseek_v3", "num_hidden_layers": 5},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_count_is_that_of_the_model_on_the_meta_device(config, monkeypatch):
    from jobs.train.model.build import build_on_meta
    from jobs.train.model.parameter_count import take_census

    monkeypatch.setattr("tasks.recipes.shapes._census", lambda text: take_census(config))
    plan = planned(64, model={"config": config}, global_batch_size=512).with_vocabulary(32001)
    model = build_on_meta(plan.recipe.model, 32001, 0)
    assert plan.size.parameters.total == sum(each.numel() for each in model.parameters())
    assert (plan.size.parameters.idle > 0) == (config["model_type"] not in ("gpt2", "qwen3"))


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"config": {"model_type": "mixtral", "vocab_size": 32000}}},
        {
            "model": MIXTRAL,
            "engine": "megatron",
            "overrides": {"num-experts": 8, "expert-model-parallel-size": 8},
        },
        {
            "model": MIXTRAL,
            "engine": "nemo1",
            "overrides": {"model.num_moe_experts": 8},
            "pipeline_parallel": 8,
        },
    ],
    ids=["config", "megatron", "nemo1"],
)
def test_mixtral_has_its_published_sizes(settings):
    _, counted, exact = planned(8, recipe="llama3/8b", **settings).size
    assert (counted.total, counted.total - counted.idle, exact) == (46_702_792_704, 12_879_925_248, True)


def test_a_config_that_cannot_be_built_here_is_planned_roughly():
    assert not planned(model={"config": {"model_type": "from-next-year"}}).size.exact


def test_mfu_counts_no_arithmetic_for_an_embedding():
    for recipe, tables in {"llama/180m": 50304 * 768, "gpt3/126m": 2048 * 768}.items():
        shape, counted, _ = size = planned(recipe=recipe).size
        assert size.flops_per_token == 6 * (counted.total - tables) + 12 * 12 * 768 * shape.context


def test_context_parallelism_divides_the_copies_and_the_activations():
    llama_405b = {"layers": 126, "hidden": 16384, "heads": 128, "kv_heads": 8, "ffn": 53248}
    layout = {"engine": "nemo1", "recipe": "llama3/8b", "model": llama_405b, "tensor_parallel": 8}
    layout |= {"pipeline_parallel": 9, "global_batch_size": 252, "activation_checkpointing": False}
    plan = planned(72, **layout, overrides={"model.context_parallel_size": 2})
    assert plan.data_parallel_size == 4
    assert plan.memory.activations == planned(36, **layout).memory.activations / 2


def test_the_torch_engine_drops_megatrons_tensor_parallelism_where_sharding_fits():
    assert planned(recipe="gpt3/7b_improved").recipe.tensor_parallel == 1
    assert planned(recipe="gpt3/7b_improved", tensor_parallel=2).recipe.tensor_parallel == 2
    assert planned(recipe="gpt3/7b_improved", engine="megatron").recipe.tensor_parallel == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "gpt3/5b", "model": {"layers": 4, "dropout": 0}, "data_parallel": "replicated"},
        {"recipe": "gpt3/7b_improved", "model": {"layers": 6}, "data_parallel": "hybrid"},
        {"recipe": "llama3/8b", "model": {"layers": 6}, "data_parallel": "sharded"},
        {
            "recipe": "llama3/8b",
            "model": {"layers": 6},
            "data_parallel": "sharded",
            "activation_checkpointing": True,
        },
        {"recipe": "qwen3/4b", "model": {"layers": 4}, "optimizer": {"name": "muon"}},
    ],
    ids=["replicated", "hybrid", "sharded", "recomputed", "muon"],
)
def test_the_memory_estimate_is_within_15_percent_of_fake_tensors(settings):
    from benchmarks.fake_memory import peak_bytes

    plan = planned(compile=False, **settings)
    job = TrainJob(folder="", settings=plan.settings, recipe=plan.recipe, corpus=NO_DATA)
    assert plan.memory.state + plan.memory.activations == pytest.approx(peak_bytes(job, 16), rel=0.15)


def test_8b_at_128k_tokens_fits_one_node_with_context_parallelism_as_the_plan_says():
    from benchmarks.fake_memory import peak_bytes

    plan = planned(1, recipe="llama3/8b", model={"context": 131072}, context_parallel=8, compile=False)
    peak = peak_bytes(TrainJob(folder="", settings=plan.settings, recipe=plan.recipe, corpus=NO_DATA), 8)
    assert peak < 75 * 2**30
    assert plan.memory.state + plan.memory.activations == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize("recomputing", [False, "selective"])
def test_a_compiled_block_keeps_what_the_estimate_says_and_no_joined_weights(recomputing):
    import torch

    from benchmarks.counting import counting
    from jobs.train.model.block_transforms import transform_block
    from jobs.train.model.build import blocks_of, build_on_meta
    from tasks.train.estimates import activation_bytes

    shape = {"layers": 1, "hidden": 256, "heads": 4, "kv_heads": 2, "ffn": 896, "context": 64}
    plan = planned(model=shape | {"layers": 1000}, global_batch_size=16, activation_checkpointing=recomputing)
    model = (
        build_on_meta(plan.recipe.model.model_copy(update=shape), 128, 0).to_empty(device="cpu").bfloat16()
    )
    [block] = blocks_of(model).values()
    hidden = torch.zeros(1, 64, 256, dtype=torch.bfloat16, requires_grad=True)
    rotation = model.model.rotary_emb(hidden, torch.arange(64)[None])
    own, kept = {each.untyped_storage().data_ptr() for each in (*block.parameters(), *rotation)}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    job = TrainJob(folder="", settings=plan.settings, recipe=plan.recipe, corpus=NO_DATA)
    with counting(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        transform_block(block, job, Mock(size=lambda: 1))
        block(hidden, position_embeddings=rotation)
    estimate = activation_bytes(plan.recipe.model, plan.settings, 1, tokens=64) / 1000
    assert estimate == pytest.approx(sum(size for place, size in kept.items() if place not in own), rel=0.1)
