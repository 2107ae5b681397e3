"""The train stage."""

from dataclasses import replace

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.train import TrainedModel, TrainJob
from jobs.contract.validation import Health
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.train.heal import heal
from tasks.train.history import summarize
from tasks.train.identity import IDENTITY_FILE, Identity, new_identity, settle_identity
from tasks.train.plan import Plan
from tasks.train.preflight import check_training, plan_for, show_plan
from tasks.train.rehearsal import rehearse
from tasks.train.state import training_ledger
from tasks.train.work import is_recorded, train_on


@stage(check=check_training)
def train(run: Run, corpus: Corpus, health: Health | None) -> TrainedModel:
    """Train the model, healing around lost nodes, hangs, preemption and time limits."""
    plan, ledger = plan_for(run), training_ledger(run)
    _check_weights(run, corpus)
    if plan.settings.rehearse:
        plan, task = _task(run, plan, corpus, new_identity(run, plan.recipe, corpus))
        show_plan(run, _sized(plan, task))
        return rehearse(run, plan, task, health)

    identity = settle_identity(run, plan.recipe, corpus)
    plan, task = _task(run, plan, corpus, identity)
    excluded: list[str] = []
    if not (run.report.muted or is_recorded(run, task)):
        if not run.report.stage_state.jobs:
            show_plan(run, _sized(plan, task))
        summarize(run, ledger)
        plan, excluded = heal(run, ledger, plan, health)
        plan, task = _task(run, plan, corpus, identity)
    trained = train_on(run, plan, task, excluded, {IDENTITY_FILE: identity.encode().decode()})

    result = f"{trained.first_loss:.2f} to {trained.final_loss:.2f} in {trained.steps:,} steps"
    if trained.steps < plan.recipe.max_steps:
        result += ", when train.max_time ran out"
    run.report.headline("loss", result)
    run.outputs(
        **trained.model_dump(include={"first_loss", "final_loss", "steps"}),
        checkpoint=trained.checkpoint.path,
        excluded_nodes=list(ledger.excluded()),
    )
    summarize(run, ledger)
    if run.report.stage_state.jobs:
        run.notify(
            f"{run.settings.name} is trained", f"The loss went from {result}.\n{trained.checkpoint.path}"
        )
    return trained


def _task(run: Run, plan: Plan, corpus: Corpus, identity: Identity) -> tuple[Plan, TrainJob]:
    plan = replace(plan, recipe=identity.applied_to(plan.recipe))
    return plan, TrainJob(
        name=run.settings.name,
        folder=run.dir,
        settings=plan.settings,
        recipe=plan.recipe,
        corpus=corpus,
        identity=identity.hash,
        gpus=plan.gpus_per_node > 0,
        fork=identity.fork,
    )


def _sized(plan: Plan, task: TrainJob) -> Plan:
    """The plan with the tokenizer's vocabulary, for its estimates."""
    vocab_size = task.vocab_size or plan.recipe.model.vocab_size
    return plan.with_recipe(model=plan.recipe.model.model_copy(update={"vocab_size": vocab_size}))


def _check_weights(run: Run, corpus: Corpus) -> None:
    weights = run.settings.train.weights
    if weights and corpus.prefixes and len(weights) != len(corpus.prefixes) and not run.dry:
        raise Mistake(
            f"train.weights has {len(weights)} weights, and the data has {len(corpus.prefixes)} shards."
        )
