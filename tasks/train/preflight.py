"""What is checked before anything is submitted."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from blocks.mock.settings import MockSettings
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.script import SCRIPT_FOLDER
from jobs.contract.train import Checkpoint
from jobs.contract.train_settings import TrainSettings
from tasks.data.plan import DataPlan
from tasks.data.sources import SYNTHETIC, kind_of
from tasks.lineage.past import past_of, visible
from tasks.lineage.training_state import (
    checkpoint_folders,
    has_saved,
    kept_checkpoints,
    stored_identity,
    training_ledger,
)
from tasks.runtime.run import Run
from tasks.train import estimates
from tasks.train.alignment import check_alignment
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.estimates import format_size
from tasks.train.history import furthest_save
from tasks.train.identity import check_identity, find_fork
from tasks.train.mixture import check_mixture, check_past
from tasks.train.plan import Training
from tasks.train.recovery.in_place import check_in_place
from tasks.train.resolve import resolve
from tasks.train.slips import refuse_slips, refuse_the_sample_unasked
from tasks.train.work import extent_folder, finished


def check_training(run: Run) -> None:
    past = past_of(run)
    if past.begun and past.begun.averaged:
        raise Mistake(
            f'run "{run.settings.name}" is an average, which can\'t be trained on. '
            "Choose another name, and give this one as train.init_from."
        )
    # A run that goes on from its mirror no longer needs its parent.
    if past.no_parent and past.is_new and not run.dry:
        raise past.no_parent
    training = resolve(run)
    check_alignment(run)
    # A sweep trains nothing itself, and its runs may set what it leaves out.
    if is_new := past.is_new and not run.settings.sweep.vary:
        refuse_slips(run, training)
    with _blaming_missing_nodes(run):
        plan, settings = training.plan, training.plan.settings
    check_mixture(run.settings)
    check_in_place(run, settings)
    _check_host_memory(run, plan)
    if settings.rehearse or (check_identity(run, training) is None and (past.is_new or not settings.mirror)):
        find_fork(run, training)
    _check_data_fits(run, plan)
    if not settings.rehearse and plan.engine.follows_recipe:
        # A dry run doesn't know the steps of a length in epochs.
        _check_extent(run if training.epochs else visible(run) or run, plan)
        check_past(run, plan.recipe, settings.max_time, training.phases)
    if will_start(run, training):
        if not (settings.rehearse or settings.mirror):
            check_checkpoints(run)
        _check_disk(run, plan)
        _check_node_count(run, settings, _listed_nodes(run))
        _check_weights(run)
    if is_new:
        refuse_the_sample_unasked(run)


def will_start(run: Run, training: Training) -> bool:
    """Whether training needs a new job: it has none, and hasn't reached the end that the settings ask for."""
    _, attempt, outcome = training_ledger(run).head()
    if attempt and not outcome:
        return False
    identity = stored_identity(run, run.dir)
    return not (
        identity and finished(run, run.dir, identity.hash, training.under(identity).recipe, training.settings)
    )


def refuse_another_extent(run: Run) -> None:
    """A live job trains to the end that it was given, and a flow with another can't follow it."""
    _, attempt, outcome = training_ledger(run).head()
    if not (
        attempt and not outcome and run.selected("train") and (identity := stored_identity(run, run.dir))
    ):
        return
    training = resolve(run).under(identity)
    wanted = extent_folder(run, run.dir, identity.hash, training.recipe, training.settings)
    if attempt.records != f"{wanted}/records" and run.dispatcher.is_live(attempt):
        raise Mistake(
            f"train: job {attempt.job.id} is training with another train.max_steps or train.max_time"
            f"{', or another budget' * bool(run.settings.budget.limits)}"
            f"{', or another script' * bool(training.settings.script.run)}. "
            "Wait for it, or stop it with `pretrain-flows cancel`."
        )


