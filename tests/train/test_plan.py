import json

import pytest

from blocks.parsing import parse_settings
from jobs.contract.errors import Mistake
from jobs.contract.train_settings import RECIPES, TrainSettings
from tasks.recipes.files import recipe_names
from tasks.train import estimates
from tasks.train.engines import engine_named
from tasks.train.plan import make_plan
from tasks.train.recipes import resolve_recipe
from tasks.train.stage import train


def planned(gpus=0, **settings):
    plan = make_plan(parse_settings(TrainSettings, settings), gpus)
    engine_named("torch").check(plan)
    return plan


def test_overrides_win_also_when_zero_and_survive_a_round_trip():
    settings = TrainSettings(
        recipe="gpt3/126m", model={"layers": 6, "dropout": 0}, optimizer={"warmup_steps": 0}
    )
    recipe = resolve_recipe(TrainSettings.model_validate_json(settings.model_dump_json()))
    assert (recipe.model.layers, recipe.model.dropout, recipe.optimizer.warmup_steps) == (6, 0, 0)
    assert (recipe.model.hidden, recipe.model.ffn, recipe.optimizer.lr) == (768, 3072, 6e-4)
    assert recipe.split == pytest.approx([0.9999, 8e-5, 2e-5])


def test_the_form_offers_every_recipe():
    assert sorted(RECIPES) == recipe_names()


def test_the_rate_warms_up_and_decays_to_a_tenth():
    optimizer = resolve_recipe(TrainSettings(recipe="gpt3/126m", max_steps=1636)).optimizer
    rates = [optimizer.rate(step) for step in (318, 636, 1136, 1636, 5000)]
    assert rates == pytest.approx([3e-4, 6e-4, 3.3e-4, 6e-5, 6e-5])


def test_a_recipe_and_a_config_can_be_files(tmp_path):
    config = {"model_type": "qwen3", "hidden_size": 48, "num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    own = tmp_path / "own.yaml"
    own.write_text("optimizer: {lr: 6e-4}\nglobal_batch_size: 4\nmicro_batch_size: 1\nmax_steps: 9\n")
    recipe = resolve_recipe(TrainSettings(recipe=str(own), model={"config": str(tmp_path)}))
    assert (recipe.model.config, recipe.model.hidden, recipe.model.layers) == (config, 48, 3)
    assert (recipe.max_steps, recipe.optimizer.lr) == (9, 6e-4)


@pytest.mark.parametrize(
    ("given", "meant"), [(200, 200), ("200", 200), ("30m", "30m"), ("1:00:00", "1:00:00")]
)
def test_checkpoint_every_takes_steps_or_a_duration(given, meant):
    assert planned(checkpoint_every=given).recipe.checkpoint_every == meant


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"recipe": "gpt3/126"}, 'Did you mean "gpt3/126m"'),
        ({"recipe": "missing.yaml"}, "missing.yaml"),
        ({"model": {"layer": 3}}, 'Did you mean "layers"'),
        ({"model": {"layers": 0}}, "model.layers"),
        ({"model": {"heads": 5}}, "must divide train.model.hidden"),
        ({"model": {"kv_heads": 3}}, "must divide train.model.heads"),
        ({"model": {"hidden": 12}}, "rotary"),
        ({"model": {"config": {"hidden_size": 8}}}, "needs a model_type"),
        ({"model": {"config": "nowhere/config.json"}}, "can't read nowhere"),
        ({"model": {"config": {"model_type": "gpt2"}, "layers": 2}}, "layers has no effect"),
        (
            {"model": {"config": {"model_type": "gpt2", "n_positions": 32}, "context": 64}},
            "allows 32 positions",
        ),
        ({"model": {"config": {"model_type": "gpt2"}}, "tensor_parallel": 2}, "needs a train.model.arch"),
        ({"pipeline_parallel": 2}, "belongs to the Megatron engine"),
        ({"tensor_parallel": 4}, "must divide the job's 2 processes"),
        ({"tensor_parallel": 3, "nodes": 3}, "must divide train.model.heads"),
        ({"tensor_parallel": 2, "data_parallel": "hybrid"}, "shards within a node"),
        ({"global_batch_size": 1}, "less than the 2 copies"),
        ({"engine": "megatron", "nodes": 3}, "must be a multiple of the 3 copies"),
        ({"min_nodes": 3}, "more than train.nodes"),
        ({"skip_batches": 3}, "Set train.resume_from"),
        ({"checkpoint_every": 1.5}, "whole number of steps"),
        ({"checkpoint_every": "0s"}, "number of steps"),
        ({"split": "9,1"}, "98,1,1"),
        ({"weights": [0, 0]}, "all 0"),
        ({"gpus": 8, "processes_per_node": 9}, "a node has 8 GPUs"),
        ({"gpus": 8, "recipe": "gpt3/175b"}, "GiB on each of 16 GPUs"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, said):
    with pytest.raises(Mistake, match=said):
        planned(**settings)


@pytest.mark.parametrize(
    ("recipe", "nodes", "layout", "recomputes"),
    [
        ("gpt3/126m", 1, "replicated", False),
        ("gpt3/5b", 4, "hybrid", False),
        ("gpt3/20b", 16, "sharded", False),
        ("gpt3/175b", 16, "sharded", False),
        ("gpt3/175b", 8, "sharded", True),
    ],
)
def test_auto_takes_the_least_sharding_that_fits(recipe, nodes, layout, recomputes):
    plan = planned(gpus=8, recipe=recipe, nodes=nodes)
    assert (plan.settings.data_parallel, plan.settings.activation_checkpointing) == (layout, recomputes)
    assert (plan.settings.precision, plan.settings.compile, plan.world_size) == ("bf16", True, 8 * nodes)
    assert plan.memory.total < 80 * estimates.GIB


def test_too_little_disk_is_refused_before_any_job(mock_run, monkeypatch):
    run = mock_run(stages=["train"], train={"recipe": "gpt3/5b"})
    monkeypatch.setattr(run.files, "free_bytes", lambda path: 100 * estimates.GIB)
    with pytest.raises(Mistake, match=r"5 checkpoints need 27\d.\d GiB"):
        train.admit(run)
