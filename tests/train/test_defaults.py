"""What a run leaves out suits its model, and a slip is refused before any job."""

import json

import pytest

from blocks.mock.settings import MockSettings
from blocks.slurm.settings import SlurmSettings
from flows.pipeline import check_offline, show_pipeline
from jobs.contract.errors import Mistake
from jobs.contract.pace import snapshots_fit
from jobs.contract.train_settings import TrainSettings
from jobs.train.host_memory import job_memory
from tasks.recipes.files import recipe_names
from tasks.reporting.report import Display, displaying
from tasks.settings import RunSettings
from tasks.train.plan import make_plan
from tasks.train.resolve import resolve
from tasks.train.stage import train
from tests.train.test_stage import last_task

GPUS = SlurmSettings(workdir="/fsx/runs", gpus_per_node=8, python="python3", ssh={"host": "login"})
QWEN_32B = {
    "model_type": "qwen3",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def plan_of(source="pile", cluster=GPUS, **settings):
    data = {"source": source} if source else {}
    stages = ["download", "tokenize", "train"]
    return show_pipeline(RunSettings(stages=stages, data=data, train=settings), cluster)["plan"]


@pytest.fixture
def census_here(monkeypatch):
    """Counts configs in this process, which saves an import of torch for each."""
    from jobs.train.model.parameter_count import take_census

    monkeypatch.setattr("tasks.recipes.shapes._census", lambda text: take_census(json.loads(text)))


@pytest.mark.slow
def test_a_30b_config_gets_olmos_rule_and_not_the_demos_values():
    plan = plan_of(model={"config": QWEN_32B}, nodes=16)
    assert plan["parameters"] == pytest.approx(31.72e9, rel=1e-3)
    size = 31.2e9
    assert plan["lr"] == pytest.approx(0.0047 / 2 * (size / 108e6) ** (-1 / 3), rel=0.03)
    assert plan["global_batch_size"] * plan["context"] == pytest.approx(
        2048 * 160 * (size / 108e6) ** (2 / 3), rel=0.42
    )
    assert plan["tokens"] == pytest.approx(20 * size, rel=0.01)
    assert plan["warmup_steps"] == pytest.approx(plan["steps"] / 20, abs=1)
    assert {plan[key] for key in ("checkpoint_every", "hang_timeout", "snapshot_every")} == {"auto"}
    assert plan["origins"]["lr"] == "the rule for the model's size"


def test_a_shape_alone_gets_the_rule_and_usual_proportions(mock_run):
    recipe = resolve(mock_run(train={"model": {"layers": 12, "hidden": 768}})).recipe
    model = recipe.model
    assert (model.heads, model.ffn, model.context, model.init_std) == (12, 2048, 2048, 0.02)
    assert (recipe.optimizer.lr, recipe.global_batch_size, recipe.optimizer.schedule) == (2.5e-3, 128, "wsd")


@pytest.mark.parametrize("engine", ["torch", "megatron"])
def test_the_rules_batch_divides_among_the_gpus(engine):
    plan = plan_of(model={"layers": 12, "hidden": 768}, nodes=3, engine=engine)
    assert plan["global_batch_size"] == 144


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 2e-5),
        ({"lora": {"rank": 8}}, 2e-4),
        ({"lora": {"rank": 8}, "recipe": "finetune"}, 2e-4),
        ({"lora": {"rank": 8}, "optimizer": {"lr": 3e-5}}, 3e-5),
    ],
)
def test_a_published_model_gets_fine_tunings_rate(settings, rate):
    assert plan_of(init_from="HuggingFaceTB/SmolLM2-135M", **settings)["lr"] == rate


@pytest.mark.parametrize(
    ("written", "tokens"), [("20B", 20e9), ("1.5T", 1.5e12), ("500m", 5e8), ("2e10", 2e10), (2e10, 2e10)]
)
def test_a_length_in_tokens_is_rounded_up_to_whole_steps(written, tokens):
    plan = plan_of(recipe="qwen3/0.6b", max_tokens=written)
    assert 0 <= plan["tokens"] - tokens < plan["global_batch_size"] * plan["context"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"max_tokens": 20}, "Give it with its unit"),
        ({"max_tokens": "1B", "max_steps": 5}, "both give the run's length"),
        ({"model": {"experts": 4, "architecture": "llama"}}, "needs a train.model.architecture of qwen3"),
        ({"model": {"yarn_context": 1024}}, "no effect without a train.model.yarn_factor"),
    ],
)
def test_a_setting_of_the_current_recipes_that_cannot_be_meant_is_refused(settings, said):
    with pytest.raises(Mistake, match=said):
        plan_of(recipe="qwen3/0.6b", **settings)


