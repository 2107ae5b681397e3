"""A few steps at full scale, a save, and a second job that resumes from it."""

from statistics import median

from jobs.contract.fingerprints import fingerprint
from jobs.contract.settings import format_duration
from jobs.contract.train import TrainedModel, TrainJob
from jobs.contract.train_settings import WandbSettings
from jobs.contract.validation import Health
from tasks.lineage.training_state import training_ledger
from tasks.reporting.views import Table
from tasks.runtime.context import Context
from tasks.train.engines.base import TrainingPlan
from tasks.train.recovery.heal import heal
from tasks.train.work import finished, train_on

_STEPS_A_JOB = 5
_RANKS_NAMED = 3


def rehearse(ctx: Context, plan: TrainingPlan, task: TrainJob, health: Health | None) -> TrainedModel:
    """Rehearse in a folder of its own, so that the run's checkpoints and identity stay as they are."""
    run = ctx.run
    folder = f"{run.dir}/rehearsals/{fingerprint(task, run.resources('train'))}"
    ledger = training_ledger(run, folder)
    if (trained := run.read(f"{folder}/result.json", TrainedModel)) is None:
        plan = plan.with_settings(min_nodes=0, spares=0, max_time=0, wandb=WandbSettings())
        start = task.fork.step if task.fork else 0
        one_batch = {"validation_batches": 1, "validation_batch_tokens": plan.recipe.tokens_per_step}
        for last in (start + _STEPS_A_JOB, start + 2 * _STEPS_A_JOB):
            plan = plan.with_recipe(max_steps=last, checkpoint_every=last, **one_batch)
            changes = {"folder": folder, "settings": plan.settings, "recipe": plan.recipe, "rehearsal": True}
            part = task.model_copy(update=changes)
            # On a retry of the second job, asking for the first would be refused as a rival request.
            if last > start + _STEPS_A_JOB or not finished(
                run, folder, task.identity, plan.recipe, plan.settings
            ):
                trained = train_on(ctx, plan, part, heal(ctx, ledger, plan, health, ledger.outcomes())[1], {})
        assert trained
        run.write(f"{folder}/result.json", trained)
    run.files.remove(f"{folder}/checkpoints")
    ctx.report.ledger(ledger.folder)
    _report(ctx, trained, task)
    return trained


def _report(ctx: Context, trained: TrainedModel, task: TrainJob) -> None:
    text = f"trained to step {trained.steps}, with a save and a resume"
    if rate := trained.tokens_per_second:
        whole = format_duration(task.recipe.max_steps * task.recipe.tokens_per_step / rate)
        text += f", at {rate:,.0f} tokens/s: {task.recipe.max_steps:,} steps would take {whole}"
    ctx.report.headline("rehearsal", text)
    times = trained.rank_seconds
    slowest = {rank: times[rank] / median(times.values()) for rank in sorted(times, key=lambda r: -times[r])}
    named = list(slowest)[:_RANKS_NAMED]
    ctx.outputs(steps=trained.steps, tokens_per_second=round(rate), slowest_ranks=named)
    if slowest:
        ctx.report.headline(
            "slowest", ", ".join(f"{rank} ({slowest[rank] - 1:+.0%})" for rank in named), section="nodes"
        )
        table = Table(key="train-ranks", title="Ranks, slowest first", rows=[])
        table.rows = [{"rank": rank, "time against the median": round(t, 3)} for rank, t in slowest.items()]
        ctx.report.publish(table)
