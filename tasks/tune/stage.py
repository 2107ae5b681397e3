"""The stage of `tune`: one job that times a run's layouts on its nodes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from blocks.job import SETTINGS_FILE, JobSpec, Resources
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.train import TrainJob, vocabulary_of
from jobs.contract.train_settings import WandbSettings
from jobs.contract.tuning import Candidate, TuneJob, Tuning
from tasks.provision.training_site import network_fix
from tasks.reporting.summary import Row
from tasks.reporting.views import Table
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Work
from tasks.train import estimates
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.plan import Training
from tasks.train.resolve import resolve
from tasks.train.stage import train
from tasks.train.work import as_training
from tasks.tune.layouts import layout_of, layouts_of

MOST_TRIALS = 12
_NEVER = 10**9
_STEPS_SECONDS = 1800
"""What a trial gets for its steps, beyond `train.startup_timeout`."""
_ONLY_STEPS = {
    "init_from": "",
    "max_time": 0,
    "keep_every": 0,
    "snapshot_every": 0,
    "profile": False,
    "wandb": WandbSettings(),
}
"""A trial starts from random weights, and is ended before it would validate or save."""
_STEADY = {"schedule": "constant", "cooldown_steps": 0}
"""A short run's cooldown would begin with a save."""


def _check(run: Run) -> None:
    if engine_named(name := run.settings.train.engine).family not in ("torch", "megatron"):
        raise Mistake(f"tune is for the torch and megatron engines, and train.engine is {name}.")


@stage(check=_check, packages=train.packages, outputs=("best", "mfu"))
def tune(ctx: Context, corpus: Corpus, trials: int = MOST_TRIALS) -> Tuning:
    """Time the layouts that could fit, for a few steps each. `best` holds the fastest one's keys of `train`.

    Args:
        corpus: What `tokenize` gave.
        trials: The most layouts to time.
    """
    if not 0 < trials <= 100:
        raise Mistake(f"tune takes 1 to 100 trials, and not {trials}.")
    run, training = ctx.run, resolve(ctx.run, corpus)
    plans = layouts_of(training, vocabulary_of(training.recipe, corpus) or training.recipe.model.vocab_size)
    job = _job(run, training, plans, corpus, trials)
    key = fingerprint(
        str(job.inputs[SETTINGS_FILE]).replace(run.cluster.workdir, ""), job.resources, job.nodes
    )
    [tuning] = ctx.execute(
        Work(job, f"{run.dir}/tune/{key}", Tuning, lambda _: Tuning(), lambda _: corpus.paths())
    )
    if tuning.trials:
        own = plans[0]
        at_peak = estimates.seconds_a_step(own.size.flops_per_token, own.settings, own.world_size, mfu=1)
        tuning.mfu = min(1.0, float(f"{(tuning.trials[0].tokens_per_second or 0) * at_peak:.3g}"))
        _present(ctx, tuning)
    return tuning


def _job(run: Run, training: Training, plans: list[TrainingPlan], corpus: Corpus, trials: int) -> JobSpec:
    own, jobs = plans[0], [_trial(run, training, plan, corpus) for plan in plans]
    first, *_ = tasks = [json.loads(each.inputs[SETTINGS_FILE]) for each in jobs]
    candidates = [
        Candidate(
            layout=layout_of(plan),
            memory=plan.memory.total,
            changes={key: value for key, value in task.items() if value != first[key]},
        )
        for plan, task in zip(plans, tasks, strict=True)
    ]
    told = TuneJob(
        command=list(jobs[0].command[1:]),
        task=first | {"corpus": corpus.model_dump(mode="json")},
        candidates=candidates,
        trials=trials,
        tokens_per_step=own.recipe.tokens_per_step,
        gpu_memory=own.settings.gpu_memory_gb * estimates.GIB,
        seconds_a_trial=own.settings.startup_timeout + _STEPS_SECONDS,
    )
    job = as_training(run, own, JobSpec.module("jobs.tune.trials", told, env=jobs[0].env, nodes=own.nodes))
    return replace(
        job, resources=job.resources.overridden_by(run.settings.resources.get("train", Resources()))
    )


def _trial(run: Run, training: Training, plan: TrainingPlan, corpus: Corpus) -> JobSpec:
    """Without the corpus's shards, which may be thousands and are the same for all."""
    plan = plan.with_settings(**_ONLY_STEPS)
    plan = plan.with_recipe(
        max_steps=max(1000, plan.recipe.max_steps), checkpoint_every=_NEVER, validate_every=_NEVER
    )
    task = TrainJob(
        folder="",
        settings=plan.settings,
        recipe=plan.recipe.model_copy(update={"optimizer": plan.recipe.optimizer.model_copy(update=_STEADY)}),
        corpus=corpus.model_copy(
            update={"prefixes": corpus.prefixes[:1], "shard_tokens": corpus.shard_tokens[:1]}
        ),
        phases=training.phases,
        gpus=plan.gpus_per_node > 0,
        network_fix=network_fix(run),
    )
    return plan.engine.job(plan, task)


def table_of(trials: Sequence[Mapping[str, Any]]) -> list[Row]:
    """`trials` are as `--json` gives them."""
    return [
        {
            **{key.replace("_", " "): str(value).lower() for key, value in trial["settings"].items()},
            "status": trial["status"],
            "tokens/s": trial["tokens_per_second"] and round(trial["tokens_per_second"]),
            "peak GiB": trial["peak_memory_gib"],
        }
        for trial in trials
    ]


def _present(ctx: Context, tuning: Tuning) -> None:
    title = f"{len(tuning.trials)} of {tuning.layouts} layouts, the fastest first"
    ctx.report.publish(Table(key="tune", title=title, rows=table_of(tuning.model_dump()["trials"])))
    ctx.outputs(best=tuning.best, mfu=tuning.mfu)
    for error in dict.fromkeys(trial.error for trial in tuning.trials if trial.error):
        ctx.report.note(f"A layout failed: {error}")