@pytest.mark.parametrize(
    "name", [name for name in recipe_names() if name.startswith(("qwen", "olmo", "llama3/70"))]
)
def test_a_current_recipe_gets_the_tuned_path_and_a_run_can_turn_its_options_off(name):
    plan = make_plan(TrainSettings(recipe=name, nodes=32), gpus_per_node=8)
    recipe = plan.recipe
    assert (recipe.optimizer.schedule, recipe.document_masking, recipe.z_loss) == ("wsd", True, 1e-5)
    assert (plan.settings.compile, plan.settings.precision, recipe.takes_chunked_loss) == (True, "bf16", True)
    plain = make_plan(TrainSettings(recipe=name, nodes=32, z_loss=0, document_masking=False), 8).recipe
    assert (plain.document_masking, plain.z_loss) == (False, 0)


def test_large_experts_are_timed_as_experts_and_megatron_is_advised():
    sharded, spread = (
        make_plan(TrainSettings(recipe="qwen3/30b-a3b", nodes=8, engine=engine), 8)
        for engine in ("torch", "megatron")
    )
    assert sharded.assumed_mfu < spread.assumed_mfu == 0.2
    assert "train.engine: megatron" in sharded.engine.advice(sharded)
    assert (spread.recipe.expert_parallel, spread.engine.advice(spread)) == (8, "")


def test_the_plan_counts_max_time():
    whole, cut = (plan_of(recipe="llama3/8b", nodes=16, **limit) for limit in ({}, {"max_time": "10d"}))
    assert whole["seconds"] > 60 * 86400
    assert (cut["seconds"], cut["gpu_hours"]) == (10 * 86400, 10 * 24 * 128)
    assert cut["tokens"] / whole["tokens"] == pytest.approx(cut["seconds"] / whole["seconds"], rel=1e-3)
    assert cut["origins"]["steps"] == "train.max_time"


@pytest.mark.parametrize(
    ("settings", "warmup"),
    [
        ({"recipe": "gpt3/126m"}, 636),
        ({"recipe": "gpt3/126m", "max_steps": 100}, 10),
        ({"recipe": "gpt3/126m", "max_steps": 700}, 70),
        ({"max_steps": 4}, 1),
        ({"max_steps": 100, "optimizer": {"warmup_steps": 90}}, 90),
    ],
)
def test_a_recipes_warm_up_shrinks_to_fit(settings, warmup):
    assert plan_of(**settings)["warmup_steps"] == warmup


def test_a_run_keeps_its_fitted_warm_up_when_it_is_extended(scripted, corpus):
    train(scripted(), corpus, None)
    train.admit(longer := scripted(max_steps=40))
    train(longer, corpus, None)
    assert last_task(longer).recipe.optimizer.warmup_steps == 1


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"optimizer": {"lr": "3e4"}}, "Did you mean 3e-4"),
        ({"optimizer": {"lr": 0.3}}, "nothing learns above 0.1"),
        ({"max_steps": 100, "optimizer": {"warmup_steps": 101}}, "outlasts the run's 100 steps"),
        (
            {"recipe": "gpt3/126m", "max_time": "1m", "optimizer": {"warmup_steps": 2000}},
            "should fit in train.max_time",
        ),
        ({"recipe": "gpt3/126m", "max_time": 240}, "Write 240m for minutes"),
        ({"max_steps": 100, "optimizer": {"schedule": "wsd", "cooldown_steps": 500}}, "has only 100 steps"),
        ({"optimizer": {"warmup_steps": 15, "decay_steps": 5}}, "lies within the warm-up"),
        ({"recipe": "tiny", "model": {"layers": 24, "hidden": 2048}}, "would ruin a model of this size"),
        ({"recipe": "tiny", "init_from": "HuggingFaceTB/SmolLM2-135M"}, "would ruin a model of this size"),
        ({"source": "", "recipe": "gpt3/126m"}, "data.source isn't set"),
        ({"source": "", "init_from": "HuggingFaceTB/SmolLM2-135M"}, "data.source isn't set"),
        ({"source": "", "model": {"layers": 12, "hidden": 768}}, "data.source isn't set"),
    ],
)
def test_a_slip_is_refused(settings, said):
    with pytest.raises(Mistake, match=said):
        plan_of(**settings)


def test_the_sample_is_there_for_those_who_ask_and_a_form_does_not():
    assert plan_of("sample", recipe="gpt3/126m")["lr"] == 6e-4
    sent = RunSettings(train={"recipe": "gpt3/126m"}).model_dump(mode="json")
    with pytest.raises(Mistake, match=r"data\.source isn't set"):
        show_pipeline(RunSettings(**sent), GPUS)


def test_a_warm_up_that_outlasts_the_epochs_is_refused_before_training(mock_run, corpus):
    run = mock_run(stages=["train"], train={"epochs": 1, "optimizer": {"warmup_steps": 50}})
    with pytest.raises(Mistake, match="outlasts the run's 9 steps that its 1 epochs take"):
        train(run, corpus, None)
    assert not run.report.state.stages["train"].jobs