def check_checkpoints(run: Run) -> int:
    """Refuse to begin again where checkpoints were saved and are gone. Returns the furthest step saved."""
    reached = furthest_save(run, training_ledger(run))
    is_script = not engine_named(run.settings.train.engine).follows_recipe
    if reached and not (has_saved(run) if is_script else run.intact(dict(enumerate(kept_checkpoints(run))))):
        folder = f"{run.dir}/{SCRIPT_FOLDER if is_script else 'checkpoints'}"
        raise Mistake(
            f'run "{run.settings.name}" had saved step {reached:,}, and {folder} has no whole '
            "checkpoint now, so nothing was started.\nPut one back there, or choose another name to train "
            "from the beginning.",
            Cause.CHECKPOINTS_LOST,
        )
    return reached


def _check_extent(run: Run, plan: TrainingPlan) -> None:
    kept = kept_checkpoints(run)
    if kept and kept[-1].step > plan.recipe.max_steps:
        cools = plan.recipe.optimizer.cooldown and not kept[-1].is_cooled
        advice = (
            "Raise it, so that its cooldown lies ahead" if cools else f"Set it to {kept[-1].step} or more"
        )
        length = f"train.max_steps is {plan.recipe.max_steps}"
        if plan.settings.max_tokens:
            length, advice = f"train.max_tokens gives {plan.recipe.max_steps} steps", "Raise it"
        raise Mistake(
            f"{length}, and this run is at step {kept[-1].step} already. "
            f"{advice}. convert.checkpoint picks an earlier checkpoint."
        )
    _check_cooldown(run, plan, kept)
    _check_timed_cooldown(run, plan, kept)
    if kept and plan.recipe.optimizer.schedule == "linear" and (identity := stored_identity(run, run.dir)):
        optimizer = identity.applied_to(plan.recipe).optimizer
        if not optimizer.min_lr_ratio and plan.recipe.max_steps > optimizer.decay_steps:
            raise Mistake(
                f"this run's learning rate is 0 from step {optimizer.decay_steps:,} on, so more steps would "
                "learn nothing.\nPut its length back, and start another run with train.init_from."
            )


def _check_cooldown(run: Run, plan: TrainingPlan, kept: list[Checkpoint]) -> None:
    """A cooldown that has moved must start from a step that still had the full rate."""
    if not (kept and plan.recipe.optimizer.cooldown and (identity := stored_identity(run, run.dir))):
        return
    wanted = identity.applied_to(plan.recipe).optimizer.cooldown
    stable = [each.step for each in kept if not each.is_cooled] or (
        [identity.fork.step] if identity.fork else []
    )
    if not wanted or kept[-1].cooldown == wanted:
        return
    if not stable:
        raise Mistake(
            f"train.max_steps: {run.dir}/checkpoints has no step from before its cooldown to go on from. "
            "Put the earlier length back, or fork it with train.resume_from."
        )
    if stable[-1] > wanted[0]:
        raise Mistake(
            f"train.max_steps: the cooldown would start after step {wanted[0]:,}, and the run has had the "
            f"full rate up to step {stable[-1]:,}. Raise it, or lower train.optimizer.cooldown_steps."
        )


def _check_timed_cooldown(run: Run, plan: TrainingPlan, kept: list[Checkpoint]) -> None:
    timed = kept[-1].timed_cooldown if kept else None
    is_undone = timed and not timed.suits(plan.settings.max_time, plan.recipe.max_steps)
    if timed and is_undone and all(each.step > timed.start for each in kept):
        raise Mistake(
            f"train.max_time: {run.dir}/checkpoints no longer has step {timed.start:,}, from before its "
            "cooldown. Put the earlier limit back, or fork it with train.resume_from."
        )


def _check_data_fits(run: Run, plan: TrainingPlan) -> None:
    data, settings = run.settings.data, plan.settings
    if data.format == "chat" and not plan.engine.takes_chats:
        raise Mistake(f"data.format: chat is for the torch engine, and train.engine is {settings.engine}.")
    needs_text = (settings.init_from and plan.engine.follows_recipe) or data.format == "chat"
    if kind_of(data) == SYNTHETIC and needs_text:
        raise Mistake("train.init_from and chats need real data, and data.source is synthetic.")
    has_dropout = plan.recipe.model.dropout or run.settings.train.model.model_dump()["dropout"]
    if (plan.recipe.document_masking or data.format == "chat") and plan.gpus_per_node:
        if has_dropout:
            raise Mistake("On GPUs, attention within documents needs train.model.dropout=0.")
        config = plan.recipe.model.config if isinstance(plan.recipe.model.config, dict) else {}
        if key := next((key for key in ("attention_dropout", "attn_pdrop") if config.get(key)), ""):
            raise Mistake(f"On GPUs, attention within documents needs {key}: 0 in train.model.config.")


