"""The train stage."""

from collections import Counter
from dataclasses import replace

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.train import TrainedModel, TrainJob
from jobs.contract.validation import Health
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages
from tasks.settings import RunSettings
from tasks.train.blame import skips_in
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.heal import heal
from tasks.train.history import summarize
from tasks.train.identity import new_identity, pin_fork, settle_identity
from tasks.train.preflight import check_checkpoints, check_training, plan_for, show_plan, will_start
from tasks.train.rehearsal import rehearse
from tasks.train.spares import kept_off
from tasks.train.work import is_recorded, train_on
from tasks.training_site import network_fix
from tasks.training_state import IDENTITY_FILE, Identity, training_ledger


def _packages(settings: RunSettings) -> Packages:
    extras = {"wandb": "wandb"} if settings.train.wandb.project else {}
    if "train" in engine_named(settings.train.engine).own_image:
        return Packages(extras=extras, apart=True)
    return Packages(("torch", "model", "training"), extras)


@stage(
    check=check_training,
    packages=_packages,
    outputs=(
        "first_loss",
        "final_loss",
        "validation_loss",
        "steps",
        "checkpoint",
        "excluded_nodes",
        "useful_share",
    ),
)
def train(ctx: Context, corpus: Corpus, health: Health | None = None) -> TrainedModel:
    """Train the model, healing around lost nodes, hangs, preemption and time limits.

    Args:
        corpus: What `tokenize` gave.
        health: What `validate` gave. Training keeps off the nodes that it names.
    """
    run = ctx.run
    plan, ledger = plan_for(run), training_ledger(run)
    _check_weights(run, corpus)
    if plan.settings.rehearse:
        plan, task = _task(run, plan, corpus, new_identity(run, plan.recipe, corpus))
        show_plan(ctx, _sized(plan, task))
        return rehearse(ctx, plan, task, health)

    identity = settle_identity(run, plan.recipe, corpus)
    plan, task = _task(run, plan, corpus, identity)
    excluded: list[str] = []
    unfinished = run.selected("train") and not is_recorded(run, task)
    is_new = run.once("trains", lambda: unfinished)
    if unfinished:
        run.once("plan shown", lambda: show_plan(ctx, _sized(plan, task)))
        summarize(ctx, ledger)
        reached = check_checkpoints(run) if will_start(run) else 0
        plan, excluded = heal(ctx, ledger, plan, health, outcomes := ledger.outcomes())
        plan, task = _task(run, plan, corpus, identity)
        task.evaluate_every, task.fork_pin = run.evaluate_every, pin_fork(run, identity.fork)
        task.reached, task.skips = reached, dict(Counter(task.skips) + skips_in(outcomes, identity.hash))
    trained = train_on(ctx, plan, task, excluded, {IDENTITY_FILE: identity.encode().decode()})
    if task.fork_pin:
        run.files.remove(task.fork_pin)
    result = _present(ctx, plan, trained, ledger)
    if is_new:
        ctx.run.notify(
            f"{ctx.settings.name} is trained", f"The loss went from {result}.\n{trained.checkpoint.path}"
        )
    return trained


def _present(ctx: Context, plan: TrainingPlan, trained: TrainedModel, ledger: Ledger) -> str:
    steps = trained.steps - trained.first_step
    result = f"{trained.first_loss:.2f} to {trained.final_loss:.2f} in {steps:,} steps"
    if trained.first_step:
        result += f", from the fork's step {trained.first_step:,}"
    if trained.steps < plan.recipe.max_steps:
        result += ", when train.max_time ran out"
    ctx.report.of_step(trained.steps)
    ctx.report.headline("loss", result)
    ctx.outputs(
        **trained.model_dump(include={"first_loss", "final_loss", "steps"}),
        checkpoint=trained.checkpoint.path,
        validation_loss=trained.checkpoint.validation_loss,
        excluded_nodes=kept_off(ledger, ledger.outcomes()),
        skips={str(step): batches for step, batches in trained.checkpoint.skips.items()},
    )
    if skips := trained.checkpoint.skips:
        ctx.report.headline(
            "skipped", f"{sum(skips.values()):,} batches; to repeat the run, set train.skips: {skips}"
        )
    ctx.report.asset(trained.checkpoint.path, step=trained.steps)
    summarize(ctx, ledger)
    return result


def _task(run: Run, plan: TrainingPlan, corpus: Corpus, identity: Identity) -> tuple[TrainingPlan, TrainJob]:
    plan = replace(plan, recipe=identity.applied_to(plan.recipe))
    task = TrainJob(
        name=run.settings.name,
        folder=run.dir,
        settings=plan.settings,
        recipe=plan.recipe,
        corpus=corpus,
        identity=identity.hash,
        gpus=plan.gpus_per_node > 0,
        fork=identity.fork,
        skips=plan.settings.skips,
        network_fix=network_fix(run),
        # The mock's nodes all have one disk.
        local_disk=run.cluster.local_disk and run.cluster.local_disk + "/{node}" * run.cluster.simulated,
    )
    if plan.gpus_per_node or plan.settings.gpu_tflops:
        task.flops_per_token = _sized(plan, task).size.flops_per_token
    return plan, task


def _sized(plan: TrainingPlan, task: TrainJob) -> TrainingPlan:
    """The plan with the tokenizer's vocabulary, for its estimates."""
    return plan.with_vocabulary(task.vocab_size or plan.recipe.model.vocab_size)


def _check_weights(run: Run, corpus: Corpus) -> None:
    weights = run.settings.train.weights
    if weights and corpus.prefixes and len(weights) != len(corpus.prefixes) and not run.dry:
        raise Mistake(
            f"train.weights has {len(weights)} weights, and the data has {len(corpus.prefixes)} shards."
        )