def test_a_recipes_length_may_not_repeat_the_data_unasked(mock_run, corpus):
    shape = {"layers": 1, "hidden": 32, "context": 16, "ffn": 32}
    run = mock_run(
        stages=["train"], data={"source": "sample"}, train={"recipe": "llama/180m", "model": shape}
    )
    with pytest.raises(Mistake, match="steps of recipe llama/180m would repeat the data 921 times"):
        train(run, corpus, None)


def test_the_plan_says_how_often_a_single_source_is_repeated(tmp_path):
    (text := tmp_path / "a.jsonl").write_text('{"text": "some words"}\n' * 1000)
    notes, display = [], Display()
    display.note = lambda stage, note: notes.append(note)
    with displaying(display):
        plan = plan_of(str(text), MockSettings(workdir=str(tmp_path)), max_steps=12_000)
    assert 1800 < plan["epochs"] < 2100
    assert any("the data is repeated about 1,9" in note for note in notes)


@pytest.mark.parametrize("limit", [240, "240", 4320])
def test_a_time_limit_with_no_unit_is_refused(limit, tmp_path):
    with pytest.raises(Mistake, match=rf"resources\.train\.time_limit is {limit}, .* Write {limit}m"):
        check_offline(RunSettings(resources={"train": {"time_limit": limit}}), GPUS)
    with pytest.raises(Mistake, match="the cluster's time_limit"):
        check_offline(RunSettings(), MockSettings(workdir=str(tmp_path), time_limit=limit))


@pytest.mark.parametrize(("limit", "seconds"), [("4m", 240), ("240s", 240), (240.0, 240), (14400, 14400)])
def test_a_time_limit_that_is_meant_is_taken(limit, seconds):
    check_offline(settings := RunSettings(resources={"train": {"time_limit": limit}}), GPUS)
    assert settings.resources["train"].time_limit == seconds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "qwen3", "num_layers": 3}, 'no "num_layers".*Did you mean "num_hidden_layers"'),
        ({"model_type": "llama", "hiden_size": 64}, 'Did you mean "hidden_size"'),
        ({"model_type": "llama", "num_experts": 8}, 'a llama model has no "num_experts"'),
        ({"model_type": "gpt2", "rope_theta": 1e6}, 'no "rope_theta"'),
        ({"model_type": "llama", "transformers_version": "4.40", "n_layers": 3}, '"num_hidden_layers"'),
    ],
)
def test_a_key_that_the_family_does_not_know_is_refused(census_here, config, said):
    with pytest.raises(Mistake, match=said):
        plan_of(model={"config": config})


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen2", "head_dim": 64, "rope_theta": 1e6, "torch_dtype": "bfloat16"},
        {"model_type": "gpt2", "num_hidden_layers": 3, "n_embd": 768},
        {"model_type": "llama", "transformers_version": "4.40", "is_llama_config": True},
        {"model_type": "deepseek_v3", "num_hidden_layers": 4, "router_aux_loss_coef": 0},
    ],
)
def test_aliases_older_spellings_and_a_publishers_leftovers_pass(census_here, config):
    assert plan_of(model={"config": config}, nodes=16)["parameters"] > 1e7


@pytest.mark.parametrize(
    ("engine", "overrides", "weight"),
    [
        ("megatron", {"num-experts": 8}, '"moe-aux-loss-coeff": 0.01'),
        ("megatron", {"num-experts": 8, "moe-aux-loss-coeff": 0}, '"moe-aux-loss-coeff": 0\n'),
        ("nemo2", {"model.config.num_moe_experts": 8}, '"model.config.moe_aux_loss_coeff": 0.01'),
        ("nemo1", {"model.num_moe_experts": 8}, "moe_aux_loss_coeff: 0.01"),
    ],
)
def test_nvidias_experts_get_a_balancing_weight_unless_it_is_set(engine, overrides, weight):
    texts, display = [], Display()
    display.show = lambda title, text: texts.append(text)
    with displaying(display):
        plan_of(recipe="gpt3/126m", engine=engine, overrides=overrides)
    assert any(weight in text for text in texts)


def test_snapshots_are_on_only_where_they_fit(tmp_path):
    assert plan_of(recipe="llama3/8b", engine="megatron", nodes=4)["snapshot_every"] == 0
    assert plan_of(recipe="llama3/8b", restart_in_place=False)["snapshot_every"] == 0
    small = GPUS.model_copy(update={"memory": "200G"})
    assert [plan_of(cluster=small, recipe="llama3/8b", nodes=n)["snapshot_every"] for n in (2, 16)] == [
        0,
        "auto",
    ]
    # Slurm limits the job's cgroup, and its task's has no limit of its own.
    (task := tmp_path / "slurm/job_1/task_0").mkdir(parents=True)
    (task / "memory.max").write_text("max\n")
    (task.parent / "memory.max").write_text("4000\n")
    (tmp_path / "own").write_text("0::/slurm/job_1/task_0\n")
    assert job_memory(tmp_path / "own", tmp_path) == 4000
    assert [snapshots_fit(state, 2, 4000) for state in (600, 700)] == [True, False]
