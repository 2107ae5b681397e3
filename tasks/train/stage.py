"""The train stage."""

import math
from collections import Counter
from dataclasses import replace

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.train import StartingWeights, TrainedModel, TrainJob
from jobs.contract.validation import Health
from tasks.lineage.base_model import base_model, keep_base_model
from tasks.lineage.training_state import IDENTITY_FILE, Identity, checkpoint_folders, training_ledger
from tasks.provision.training_site import network_fix
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages
from tasks.settings import RunSettings
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.history import summarize
from tasks.train.identity import new_identity, pin_fork, settle_identity
from tasks.train.mixture import (
    OWN_ORDER,
    check_past,
    hand_over_phases,
    phases_of,
    present_mixture,
    require_phases,
    shard_weights,
    show_mixture,
)
from tasks.train.plan import plan_for
from tasks.train.preflight import check_checkpoints, check_training, show_plan, will_start
from tasks.train.recovery.blame import failures_in, skips_in
from tasks.train.recovery.heal import heal
from tasks.train.recovery.spares import kept_off
from tasks.train.rehearsal import rehearse
from tasks.train.settled import script_files
from tasks.train.starting_weights import starting_weights
from tasks.train.work import is_recorded, train_on


def _packages(settings: RunSettings) -> Packages:
    extras = {"wandb": "wandb"} if settings.train.wandb.project else {}
    extras |= {"lora": "peft"} if settings.train.lora.rank else {}
    extras |= (
        {"fp8": "torchao"} if (settings.train.engine, settings.train.precision) == ("torch", "fp8") else {}
    )
    if "train" in engine_named(settings.train.engine).own_image:
        return Packages(("script",) * (settings.train.engine == "script"), extras, apart=True)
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
        "goodput",
    ),
)
def train(ctx: Context, corpus: Corpus, health: Health | None = None) -> TrainedModel:
    """Train the model, healing around lost nodes, hangs, preemption and time limits.

    Args:
        corpus: What `tokenize` gave.
        health: What `validate` gave. Training keeps off the nodes that it names.
    """
    run = ctx.run
    run.corpus = corpus
    plan, ledger = plan_for(run), training_ledger(run)
    _check_weights(run, corpus)
    if plan.settings.rehearse:
        plan, task = _task(run, plan, corpus, new_identity(run, plan.recipe, corpus))
        _show_plans(ctx, plan, task)
        task.first_weights = _starting_weights(ctx, plan, task)
        return rehearse(ctx, plan, task, health)

    identity = settle_identity(run, plan.recipe, corpus)
    plan, task = _task(run, plan, corpus, identity)
    check_past(run, task.recipe, task.phases)
    excluded: list[str] = []
    unfinished = run.selected("train") and not is_recorded(run, task)
    is_new = run.once("trains", lambda: unfinished)
    if unfinished:
        run.once("plan shown", lambda: _show_plans(ctx, plan, task))
        if task.phases and plan.settings.engine not in OWN_ORDER and not run.dry:
            hand_over_phases(ctx, ledger, task)
        summarize(ctx, ledger)
        reached = check_checkpoints(run) if will_start(run) else 0
        plan, excluded = heal(ctx, ledger, plan, health, outcomes := ledger.outcomes())
        plan, task = _task(run, plan, corpus, identity)
        task.first_weights = None if checkpoint_folders(run) else _starting_weights(ctx, plan, task)
        base = base_model(run)
        task.fork_pin = pin_fork(run, identity.fork or (base.checkpoint if base else None))
        task.evaluate_every, task.failures = run.evaluate_every, failures_in(outcomes)
        task.reached, task.skips = reached, dict(Counter(task.skips) + skips_in(outcomes, identity.hash))
    inputs = script_files(run).inputs() if plan.settings.script.run else {}
    trained = train_on(
        ctx,
        plan,
        task,
        excluded,
        inputs | {IDENTITY_FILE: identity.encode(run.dir, run.files.workdir).decode()},
    )
    if task.fork_pin:
        run.files.remove(task.fork_pin)
    require_phases(run, trained.checkpoint, task.phases)
    present_mixture(ctx, trained.checkpoint, task)
    result = _present(ctx, plan, trained, ledger)
    if is_new:
        ctx.run.notify(
            f"{ctx.settings.name} is trained", f"The loss went from {result}.\n{trained.checkpoint.path}"
        )
    return trained


def _show_plans(ctx: Context, plan: TrainingPlan, task: TrainJob) -> None:
    show_plan(ctx, _sized(plan, task))
    if task.phases and plan.engine.follows_recipe:
        show_mixture(ctx, task)


def _starting_weights(ctx: Context, plan: TrainingPlan, task: TrainJob) -> StartingWeights | None:
    if task.fork or not (base := base_model(ctx.run)):
        return None
    keep_base_model(ctx.run)
    if task.corpus.vocab_size > task.vocab_size:
        raise Mistake(
            f"train.init_from: its tokenizer has {task.corpus.vocab_size:,} tokens, "
            f"and its model {task.vocab_size:,}."
        )
    return starting_weights(ctx, base, plan)


def _present(ctx: Context, plan: TrainingPlan, trained: TrainedModel, ledger: Ledger) -> str:
    steps = trained.steps - trained.first_step
    result = f"{trained.first_loss:.2f} to {trained.final_loss:.2f} in {steps:,} steps"
    if trained.first_step:
        result += f", from the fork's step {trained.first_step:,}"
    if not trained.checkpoint.recent_losses and not plan.engine.follows_recipe:
        result = "nowhere that train.script.progress could read"
    if trained.steps < plan.recipe.max_steps and plan.engine.follows_recipe:
        result += ", when train.max_time ran out"
    ctx.report.of_step(trained.steps)
    ctx.report.headline("loss", result, section="model")
    ctx.outputs(
        **{
            name: loss if math.isfinite(loss := getattr(trained, name)) else None
            for name in ("first_loss", "final_loss")
        },
        steps=trained.steps,
        checkpoint=trained.checkpoint.path,
        validation_loss=trained.checkpoint.validation_loss,
        excluded_nodes=kept_off(ledger, ledger.outcomes()),
        skips={str(step): batches for step, batches in trained.checkpoint.skips.items()},
    )
    if skips := trained.checkpoint.skips:
        ctx.report.headline(
            "skipped",
            f"{sum(skips.values()):,} batches; to repeat the run, set train.skips: {skips}",
            section="time",
        )
    ctx.report.asset(trained.checkpoint.path, step=trained.steps)
    summarize(ctx, ledger)
    return result


def _task(run: Run, plan: TrainingPlan, corpus: Corpus, identity: Identity) -> tuple[TrainingPlan, TrainJob]:
    plan = replace(plan, recipe=identity.applied_to(plan.recipe))
    if (phases := phases_of(run.settings, corpus)) and plan.settings.engine in OWN_ORDER:
        plan = plan.with_settings(weights=shard_weights(corpus, phases))
    task = TrainJob(
        name=run.settings.name,
        folder=run.dir,
        settings=plan.settings,
        recipe=plan.recipe,
        corpus=corpus,
        phases=phases,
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
