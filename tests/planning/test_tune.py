"""`tune`: its search among planted speeds, and its job on the mock."""

import json
import random
from pathlib import Path

import pytest
import yaml

from blocks.job import PYTHON, JobSpec
from jobs.contract.train_settings import TrainSettings
from jobs.contract.tuning import Candidate, Trial
from jobs.tune.search import next_candidate
from tasks.train.plan import Training
from tasks.train.recipes import resolve_recipe
from tasks.tune.layouts import layout_of, layouts_of
from tests.planning import planted_engine
from tests.planning.planted_engine import step_seconds
from tests.runs.conftest import command, study, text  # noqa: F401

# ruff: noqa: F811
GIB = 2**30


def layouts(**train):
    settings = TrainSettings(**train)
    return layouts_of(Training(settings, resolve_recipe(settings), gpus_per_node=8), 151936)


def planted_costs(chance):
    ranges = {"small": (0.02, 0.5), "hybrid": (0, 0.1), "sharded": (0.02, 0.4), "selective": (0.05, 0.2)}
    ranges |= {"True": (0.2, 0.4), "tensor_parallel": (0.02, 0.3), "context_parallel": (0.02, 0.3)}
    return {name: chance.uniform(*limits) for name, limits in ranges.items()}


def test_in_seeded_clusters_it_finds_the_fastest_of_hundreds_of_layouts_in_12_trials():
    plans = layouts(recipe="qwen3/4b", nodes=4)
    candidates = [Candidate(layout=layout_of(each), memory=each.memory.total) for each in plans]
    assert len(candidates) > 300
    losses = []
    for seed in range(100):
        chance, trials = random.Random(seed), {}
        costs, limit = planted_costs(chance), chance.uniform(35, 85) * GIB
        rates = [(each.memory < limit) / step_seconds(each.layout, costs) for each in candidates]
        while len(trials) < 12 and (place := next_candidate(candidates, trials, 80 * GIB)) is not None:
            status = "done" if rates[place] else "out of memory"
            trials[place] = Trial(settings={}, status=status, tokens_per_second=rates[place] or None)
        losses.append(1 - max(rates[place] for place in trials) / max(rates))
    assert losses.count(0) >= 90
    assert max(losses) < 0.03


def test_no_layout_changes_what_is_learnt_or_is_far_too_large():
    found = layouts(recipe="qwen3/8b", nodes=2)
    assert {(each.recipe.global_batch_size, each.settings.precision) for each in found} == {(1024, "bf16")}
    assert "replicated" not in {
        each.settings.data_parallel for each in found if each.recipe.tensor_parallel == 1
    }
    experts = layouts(recipe="qwen3/30b-a3b", nodes=8, engine="megatron")
    assert {each.recipe.micro_batch_size for each in experts} == {1}
    assert len({each.recipe.expert_parallel for each in experts}) > 1


def run_file(study, *assignments):
    (path := study.folder / "run.yaml").write_text(yaml.safe_dump(study.keys("train.nodes=2", *assignments)))
    return path


@pytest.mark.slow
def test_on_the_mock_it_goes_past_planted_memory_limits_to_the_fastest_in_one_job(
    study, command, monkeypatch
):
    def job(self, plan, task):
        words = (PYTHON, planted_engine.__file__, "--settings", "settings.json")
        return JobSpec(words, {"settings.json": task.model_dump_json()})

    monkeypatch.setattr("tasks.train.engines.torch.TorchEngine.job", job)
    costs = {"small": 0.5, "hybrid": 0.03, "sharded": 0.2, "selective": 0.04, "True": 0.3}
    costs |= {"tensor_parallel": 0.2, "context_parallel": 0.25, "rows": 2}
    study.use({"kind": "mock", "env": {"PLANTED": json.dumps(costs)}})
    path = run_file(
        study, "train.processes_per_node=2", "train.global_batch_size=32", "train.micro_batch_size=8"
    )
    found = command("tune", path, "--to", "tuned.yaml", "--json")
    assert found["layouts"] >= 30
    assert len(found["trials"]) <= 12
    fastest = {"data_parallel": "replicated", "micro_batch_size": 4, "activation_checkpointing": "selective"}
    assert found["best"] == fastest | {"tensor_parallel": 1, "context_parallel": 1}
    assert {each["status"] for each in found["trials"]} == {"done", "out of memory"}
    assert found["trials"][0]["tokens_per_second"] == pytest.approx(
        32 * 16 / step_seconds(found["best"], costs), abs=0.1
    )
    assert len({line.split()[1] for line in study.starts("jobs.tune")}) == 1

    assert "selective" in command("tune", path)
    assert len({line.split()[1] for line in study.starts("jobs.tune")}) == 1
    assert not study.dir.exists()


@pytest.mark.slow
def test_the_real_engine_is_timed_and_later_plans_count_on_its_speed(study, command):
    found = command("tune", run_file(study), "--trials", 2, "--to", "tuned.yaml", "--json")
    assert [each["status"] for each in found["trials"]] == ["done", "done"]
    written = yaml.safe_load(Path("tuned.yaml").read_text())["train"]
    assert (found["best"] | {"mfu": found["mfu"]}).items() <= written.items()
    plan = command(
        "pretrain",
        "tuned.yaml",
        "--dry-run",
        "--set",
        "train.model.vocab_size=300",
        "--set",
        "train.max_steps=9000",
        "--json",
    )["plan"]
    assert plan["seconds"] == pytest.approx(
        plan["tokens"] / found["trials"][0]["tokens_per_second"], rel=0.05
    )
