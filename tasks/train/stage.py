"""The train stage."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.train import Allowance, RewardModel, StartingWeights, TrainedModel, TrainJob, vocabulary_of
from jobs.contract.validation import Health
from tasks.lineage.base_model import base_model
from tasks.lineage.past import past_of, visible
from tasks.lineage.training_state import (
    IDENTITY_FILE,
    Identity,
    checkpoint_folders,
    milestones_of,
    trained_on,
    training_ledger,
)
from tasks.provision.training_site import network_fix
from tasks.reporting.views import Table
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages
from tasks.settings import RunSettings
from tasks.train.alignment import present_alignment
from tasks.train.budget import allowance_of
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.fork_summary import show_differences
from tasks.train.history import summarize
from tasks.train.identity import new_identity, pin_fork, settle_identity
from tasks.train.mixture import (
    check_past,
    hand_over_phases,
    present_mixture,
    require_phases,
    show_mixture,
)
from tasks.train.plan import Training
from tasks.train.plan_summary import show_plan
from tasks.train.preflight import check_checkpoints, check_training, will_start
from tasks.train.provenance import keep_ingredients
from tasks.train.recovery.blame import failures_in, skips_in
from tasks.train.recovery.heal import heal
from tasks.train.recovery.spares import kept_off
from tasks.train.rehearsal import rehearse
from tasks.train.resolve import resolve, sent_files
from tasks.train.slips import refuse_slips_of_length
from tasks.train.starting_weights import reward_models, starting_weights
from tasks.train.work import finished, train_on


@dataclass(frozen=True)
class _Start:
    """What the run's past adds to the next job. `TrainJob` explains the fields of the same names."""

    plan: TrainingPlan
    """It may have fewer nodes or spares than were asked for."""
    excluded: list[str] = field(default_factory=list)
    first_weights: StartingWeights | None = None
    reward_models: dict[str, RewardModel] = field(default_factory=dict)
    fork_pin: str = ""
    reached: int = 0
    failures: int = 0
    allowance: Allowance | None = None
    earlier_milestones: dict[int, int] = field(default_factory=dict)
    skips: Counter[int] = field(default_factory=Counter)


def _packages(settings: RunSettings) -> Packages:
    own = engine_named(settings.train.engine).packages(settings.train)
    return replace(own, extras=own.extras | ({"wandb": "wandb"} if settings.train.wandb.project else {}))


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
    run, ledger = ctx.run, training_ledger(ctx.run)
    asked = resolve(run, corpus)
    _check_weights(run, corpus)
    identity = (new_identity if asked.settings.rehearse else settle_identity)(run, asked, corpus)
    training = asked.under(identity)
    refuse_slips_of_length(run, training)
    if training.settings.rehearse:
        _show_plans(ctx, training, corpus)
        start = _Start(training.plan, first_weights=starting_weights(ctx, training, corpus))
        return rehearse(ctx, start.plan, _job(run, training, corpus, identity, start), health)

    start = _Start(training.plan)
    check_past(run, training.recipe, training.settings.max_time, training.phases)
    unfinished = run.selected("train") and not finished(
        run, run.dir, identity.hash, training.recipe, training.settings
    )
    is_new = run.once("trains", lambda: unfinished)
    if unfinished:
        run.once("plan shown", lambda: _show_plans(ctx, training, corpus))
        start = _prepare_start(ctx, training, corpus, identity, health)
    job = _job(run, training, corpus, identity, start)
    if unfinished and not run.dry:
        run.once("ingredients kept", lambda: keep_ingredients(run, job))
    inputs = sent_files(run).inputs() if training.engine.takes_files else {}
    inputs |= {IDENTITY_FILE: identity.encode(run.dir, run.files.workdir).decode()}
    trained = train_on(ctx, start.plan, job, start.excluded, inputs)
    if start.fork_pin:
        run.files.remove(start.fork_pin)
    require_phases(run, trained.checkpoint, training.phases)
    present_mixture(ctx, trained.checkpoint, job)
    result = _present(ctx, start.plan, trained, ledger, training.limit)
    if is_new:
        run.notify(
            f"{ctx.settings.name} is trained", f"The loss went from {result}.\n{trained.checkpoint.path}"
        )
    return trained


def _prepare_start(
    ctx: Context, training: Training, corpus: Corpus, identity: Identity, health: Health | None
) -> _Start:
    """Heal what the last attempt left, and gather what the next one starts from."""
    run, ledger = ctx.run, training_ledger(ctx.run)
    if training.phases and not training.engine.orders_data and not run.dry:
        hand_over_phases(ctx, ledger, training)
    summarize(ctx, ledger)
    reached = check_checkpoints(run) if (starts := will_start(run, training)) else 0
    plan, excluded = heal(ctx, ledger, training.plan, health, outcomes := ledger.outcomes())
    base = base_model(run)
    needs_base = training.engine.always_reads_base or not checkpoint_folders(run)
    return _Start(
        plan,
        excluded,
        first_weights=starting_weights(ctx, training, corpus) if needs_base else None,
        reward_models=reward_models(ctx),
        fork_pin=pin_fork(run, identity.fork or (base.checkpoint if base else None)),
        reached=reached,
        failures=failures_in(outcomes),
        allowance=None if run.dry else allowance_of(run, plan, starts),
        earlier_milestones=milestones_of(run).earlier,
        skips=skips_in(outcomes, identity.hash),
    )


