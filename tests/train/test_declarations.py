"""What a setting declares of itself is what a run does with it. No other list has a say."""

import pytest

from jobs.contract.errors import Mistake
from jobs.contract.optimizers import DERIVED, Optimizer
from jobs.contract.recipe import ModelShape
from jobs.contract.roles import Declaration
from jobs.contract.train_settings import TrainSettings
from tasks.lineage.training_state import stored_identity
from tasks.train.plan import make_plan
from tasks.train.resolve import resolve
from tasks.train.stage import train
from tests.train.test_stage import last_task

SCRIPT = {"engine": "script", "script": {"run": ["train.py"]}}


@pytest.mark.parametrize("settings", [TrainSettings, ModelShape, Optimizer])
def test_every_training_setting_declares_itself(settings):
    for name, field in settings.model_fields.items():
        assert any(each is DERIVED or isinstance(each, Declaration) for each in field.metadata), name


@pytest.mark.parametrize("engine", ["megatron", "nemo2", "nemo1"])
@pytest.mark.parametrize(
    ("key", "asked"),
    [
        ("compile", {"compile": True}),
        ("data_parallel", {"data_parallel": "sharded"}),
        ("optimizer.decay_embeddings", {"optimizer": {"decay_embeddings": False}}),
    ],
)
def test_nvidias_engines_refuse_what_they_would_ignore(engine, key, asked):
    with pytest.raises(Mistake, match=f"train.{key} is for the torch engine, and train.engine is {engine}"):
        make_plan(TrainSettings(engine=engine, **asked), gpus_per_node=8)


@pytest.mark.parametrize("engine", ["nemo2", "nemo1"])
@pytest.mark.parametrize(
    ("key", "asked"),
    [
        ("z_loss", {"z_loss": 1e-4}),
        ("context_parallel", {"context_parallel": 2}),
        ("optimizer.name", {"optimizer": {"name": "muon"}}),
        ("optimizer.schedule", {"optimizer": {"schedule": "wsd"}}),
    ],
)
def test_nemo_refuses_what_only_megatron_and_torch_do(engine, key, asked):
    with pytest.raises(Mistake, match=f"train.{key} is for the torch and megatron engines"):
        make_plan(TrainSettings(engine=engine, **asked), gpus_per_node=8)


def test_a_recipes_own_file_is_refused_as_the_run_file_would_be(tmp_path):
    (recipe := tmp_path / "own.yaml").write_text(
        "{global_batch_size: 16, micro_batch_size: 1, max_steps: 9, optimizer: {decay_embeddings: false}}"
    )
    with pytest.raises(Mistake, match=r"train\.optimizer\.decay_embeddings is for the torch engine"):
        make_plan(TrainSettings(engine="megatron", recipe=str(recipe)), gpus_per_node=8)


@pytest.mark.parametrize(
    "chosen", [{}, {"engine": "megatron"}, {"engine": "nemo2", "compile": False}, SCRIPT]
)
def test_a_form_that_spells_out_every_default_asks_for_nothing(chosen):
    sent = TrainSettings(**TrainSettings(**chosen).model_dump(mode="json"))
    assert make_plan(sent, gpus_per_node=8).settings.engine == chosen.get("engine", "torch")


def test_an_unknown_optimizer_is_refused_before_any_job(scripted):
    with pytest.raises(Mistake, match=r'train\.optimizer\.name: "adam" is not one of adamw'):
        train.admit(scripted(optimizer={"name": "adam"}))


def test_each_value_says_where_it_came_from(mock_run, corpus):
    run = mock_run(train={"epochs": 2, "optimizer": {"lr": 0.001}})
    assert resolve(run).origins["max_steps"] == "recipe tiny, until the epochs are counted"
    origins = resolve(run, corpus).origins
    assert (origins["optimizer.lr"], origins["max_steps"]) == ("the run file", "the epochs")
    assert origins["global_batch_size"] == origins["model.context"] == "recipe tiny"


def test_a_begun_run_keeps_its_built_in_recipe_and_a_new_run_gets_the_better_one(
    scripted, corpus, monkeypatch
):
    train(first := scripted(), corpus, None)
    began = last_task(first).recipe.optimizer
    better = stored_identity(first, first.dir).recipes["auto"].model_copy(deep=True)
    better.optimizer.beta2 = 0.5
    monkeypatch.setattr("tasks.recipes.rules.load_recipe", lambda name: better)
    monkeypatch.setattr("tasks.train.resolve.load_recipe", lambda name: better)

    longer = scripted(max_steps=9)
    train.admit(longer)
    assert train(longer, corpus, None).steps == 9
    assert last_task(longer).recipe.optimizer == began
    assert resolve(scripted(name="new")).recipe.optimizer.beta2 == 0.5
