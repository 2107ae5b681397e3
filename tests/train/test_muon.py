"""Muon against torch's own. `test_layouts.py` has it on several processes."""

from collections import Counter
from unittest.mock import patch

import pytest

from jobs.contract.errors import Mistake
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.train.plan import make_plan
from tests.train.engines.running import NO_DATA
from tests.train.samples import SMALL, make_job, stored_tensors
from tests.train.test_defaults import plan_of

MUON = {"optimizer": {"name": "muon"}}


@pytest.mark.slow
@pytest.mark.usefixtures("engine")
def test_given_the_same_gradients_its_updates_are_those_of_torchs_muon(tmp_path, corpus):
    import torch

    from jobs.train.engines.torch.learner import Learner
    from jobs.train.world import join

    job = make_job(
        tmp_path, corpus, optimizer={"name": "muon", "clip": 0, "warmup_steps": 0, "schedule": "constant"}
    )
    ours = Learner(job, join(job))._optimizer
    theirs = {name: ours.parameters[name].to_local().detach().clone() for name in ours.hidden}
    assert len(theirs) == 7 * SMALL["layers"]
    plain = torch.optim.Muon(theirs.values(), lr=job.recipe.optimizer.lr, adjust_lr_fn="match_rms_adamw")
    torch.manual_seed(0)
    for step in (1, 2, 3):
        for name, parameter in ours.parameters.items():
            parameter.grad = torch.randn_like(parameter)
            if name in theirs:
                theirs[name].grad = parameter.grad.to_local().clone()
        ours.update(step)
        plain.step()
    for name, weight in theirs.items():
        torch.testing.assert_close(ours.parameters[name].to_local().detach(), weight, rtol=0, atol=1e-7)


@pytest.mark.slow
def test_only_the_blocks_matrices_have_a_momentum_and_the_plan_counts_that(engine, tmp_path, corpus):
    stored = stored_tensors(engine(max_steps=1, **MUON).checkpoint.path)
    with_momentum = {name.split(".")[-2] for name in stored if "momentum" in name}
    assert with_momentum == {f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")}
    job = make_job(tmp_path, corpus, **MUON)
    planned = make_plan(job.settings, 0).with_vocabulary(job.vocab_size).checkpoint_bytes
    assert planned == pytest.approx(sum(each.nbytes for each in stored.values()), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [2, 16])
def test_it_takes_three_collectives_and_shares_the_matrices_out_whatever_the_layers(layers):
    import torch
    import torch.distributed as dist

    from benchmarks.fake_memory import fake_job
    from jobs.train.engines.torch.learner import Learner
    from jobs.train.optim import muon

    layout = {"nodes": 2, "processes_per_node": 2, "data_parallel": "hybrid"}
    plan = make_plan(TrainSettings(model=SMALL | {"layers": layers}, **layout, **MUON), 0)
    job, calls = TrainJob(folder="", settings=plan.settings, recipe=plan.recipe, corpus=NO_DATA), Counter()
    with (
        fake_job(job, 4) as world,
        patch.object(dist, "all_reduce", lambda *_, **__: calls.update(["collective"])),
        patch.object(dist, "all_to_all_single", lambda *_: calls.update(["collective"])),
        patch.object(muon, "descent_direction", lambda whole: calls.update(["matrix"]) or whole.clone()),
    ):
        optimizer = Learner(job, world)._optimizer
        gradients = {
            name: torch.zeros_like(optimizer.parameters[name].to_local()) for name in optimizer.hidden
        }
        with torch.no_grad():
            optimizer.apply_all(gradients, 1, None)
    assert calls["collective"] == 3
    assert calls["matrix"] == pytest.approx(7 * layers / 4, abs=1)


def test_it_takes_the_recipes_rate_and_a_short_run_less_momentum(mock_run):
    from tasks.train.resolve import resolve

    assert plan_of(recipe="qwen3/0.6b", **MUON)["lr"] == plan_of(recipe="qwen3/0.6b")["lr"]
    momenta = [
        resolve(
            mock_run(train={"max_steps": steps, "optimizer": {"name": "muon", **given}})
        ).recipe.optimizer.momentum
        for steps, given in [(999, {}), (1000, {}), (999, {"momentum": 0.95})]
    ]
    assert momenta == [0.9, 0.95, 0.95]


def test_a_momentum_for_adamw_is_refused():
    with pytest.raises(Mistake, match="momentum is Muon's"):
        make_plan(TrainSettings(optimizer={"momentum": 0.8}), 0)
