"""What a step was trained on: the job that reads it, and what the report says of a bad step."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from blocks.job import SETTINGS_FILE, JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.inspection import Inspected, InspectJob
from jobs.contract.paths import load_settings
from jobs.contract.train import TrainJob
from tasks.lineage.training_state import job_input, kept_checkpoints, run_folder_of
from tasks.reporting.views import Table
from tasks.runtime.beside_training import beside_training
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages, Work
from tasks.train.engines import engine_named


class Batch(NamedTuple):
    inspected: Inspected
    run: str
    """The run that takes the step, which is a parent for one before the fork."""
    skipped: int
    """How many batches were passed over just before it."""


@stage(packages=lambda _: Packages(("corpus",)), exclusive=False)
def inspect(ctx: Context, step: int, skipped: bool = False) -> Batch:
    """Read a step's sequences as text, each with the records that it came from."""
    training = _job_of_step(ctx.run, ctx.run.dir, step)
    if skipped and not training.skipped_before(step):
        raise Mistake(f"no batch was skipped before step {step:,}.")
    job = InspectJob(training=training, step=step, skipped=skipped)
    key = fingerprint(
        training.identity, training.corpus.prefixes, training.phases, training.skips, step, skipped
    )
    spec = beside_training(ctx.run, ctx.stage, JobSpec.module("jobs.train.data.inspection", job))
    work = Work(
        spec,
        f"{ctx.run.dir}/inspect/{key}",
        Inspected,
        lambda _: Inspected(),
        lambda _: training.corpus.paths(),
    )
    return Batch(ctx.execute(work)[0], training.name, training.skipped_before(step))


def _job_of_step(run: Run, folder: str, step: int) -> TrainJob:
    """The newest job of the run that takes this step. Its skips and phases are those that count."""
    job = _newest_job(run, folder)
    if job.fork and 0 < step <= job.fork.step:
        return _job_of_step(run, run_folder_of(job.fork.path), step)
    if engine_named(job.settings.engine).orders_data:
        raise Mistake(
            f"the {job.settings.engine} engine orders the data itself, so its batches aren't known."
        )
    if not 0 < step <= job.recipe.max_steps:
        raise Mistake(f'run "{job.name}" has the steps 1 to {job.recipe.max_steps:,}.')
    for newest in kept_checkpoints(run, folder)[-1:]:
        if newest.averaged:
            raise Mistake(f'"{job.name}" is an average. Inspect one of {", ".join(newest.averaged)}.')
        # A skip that was taken stays taken, even if the setting has since been removed.
        job.skips |= {n: max(count, job.skips.get(n, 0)) for n, count in newest.skips.items()}
    return job


def _newest_job(run: Run, folder: str) -> TrainJob:
    for path, content in job_input(run, folder, SETTINGS_FILE):
        with suppress(ValidationError):
            return load_settings(TrainJob, content, path)
    raise Mistake(f"{folder} holds no training job, so nothing tells what its steps are given.")


def point_to_batch(ctx: Context, step: int, is_skipped: bool = False) -> None:
    words = [
        "pretrain-flows",
        "inspect",
        f"{ctx.settings.name}@{step}",
        "--cluster",
        ctx.settings.cluster or "mock",
    ]
    command = shlex.join(words + ["--skipped"] * is_skipped)
    ctx.report.headline("bad_batch", command, label=f"the batch of step {step:,}", section="model")


def show_batch(ctx: Context, step: int, documents: Sequence[dict[str, Any]]) -> None:
    point_to_batch(ctx, step)
    if documents:
        title = f"The first documents of step {step:,}, where the loss went wrong"
        ctx.report.publish(Table(key="train-bad-batch", title=title, rows=list(documents)))