def _job(run: Run, training: Training, corpus: Corpus, identity: Identity, start: _Start) -> TrainJob:
    plan = start.plan
    counts_flops = plan.gpus_per_node or plan.settings.gpu_tflops
    return TrainJob(
        name=run.settings.name,
        folder=run.dir,
        settings=plan.settings,
        recipe=plan.recipe,
        corpus=corpus,
        phases=training.phases,
        identity=identity.hash,
        gpus=plan.gpus_per_node > 0,
        fork=identity.fork,
        first_weights=start.first_weights,
        reward_models=start.reward_models,
        trained_rows=identity.trained_rows,
        reached=start.reached,
        skips=dict(Counter(plan.settings.skips) + start.skips),
        failures=start.failures,
        allowance=start.allowance,
        earlier_milestones=start.earlier_milestones,
        evaluate_every=0 if plan.settings.rehearse else run.evaluate_every,
        fork_pin=start.fork_pin,
        flops_per_token=_sized(plan, corpus).size.flops_per_token if counts_flops else 0,
        network_fix=network_fix(run),
        # The mock's nodes all have one disk.
        local_disk=run.cluster.local_disk and run.cluster.local_disk + "/{node}" * run.cluster.simulated,
    )


def _show_plans(ctx: Context, training: Training, corpus: Corpus) -> None:
    show_differences(ctx, training)
    parent, seen = past_of(ctx.run).parent, visible(ctx.run)
    # A dry run has only a placeholder for the tokenizer that a fork takes over.
    theirs = trained_on(seen, parent.folder) if ctx.run.dry and parent and seen else None
    show_plan(ctx, training, _sized(training.plan, theirs or corpus))
    if training.phases and training.engine.follows_recipe:
        show_mixture(ctx, training, corpus)


def _present(ctx: Context, plan: TrainingPlan, trained: TrainedModel, ledger: Ledger, limit: str) -> str:
    steps = trained.steps - trained.first_step
    result = f"{trained.first_loss:.2f} to {trained.final_loss:.2f} in {steps:,} steps"
    if trained.first_step:
        result += f", from the fork's step {trained.first_step:,}"
    if not trained.checkpoint.recent_losses and not plan.engine.follows_recipe:
        result = "nowhere that train.script.progress could read"
    if trained.steps < plan.recipe.max_steps and plan.engine.follows_recipe:
        timed = trained.checkpoint.timed_cooldown
        result += f", when {limit} ran out"
        result += f", with a cooldown from step {timed.start:,}" if timed and timed.end > timed.start else ""
    ctx.report.of_step(trained.steps)
    ctx.report.headline("loss", result, section="model")
    ctx.outputs(
        **{
            name: loss if math.isfinite(loss := getattr(trained, name)) else None
            for name in ("first_loss", "final_loss")
        },
        steps=trained.steps,
        tokens=trained.tokens_seen if plan.engine.follows_recipe else None,
        validation_bits_per_byte=trained.checkpoint.validation_bits_per_byte,
        checkpoint=trained.checkpoint.path,
        validation_loss=trained.checkpoint.validation_loss,
        excluded_nodes=kept_off(ledger, ledger.outcomes()),
        skips={str(step): batches for step, batches in trained.checkpoint.skips.items()},
    )
    _present_by_position(ctx, trained.checkpoint.validation_by_position)
    if alignment := trained.checkpoint.alignment:
        present_alignment(ctx, alignment)
    if skips := trained.checkpoint.skips:
        ctx.report.headline(
            "skipped",
            f"{sum(skips.values()):,} batches; to repeat the run, set train.skips: {skips}",
            section="time",
        )
    ctx.report.asset(trained.checkpoint.path, step=trained.steps)
    summarize(ctx, ledger)
    return result


def _present_by_position(ctx: Context, losses: dict[str, float]) -> None:
    if losses:
        ctx.outputs(validation_by_position=losses)
        rows = [{"positions": band, "loss": round(loss, 4)} for band, loss in losses.items()]
        ctx.report.publish(Table(key="train-by-position", title="Validation loss by position", rows=rows))


def _sized(plan: TrainingPlan, corpus: Corpus) -> TrainingPlan:
    """The plan with the tokenizer's vocabulary, for its estimates."""
    return plan.with_vocabulary(vocabulary_of(plan.recipe, corpus) or plan.recipe.model.vocab_size)


def _check_weights(run: Run, corpus: Corpus) -> None:
    weights = run.settings.train.weights
    if weights and corpus.prefixes and len(weights) != len(corpus.prefixes) and not run.dry:
        raise Mistake(
            f"train.weights has {len(weights)} weights, and the data has {len(corpus.prefixes)} shards."
        )
