"""`plan`: each plan is a run file that passes a dry run, and fits its budget."""

import json
import math
import random

import pytest
import yaml

from blocks.mock.settings import MockSettings
from blocks.slurm.settings import SlurmSettings
from flows.pipeline import show_pipeline
from flows.planning import plan_of
from jobs.contract.errors import Mistake
from tasks.planning.capacity import PlanRequest
from tasks.settings import RunSettings
from tests.runs.conftest import command  # noqa: F401

# ruff: noqa: F811

KEYS = {"workdir": "/fsx/runs", "gpus_per_node": 8, "python": "python3", "ssh": {"host": "login"}}
GPUS = SlurmSettings(**KEYS, node_hour_price=55)


def planned(settings=None, cluster=GPUS, **request):
    return plan_of(PlanRequest(**request), RunSettings(**settings or {}), cluster)


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(part, marks=pytest.mark.thorough) for part in range(1, 10))]
)
def test_seeded_budgets_pass_a_dry_run_and_fit(part, tmp_path):
    """Each part has 20."""
    chance = random.Random(part)
    for number in range(20):
        gpus = (1, 16384)[number] if number < 2 else round(2 ** chance.uniform(0, 14))
        days = round(math.exp(chance.uniform(math.log(0.25), math.log(120))), 2)
        summary, keys = planned(gpus=gpus, days=days)
        plan, dry = summary["plan"], show_pipeline(RunSettings(**keys), GPUS)["plan"]
        for name in ("parameters", "tokens", "steps", "global_batch_size", "context", "lr"):
            assert dry[name] == plan[name], (gpus, days, name)
        assert dry["seconds"] < plan["seconds"] <= days * 86400
        assert 0.97 * days * 24 * plan["gpus"] < plan["gpu_hours"] <= days * 24 * gpus
        assert plan["cost"] == pytest.approx(
            plan["seconds"] / 3600 * plan["nodes"] * 55, abs=0.02 * plan["nodes"] + 0.01
        )
        assert 6 * plan["active_parameters"] * plan["tokens"] < 0.4 * 989e12 * gpus * days * 86400
        assert plan["tokens"] > 19 * plan["parameters"]
        if number < 4:
            mock = MockSettings(workdir=str(tmp_path))
            assert show_pipeline(RunSettings(**planned(None, mock, gpus=gpus, days=days)[1]), mock)["plan"]


def test_chinchillas_compute_gives_about_chinchilla():
    from benchmarks.published_runs import RUNS, plan_for

    plan = plan_for(RUNS["Chinchilla"])
    assert plan["parameters"] == pytest.approx(70e9, rel=0.15)
    assert plan["tokens"] == pytest.approx(1.4e12, rel=0.15)


def test_a_fixed_size_or_length_is_kept_and_the_other_follows():
    free, _ = planned(gpus=64, days=10)
    assert [name for name, _ in sorted(free["alternatives"].items(), key=lambda e: e[1]["parameters"])] == [
        "smaller",
        "larger",
    ]
    small = planned(gpus=64, days=10, parameters="3B")[0]["plan"]
    assert small["parameters"] == pytest.approx(3e9, rel=0.05)
    assert small["tokens"] > 3 * free["plan"]["tokens"]
    long = planned(gpus=64, days=10, tokens="1T")[0]["plan"]
    assert 1e12 <= long["tokens"] < 1.001e12
    assert long["parameters"] == pytest.approx(small["parameters"], rel=0.15)
    assert 0.9 * 15360 < long["gpu_hours"] <= 15360


def test_the_run_files_own_settings_are_kept():
    train = {"recipe": "qwen3/1.7b", "spares": 1, "optimizer": {"name": "muon"}, "mfu": 0.5}
    summary, keys = planned(
        {"name": "mine", "data": {"source": "/fsx/text"}, "train": train}, gpus=64, cost=20000
    )
    assert (keys["name"], keys["budget"], keys["train"]["nodes"]) == ("mine", {"cost": 20000}, 7)
    assert keys["train"]["optimizer"]["name"] == "muon"
    plan = summary["plan"]
    assert (plan["parameters"], plan["mfu"], plan["cost"]) == (
        1_720_574_976,
        0.5,
        pytest.approx(20000, rel=1e-3),
    )
    assert "--data-tokens" in summary["notes"][0]


@pytest.mark.parametrize(("engine", "rate"), [("megatron", 5e-4), ("nemo2", 5e-4)])
def test_nvidias_engines_get_a_plan_that_they_take(engine, rate):
    _, keys = planned({"train": {"engine": engine}}, gpus=64, days=10)
    assert show_pipeline(RunSettings(**keys), GPUS)["plan"]["lr"] == pytest.approx(rate, rel=0.3)


