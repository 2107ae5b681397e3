"""Money, budgets, and the release of idle nodes."""

from pathlib import Path

import pytest

from blocks.slurm.settings import SlurmSettings
from flows.pipeline import check_offline
from jobs.contract.errors import Mistake
from jobs.contract.optimizers import TimedCooldown
from jobs.contract.train import Allowance, Checkpoint
from jobs.contract.train_settings import TrainSettings
from jobs.train.checkpoints import store
from tasks.runs.grid import members_of
from tasks.settings import RunSettings
from tasks.train.budget import _has_ended
from tasks.train.plan import make_plan
from tests.chaos.runs import Detached
from tests.runs.conftest import command, slurm, slurm_session, study, text  # noqa: F401
from tests.train.fine_tuning.samples import steps_of
from tests.train.samples import make_corpus, make_job, small_training

# ruff: noqa: F811
ENDLESS = ("train.max_steps=1000000", "train.checkpoint_every=1000", "train.validate_every=1000")


@pytest.mark.slow
def test_a_run_cools_down_within_its_budget_shows_its_cost_and_goes_on_with_more(study, command):
    # A dollar a second.
    study.use({"kind": "mock", "node_hour_price": 3600})
    study.run("name=prepared", "stages=download,tokenize")
    first = study.run(*ENDLESS, "budget.cost=45")
    last = store.kept(f"{study.dir}/checkpoints")[-1]
    assert (last.is_cooled, first.stages["convert"].outputs["step"]) == (True, last.timed_cooldown.end)
    assert steps_of(study)[-1]["lr"] == pytest.approx(7e-4, rel=1e-3)
    assert "when the budget ran out" in first.stages["train"].facts["loss"].text
    assert 10 < first.cost <= 45
    assert (
        command("status", "gpt", "--json")["cost"]
        == command("runs", "--json")["runs"][0]["cost"]
        == first.cost
    )
    for shown in (command("status", "gpt"), Path(first.report).read_text()):
        assert f"${first.cost:.2f} of $45.00" in shown

    assert study.run(*ENDLESS, "budget.cost=45").stages["train"].status == "cached"
    with pytest.raises(Mistake, match="after training alone may take"):
        study.run(*ENDLESS, "budget.cost=5", "name=none")
    second = study.run(*ENDLESS, "budget.cost=85")
    assert first.cost < second.cost <= 85
    assert second.stages["convert"].outputs["step"] > last.step


def test_a_restart_during_the_cooldown_shortens_it(tmp_path, monkeypatch):
    from jobs.train import pacing

    clock = [1000.0]
    monkeypatch.setattr(
        pacing, "time", type("Clock", (), dict.fromkeys(("time", "monotonic"), lambda: clock[0]))
    )
    monkeypatch.setattr(pacing.signal, "signal", lambda *given: None)
    monkeypatch.setenv("PF_STARTED", "990")
    job = make_job(tmp_path, make_corpus(tmp_path), max_steps=10**6, max_time=1000)
    job.allowance = Allowance(seconds=30, grace=10)
    job.recipe.optimizer.timed_cooldown = TimedCooldown(start=900, end=1000, max_time=1000)
    paced, votes = pacing.Pacing(job, clock[0], 0, 0), []
    for step in range(901, 907):
        clock[0] += 1
        votes.append(paced.vote(step, 0, 0, leads=True).cool_down)
    # Of its 40 seconds, 16 are gone.
    assert (votes, paced.cooldown_steps) == ([False] * 5 + [True], 24)
    clock[0] += 60
    assert (paced.vote(907, 0, 0, leads=True).cool_down, paced.cooldown_steps) == (True, 1)


def test_a_sweeps_runs_share_its_budget():
    sweep = RunSettings(budget={"gpu_hours": 100}, sweep={"vary": {"train.seed": [1, 2]}})
    assert [each.budget.limits for each in members_of(sweep)] == [{"gpu_hours": 49}] * 2


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"budget": {"cost": 5}}, "needs a node_hour_price"),
        ({"budget": {"gpu_hours": 5}}, "would never be reached"),
        (
            {"budget": {"node_hours": 5}, "train": {"engine": "script", "script": {"run": ["a.py"]}}},
            "can't cool down",
        ),
    ],
)
def test_a_budget_that_could_not_be_kept_is_refused(keys, said):
    with pytest.raises(Mistake, match=said):
        check_offline(
            RunSettings(**keys), SlurmSettings(workdir="/fsx", gpus_per_node=0, ssh={"host": "login"})
        )


@pytest.mark.thorough
@pytest.mark.slurm
@pytest.mark.slow
def test_a_detached_run_on_slurm_that_loses_a_node_ends_within_its_budget_by_sacct(
    slurm, preloaded_python, tmp_path
):
    seconds = 360
    train = small_training(nodes=2, max_steps=10**6, checkpoint_every=20, validate_every=10**5)
    cluster = slurm.cluster(gpus_per_node=0)
    run = Detached(
        tmp_path / "run", cluster, preloaded_python, train=train, budget={"node_hours": seconds / 3600}
    )
    try:
        run.start()
        run.until(lambda: store.kept(f"{run.dir}/checkpoints"))
        [job] = run.standing().jobs
        slurm.run("scontrol", "update", f"nodename={job.nodes[-1]}", "state=down", "reason=lost")
        run.finish()
        state = run.standing()
    finally:
        run.stop()
    jobs = {job for stage in state.stages.values() for job in (*stage.jobs, *stage.earlier_jobs)}
    assert len(state.stages["train"].jobs) > 1
    rows = slurm.run(
        "sacct", "-X", "-n", "-P", "-D", "-j", ",".join(jobs), "-o", "NNodes,ElapsedRaw"
    ).splitlines()
    used = sum(int(nodes) * int(elapsed) for nodes, elapsed in (row.split("|") for row in rows))
    assert 0.6 * seconds < used <= seconds
    last = store.kept(f"{run.dir}/checkpoints")[-1]
    assert (last.is_cooled, state.stages["convert"].outputs["step"]) == (True, last.step)


def test_after_a_cooldown_of_no_steps_another_budget_is_not_taken_for_spent():
    plan = make_plan(TrainSettings(max_steps=100, max_time=50), 0)
    ended = Checkpoint(path="", id="", step=1, timed_cooldown=TimedCooldown(start=1, end=1, max_time=50))
    assert _has_ended(plan, [ended])
    assert not _has_ended(plan.with_settings(max_time=90), [ended])
