"""A mixture's weights: checking them, planning with them, and handing edited phases to a live job."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

from blocks.job import SETTINGS_FILE
from jobs.contract.data import Corpus, share_of
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.mixture import TOO_LATE, Phase, WantedPhases, first_difference, shares_after
from jobs.contract.recipe import Recipe
from jobs.contract.suggest import did_you_mean
from jobs.contract.train import Checkpoint, TrainJob
from tasks.lineage.training_state import kept_checkpoints
from tasks.reporting.views import Table
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.runtime.work import Attempt
from tasks.settings import RunSettings
from tasks.train.engines import engine_named
from tasks.train.plan import Training

HARMLESS_EPOCHS = 4
"""Muennighoff et al. (2023) found up to four nearly as good as new data."""


def check_mixture(settings: RunSettings) -> None:
    corpora, train = settings.data.corpora, settings.train
    if train.phases and not corpora:
        raise Mistake("train.phases changes the weights of data.corpora, and there are none.")
    if train.weights and corpora:
        raise Mistake(
            "train.weights is for the shards of data.source. Give each of data.corpora a weight instead."
        )
    if train.phases and engine_named(train.engine).orders_data:
        raise Mistake(f"train.phases: the {train.engine} engine orders its data itself, so it has no phases.")
    named = {name for phase in train.phases for name in phase.weights}
    for name in sorted(named - corpora.keys()):
        raise Mistake(f'train.phases: "{name}" is none of data.corpora.{did_you_mean(name, corpora)}')
    weights = {name: corpus.weight for name, corpus in corpora.items()}
    if any(weights.values()) and (
        lacking := [n for n, weight in weights.items() if weight is None and n not in named]
    ):
        raise Mistake(
            f"data.corpora.{lacking[0]} has no weight, and others have. Give it one, which may be 0."
        )
    if set(weights.values()) == {0} and not (train.phases and train.phases[0].from_step == 0):
        raise Mistake("data.corpora: every weight is 0, so there is nothing to train on.")


def phases_of(settings: RunSettings, corpus: Corpus | None) -> list[Phase]:
    """Return the phases, with the first weights in front.

    There are none for one source, or if sizes are needed.
    """
    corpora, later = settings.data.corpora, settings.train.phases
    if not corpora or (later and later[0].from_step == 0):
        return later
    weights = {name: each.weight or 0.0 for name, each in corpora.items()}
    if not any(weights.values()) and corpus:
        weights = {name: own.tokens for name, own in corpus.by_name().items() if corpora[name].weight is None}
    return [Phase(from_step=0, weights=weights), *later] if any(weights.values()) else []


def shard_weights(corpus: Corpus, phases: list[Phase]) -> list[float]:
    shares = shares_after(phases, 0)
    by_name = corpus.by_name().items()
    return [
        float(shares.get(name, 0)) * tokens / own.tokens
        for name, own in by_name
        for tokens in own.shard_tokens
    ]


def check_past(run: Run, recipe: Recipe, max_time: float, phases: list[Phase]) -> None:
    """Refuse other weights for steps that have been saved. An earlier cooldown's will be set aside."""
    kept = kept_checkpoints(run) if phases else []
    if lasting := [each for each in kept if not each.is_cooled_for_another_end(recipe, max_time)]:
        require_phases(run, lasting[-1], phases)


def require_phases(run: Run, checkpoint: Checkpoint, phases: list[Phase]) -> None:
    if problem := checkpoint.phases_problem(phases):
        raise _begun(run, problem)


def _begun(run: Run, problem: str) -> Mistake:
    return Mistake(
        f'run "{run.settings.name}" has begun training, and {problem}.\nNothing was changed. '
        "Put those back, and give the new ones in train.phases, from a step that lies ahead. "
        "A new corpus starts with a weight of 0.",
        Cause.IDENTITY_CHANGED,
    )


def hand_over_phases(ctx: Context, ledger: Ledger, training: Training) -> None:
    """Returns once no live job would train past the step where its phases part from the new ones."""
    run, wanted, path = ctx.run, WantedPhases(phases=training.phases), WantedPhases.path(ctx.run.dir)
    # Once, so that a flow with the earlier phases never writes them back.
    before = run.once("phases handed over", lambda: _replace(run, path, wanted))
    if WantedPhases.if_whole(run.files.read(path), path) not in (wanted, None):
        raise Mistake("another flow has taken this run over, with other train.phases.", Cause.OTHER_REQUEST)
    _, attempt, outcome = ledger.head()
    if not attempt or outcome or (step := _parting(run, attempt, training)) is None:
        return
    while (answer := run.files.read(wanted.answer_path(attempt.job.folder))) is None:
        if not run.dispatcher.is_live(attempt):
            return
        ctx.report.progress(None, f"waiting for job {attempt.job.id} to take the new phases")
        ctx.pause(run.cluster.poll_seconds[0])
    if answer == TOO_LATE:
        run.write(path, before) if before else run.files.remove(path)
        raise _begun(run, f"the weights differ after step {step:,}, which job {attempt.job.id} has passed")
    ctx.report.note(
        f"Job {attempt.job.id} will save step {step:,} and end, and the next goes on with the new phases."
    )