@contextmanager
def _blaming_missing_nodes(run: Run) -> Iterator[None]:
    """That training can't be laid out on nodes which don't exist is beside the point."""
    try:
        yield
    except Mistake:
        _check_node_count(run, run.settings.train, _known_nodes(run) or _listed_nodes(run))
        raise


def _known_nodes(run: Run) -> int:
    """The mock's settings say how many it has, so that even a dry run can tell."""
    return len(run.cluster.node_names()) if isinstance(run.cluster, MockSettings) else 0


def _listed_nodes(run: Run) -> int:
    """0 where it isn't known."""
    resources = run.resources("train")
    chosen_elsewhere = any(
        word.startswith(("-p", "--partition", "-M", "--cluster")) for word in resources.sbatch_args
    )
    if chosen_elsewhere or getattr(run.cluster, "autoscaling", False):
        return 0
    try:
        return len(run.nodes.list(resources.partition))
    except Mistake:
        # Listing nodes may take a permission that training doesn't.
        return 0


def _check_node_count(run: Run, settings: TrainSettings, count: int) -> None:
    resources = run.resources("train")
    if 0 < count < (needed := settings.min_nodes or settings.nodes):
        where = f'partition "{resources.partition}"' if resources.partition else "the cluster"
        key = "min_nodes" if settings.min_nodes else "nodes"
        raise Mistake(
            f"train.{key} is {needed}, and {where} has {count} nodes, so training can never start.\n"
            "Lower it, or choose another partition."
        )
    if 0 < count < needed + settings.spares:
        raise Mistake(
            f"train.spares is {settings.spares}, and only {count - needed} of the {count} nodes are left. "
            "Lower it or train.nodes."
        )


def asked_memory(run: Run) -> float:
    """The bytes that the job asks for on each node, or 0 if it doesn't say."""
    given = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)I?B?", run.resources("train").memory.upper())
    # A bare number is in megabytes, and 0 is all of the node's.
    return float(given[1]) * 1024 ** (1 + "KMGT".index(given[2] or "M")) if given else 0


def _check_host_memory(run: Run, plan: TrainingPlan) -> None:
    if (asked := asked_memory(run)) and plan.host_bytes > asked:
        needs = "Saves and train.snapshot_every need" if plan.settings.asks_for_snapshots else "A save needs"
        raise Mistake(
            f"{needs} {format_size(plan.host_bytes)} of each node's memory, and the job asks for "
            f"{format_size(asked)}. Raise resources.train.memory."
        )


def _check_weights(run: Run) -> None:
    """Check the number of weights against the listing, before tokenizing. An empty shard takes no weight."""
    weights, data = run.settings.train.weights, run.settings.data
    if not weights or run.dry or kind_of(data) == SYNTHETIC or not (plan := DataPlan(run)).untokenized:
        return
    filled = sum(any(file.size for file in shard.files) for shard in plan.shards)
    if not (0 if data.exclude_subsets else filled) <= len(weights) <= len(plan.shards):
        raise Mistake(
            f"train.weights has {len(weights)} weights, and the data has {len(plan.shards)} shards."
        )


def _check_disk(run: Run, plan: TrainingPlan) -> None:
    # Only the tokenizer can tell the vocabulary, so this counts what is certain.
    each = plan.with_vocabulary(2).checkpoint_bytes
    count = 2 if plan.settings.rehearse else estimates.checkpoints_at_once(plan.recipe, plan.settings)
    more = max(1, count - len(checkpoint_folders(run)))
    needed, free = more * each, run.files.free_bytes(run.dir)
    if needed > free:
        raise Mistake(
            f"{more} checkpoints need {format_size(needed)}, and {run.cluster.workdir} has "
            f"{format_size(free)}. Free some space, or lower train.keep_checkpoints.",
            Cause.DISK_FULL,
        )