def test_the_data_limits_it_to_four_epochs(tmp_path):
    summary, _ = planned({"data": {"source": "pile", "shards": "0-1"}}, gpus=64, days=10)
    assert 3.9 < summary["plan"]["epochs"] <= 4
    assert "takes only" in summary["notes"][0]
    with (tmp_path / "tokens.bin").open("wb") as file:
        file.truncate(2 * 10**9)
    (tmp_path / "tokens.idx").write_bytes(b"-")
    own = {"data": {"source": str(tmp_path / "tokens.bin"), "tokenizer": "openai-community/gpt2"}}
    summary, _ = planned(own, MockSettings(workdir=str(tmp_path / "runs")), gpus=8, days=10)
    assert summary["plan"]["tokens"] == pytest.approx(4e9, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "request_", "said"),
    [
        ({}, {"gpus": 8}, "needs --gpus and --days"),
        ({}, {"gpus": 8, "days": 1, "parameters": "7B", "tokens": "1T"}, "the budget pays for"),
        ({}, {"gpus": 1, "days": 9, "parameters": "70B"}, "weights and optimizer alone need"),
        ({"train": {"recipe": "qwen3/4b"}}, {"gpu_hours": 900, "parameters": "1B"}, "leave out --parameters"),
        ({"train": {"init_from": "a/b"}}, {"gpu_hours": 900}, "from scratch"),
        ({"train": {"max_steps": 900}}, {"gpu_hours": 900}, "as train.max_tokens"),
    ],
)
def test_what_cannot_be_planned_is_named(settings, request_, said):
    with pytest.raises(Mistake, match=said):
        planned(settings, **request_)


def test_the_command_writes_a_file_that_finds_its_cluster_and_keeps_an_earlier_one(cli, tmp_path):
    (tmp_path / "cluster.yaml").write_text(json.dumps(KEYS | {"kind": "slurm", "node_hour_price": 55}))
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/run.yaml").write_text("# Mine")
    done = cli("plan", "--cost", 40000, "--cluster", "cluster.yaml", "--to", "runs/run.yaml")
    assert "$39,9" in done.stdout, done.stderr
    assert "compute-optimal" in done.stdout
    assert (tmp_path / "runs/run.yaml.1").read_text() == "# Mine"
    assert yaml.safe_load((tmp_path / "runs/run.yaml").read_text())["cluster"] == "../cluster.yaml"
    assert (
        35000
        < json.loads(cli("pretrain", "runs/run.yaml", "--dry-run", "--json").stdout)["plan"]["cost"]
        < 40000
    )
    assert "node_hour_price" in cli("plan", "--cost", 40000).stderr


@pytest.mark.parametrize(
    ("keys", "figure", "most", "said"),
    [
        ({"budget": {"cost": 5000}}, "cost", 5000, "budget.cost is the tighter limit"),
        ({"train": {"max_time": "1d"}}, "seconds", 1.02 * 86400, "max_time is the tighter limit"),
    ],
)
def test_the_run_files_own_limit_holds_beside_the_request(keys, figure, most, said):
    summary, written = planned(keys, gpus=64, days=10)
    assert 0.9 * most < summary["plan"][figure] <= most
    assert said in " ".join(summary["notes"])
    assert show_pipeline(RunSettings(**written), GPUS)["plan"]["tokens"] == summary["plan"]["tokens"]


def test_it_says_what_it_leaves_unused_and_refuses_a_size_with_no_unit():
    assert "4 of the 12 stay unused" in planned(gpus=12, days=2)[0]["notes"][0]
    fixed = planned({"train": {"recipe": "gpt3/126m", "max_steps": 1000}}, gpus=64, days=10)[0]
    assert "since its length is fixed" in " ".join(fixed["notes"])
    with pytest.raises(ValueError, match="Add the unit, as in 7B"):
        PlanRequest(parameters="7")
    with pytest.raises(Mistake, match="For another size"):
        planned(gpus=8, days=1, parameters="1M")


def test_a_private_run_file_stays_private_and_is_never_a_forecasts_page(command, tmp_path):
    (tmp_path / "cluster.yaml").write_text("kind: mock")
    (path := tmp_path / "run.yaml").write_text("notify: https://hooks.example.org/secret")
    path.chmod(0o600)
    command("plan", path, "--gpus", 8, "--days", 1, "--to", "new/planned.yaml")
    assert (tmp_path / "new/planned.yaml").stat().st_mode & 0o777 == 0o600
    assert "such as forecast.html" in command("forecast", path, "--to", path, code=1)
    assert path.read_text().startswith("notify")