def _replace(run: Run, path: str, wanted: WantedPhases) -> WantedPhases | None:
    if (before := WantedPhases.if_whole(run.files.read(path), path)) != wanted:
        run.write(path, wanted)
    return before


def _parting(run: Run, attempt: Attempt, training: Training) -> int | None:
    """The step after which the attempt's job would train on other weights, if it has such a step."""
    theirs = TrainJob.model_validate_json(run.files.read(f"{attempt.job.folder}/{SETTINGS_FILE}") or b"")
    step = first_difference(theirs.phases, training.phases, training.fork.step if training.fork else 0)
    return step if step is not None and step < theirs.recipe.max_steps else None


def show_mixture(ctx: Context, training: Training, mixture: Corpus) -> None:
    """Refuses a corpus that has a weight and is too small to train on."""
    recipe, planned, rows = training.recipe, _planned_sequences(training), []
    for name, corpus in mixture.by_name().items():
        size = training_sequences(corpus, recipe)
        if planned[name] and not size:
            raise Mistake(
                f"data.corpora.{name} is too small for one sequence of {recipe.model.context:,} tokens."
            )
        epochs = planned[name] / max(size, 1)
        row: dict[str, Any] = {"corpus": name, "weight": _weights(training.phases, name)}
        row["tokens to train on"] = round(planned[name] * recipe.model.context)
        rows.append(
            row if ctx.run.dry else row | {"tokens it has": corpus.tokens, "epochs": float(f"{epochs:.3g}")}
        )
        if epochs > HARMLESS_EPOCHS and not ctx.run.dry:
            ctx.report.note(
                f"Warning: {name} is repeated {epochs:,.1f} times, and more than {HARMLESS_EPOCHS} epochs "
                "add little. Lower its weight, or give it more data."
            )
    ctx.report.publish(Table(key="train-mixture", title="Mixture", rows=rows))
    lines = [
        f"{row['corpus']}: " + ", ".join(f"{key} {_shown(row[key])}" for key in list(row)[1:]) for row in rows
    ]
    ctx.report.show("train: mixture", "\n".join(lines)) if ctx.run.dry else ctx.report.note("\n".join(lines))


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:,}"


def _weights(phases: list[Phase], name: str) -> str:
    return " then ".join(f"{100 * float(phase.shares().get(name, 0)):.3g}%" for phase in phases)


def _planned_sequences(training: Training) -> defaultdict[str, float]:
    first, last = training.fork.step if training.fork else 0, training.recipe.max_steps
    steps = sorted(
        {first, last, *(phase.from_step for phase in training.phases if first < phase.from_step < last)}
    )
    planned = defaultdict[str, float](float)
    for start, stop in pairwise(steps):
        for name, share in shares_after(training.phases, start).items():
            planned[name] += float(share * (stop - start) * training.recipe.global_batch_size)
    return planned


def training_sequences(corpus: Corpus, recipe: Recipe) -> int:
    if corpus.shard_rows:
        return sum(len(share_of(rows, recipe.split, 0)) for rows in corpus.shard_rows)
    sizes = (len(share_of(tokens, recipe.split, 0)) for tokens in corpus.shard_tokens)
    return sum(max(0, size - 1) // recipe.model.context for size in sizes)


def present_mixture(ctx: Context, checkpoint: Checkpoint, task: TrainJob) -> None:
    if (mixing := checkpoint.mixing) is None:
        return
    tokens = {
        part.name: mixing.seen.get(part.name, 0) * task.recipe.model.context for part in task.corpus.parts
    }
    ctx.outputs(tokens_by_corpus=tokens, validation_loss_by_corpus=mixing.validation_losses)
    losses = {name: round(loss, 4) for name, loss in mixing.validation_losses.items()}
    rows = [
        {"corpus": name, "tokens seen": count, "validation loss": losses.get(name, "")}
        for name, count in tokens.items()
    ]
    ctx.report.publish(Table(key="train-by-corpus", title="Training by corpus", rows=rows))
    if losses:
        ctx.report.headline(
            "validation", ", ".join(f"{name} {loss:.2f}" for name, loss in losses.items()), section="model"
        )
