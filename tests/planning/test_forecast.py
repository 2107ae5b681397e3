"""`forecast`: a planted law, the ladder's sizes, and a real ladder on the mock."""

import json
import random
from pathlib import Path

import pytest
import yaml

from flows.pipeline import check_offline
from jobs.contract.errors import Mistake
from tasks.forecast.ladder import ladder_of
from tasks.forecast.law import Law, extrapolate
from tasks.reporting.report import Display, displaying
from tasks.runs.grid import members_of
from tasks.runs.opening import dry_run
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.train.resolve import resolve
from tests.planning.test_plan import GPUS, planned
from tests.runs.conftest import command, study, text  # noqa: F401

# ruff: noqa: F811
COMPUTE = [0.1 / 2**number for number in reversed(range(6))]
PLANTED = Law(floor=1.7, scale=0.9, exponent=0.15)


@pytest.mark.parametrize("exponent", [0.07, 0.15, 0.3])
def test_a_planted_law_is_recovered(exponent):
    planted = PLANTED._replace(exponent=exponent)
    found = extrapolate(COMPUTE, [planted.loss(each) for each in COMPUTE])
    assert found.law == pytest.approx(planted, rel=0.02)
    assert found.law.loss(1) == pytest.approx(2.6, rel=1e-3)
    # So steep a law has an interval that is wide beside its loss.
    assert bool(found.doubt) == (exponent == 0.3)


def test_with_noise_its_interval_holds_the_loss_19_times_in_20():
    chance, held = random.Random(0), 0
    for _ in range(100):
        found = extrapolate(COMPUTE, [PLANTED.loss(each) * chance.gauss(1, 0.004) for each in COMPUTE])
        held += found.low < 2.6 * chance.gauss(1, 0.004) < found.high
    assert held >= 95


def test_a_poor_fit_is_called_so():
    assert "no lower than a smaller one" in extrapolate(COMPUTE, [4, 3.8, 3.9, 3.4, 3.3, 3.2]).doubt
    assert "off the law" in extrapolate(COMPUTE, [4, 3.99, 3.98, 3.4, 3.39, 3.0]).doubt


@pytest.mark.parametrize(
    "train",
    [None, {"recipe": "qwen3/30b-a3b", "engine": "megatron"}, {"recipe": "olmo3/7b"}, {"recipe": "gpt3/5b"}],
)
def test_the_ladder_of_a_real_run_keeps_its_proportions_and_its_share(train):
    keys = (
        {"data": {"source": "pile"}, "train": train | {"nodes": 16}}
        if train
        else planned(gpus=64, days=10)[1]
    )
    run = dry_run(RunSettings(**keys, forecast={"share": 0.02}), GPUS, ())
    ladder, own = ladder_of(run), resolve(run).recipe
    target, rungs = ladder.target, ladder.rungs.values()
    assert 0.015 < sum(each.flops for each in rungs) / target.flops <= 0.02
    for each in rungs:
        assert each.tokens / each.parameters == pytest.approx(target.tokens / target.parameters, rel=0.01)
    check_offline(ladder.sweep, GPUS)
    for member in members_of(ladder.sweep):
        recipe = resolve(dry_run(member, GPUS, ())).recipe
        assert (recipe.validation_sequences, recipe.split) == (
            own.validation_sequences,
            pytest.approx(own.split),
        )


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"train": {"init_from": "a/b"}}, "starts from trained weights"),
        ({"data": {"source": "synthetic"}}, "has no validation loss"),
        ({"train": {"max_steps": 20}}, "too small"),
    ],
)
def test_a_run_that_has_no_ladder_is_refused(keys, said):
    with pytest.raises(Mistake, match=said):
        ladder_of(dry_run(RunSettings(**keys), GPUS, ()))


@pytest.mark.slow
def test_a_ladder_is_trained_once_and_the_run_is_drawn_against_it(study, command, monkeypatch):
    sizes = ("train.model={layers: 2, hidden: 64, heads: 4, ffn: 192, context: 16}", "train.max_steps=200")
    keys = (
        "stages=download,tokenize,train",
        *sizes,
        "train.validate_every=20",
        "forecast={runs: 5, share: 0.5}",
    )
    Path("run.yaml").write_text(yaml.safe_dump(study.keys(*keys)))
    found = command("forecast", "run.yaml", "--json")
    assert found["low"] < found["loss"] < found["high"]
    assert [each["status"] for each in found["runs"]] == ["done"] * 5
    assert "<svg" in Path(found["report"]).read_text()
    starts = study.starts("jobs")
    assert f"{found['loss']:.3f}" in command("forecast", "run.yaml")
    assert study.starts("jobs") == starts

    # A sure forecast that no run can meet.
    kept = json.loads((path := study.workdir / "gpt-forecast-sweep/forecast.json").read_text())
    curve = [each | {"loss": 0.5, "low": 0.4, "high": 0.6} for each in kept["curve"]]
    path.write_text(json.dumps(kept | {"curve": curve, "doubt": ""}))
    told, views = [], {}
    monkeypatch.setattr(Run, "notify", lambda self, subject, body: told.append((subject, body)))

    class Views(Display):
        def publish(self, stage, view):
            views[view.key] = view

    with displaying(Views()):
        study.run(*keys)
    assert views["train-loss"].series["forecast"][-1] == (200, 0.5)
    [body] = [body for subject, body in told if subject == "gpt has left its forecast"]
    assert body.startswith("At step 60 ")

    # A run that has begun has its defaults written out, and still has the same ladder.
    starts = study.starts("jobs")
    assert command("forecast", "run.yaml", "--json")["loss"] == found["loss"]
    assert study.starts("jobs") == starts
