"""What is checked and estimated before anything is submitted."""

from jobs.contract.errors import Mistake
from jobs.contract.settings import format_duration
from tasks.corpus.plan import DataPlan
from tasks.corpus.sources import SYNTHETIC, kind_of
from tasks.reporting.views import Table
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.settings import STAGES
from tasks.train import estimates
from tasks.train.engines.base import TrainingPlan
from tasks.train.history import furthest_save
from tasks.train.identity import check_identity, find_fork
from tasks.train.plan import make_plan
from tasks.train.recipes import resolve_recipe
from tasks.train.work import extent_folder, finished
from tasks.training_state import checkpoint_folders, kept_checkpoints, stored_identity, training_ledger


def plan_for(run: Run, nodes: int = 0) -> TrainingPlan:
    """A plan that the engine accepts, for `nodes` nodes or for as many as the run asks."""
    gpus = 0 if run.cluster.simulated else run.resources("train").gpus_per_node
    plan = make_plan(run.settings.train, gpus, nodes)
    plan.engine.check(plan)
    return plan


def check_training(run: Run) -> None:
    plan = plan_for(run)
    settings = plan.settings
    for later in STAGES[STAGES.index("train") + 1 :]:
        if run.selected(later) and later not in plan.engine.feeds:
            raise Mistake(
                f"the {settings.engine} engine's checkpoints can't feed {later}. Leave it out of stages."
            )
    # A run that goes on from its mirror no longer needs its parent.
    if settings.rehearse or (check_identity(run, plan.recipe) is None and not settings.mirror):
        find_fork(run, plan.recipe)
    if not settings.rehearse:
        _check_extent(run, plan)
    if will_start(run):
        if not (settings.rehearse or settings.mirror):
            check_checkpoints(run)
        _check_disk(run, plan)
        _check_node_count(run, plan)
        _check_weights(run)


def will_start(run: Run) -> bool:
    """Whether training needs a new job: it has none, and hasn't reached the end that the settings ask for."""
    _, attempt, outcome = training_ledger(run).head()
    if attempt and not outcome:
        return False
    identity, settings = stored_identity(run, run.dir), run.settings.train
    return not (identity and finished(run, run.dir, identity.hash, resolve_recipe(settings), settings))


def refuse_another_extent(run: Run) -> None:
    """A live job trains to the end that it was given, and a flow with another can't follow it."""
    _, attempt, outcome = training_ledger(run).head()
    if not (
        attempt and not outcome and run.selected("train") and (identity := stored_identity(run, run.dir))
    ):
        return
    wanted = extent_folder(run.dir, identity.hash, resolve_recipe(run.settings.train), run.settings.train)
    if attempt.records != f"{wanted}/records" and run.dispatcher.is_live(attempt):
        raise Mistake(
            f"train: job {attempt.job.id} is training with another train.max_steps or train.max_time. "
            "Wait for it, or stop it with `pretrain-flows cancel`."
        )


def check_checkpoints(run: Run) -> int:
    """Refuse to begin again where checkpoints were saved and are gone. Returns the furthest step saved."""
    reached = furthest_save(run, training_ledger(run))
    if reached and not run.intact(dict(enumerate(kept_checkpoints(run)))):
        raise Mistake(
            f'run "{run.settings.name}" had saved step {reached:,}, and {run.dir}/checkpoints has no whole '
            "checkpoint now, so nothing was started.\nPut one back there, or choose another name to train "
            "from the beginning.",
            "checkpoints_lost",
        )
    return reached


def show_plan(ctx: Context, plan: TrainingPlan) -> None:
    lines = _describe(plan)
    ctx.report.publish(
        Table(key="train-plan", title="Plan", rows=[{"": k, "plan": v} for k, v in lines.items()])
    )
    if ctx.run.dry:
        ctx.report.show("train: plan", "\n".join(f"{name}: {text}" for name, text in lines.items()))
    elif plan.gpus_per_node:
        ctx.report.note(". ".join(f"{name.capitalize()}: {text}" for name, text in lines.items()) + ".")
    if plan.gpus_per_node and plan.memory.total > plan.settings.gpu_memory_gb * estimates.GIB:
        ctx.report.note(
            "That may not fit a GPU. Lower train.micro_batch_size, or try it with train.rehearse."
        )


def _describe(plan: TrainingPlan) -> dict[str, str]:
    recipe, settings = plan.recipe, plan.settings
    layout = [f"{plan.data_parallel_size} data-parallel ({settings.data_parallel})"]
    sizes = {
        "tensor": recipe.tensor_parallel,
        "pipeline": recipe.pipeline_parallel,
        "context": plan.context_parallel,
    }
    layout += [f"{size} {name}-parallel" for name, size in sizes.items() if size > 1]
    layout += ["activation checkpointing"] * bool(settings.activation_checkpointing)
    _, counted, exact = plan.size
    parameters = f"{counted.total:,} parameters"
    parameters += f", of which a token uses {counted.total - counted.idle:,}" if counted.idle else ""
    count = estimates.checkpoints_at_once(recipe, settings)
    lines = {
        "model": parameters if exact else f"roughly {parameters}",
        "steps": f"{recipe.max_steps:,} of {recipe.tokens_per_step:,} tokens",
        "layout": f"{plan.nodes} nodes, {', '.join(layout)}, {settings.precision}",
        "disk": f"up to {count} checkpoints of {_size(estimates.checkpoint_bytes(counted))}",
    }
    if plan.gpus_per_node:
        flops = plan.size.flops_per_token * recipe.tokens_per_step
        seconds = recipe.max_steps * estimates.seconds_a_step(flops, settings, plan.world_size)
        lines["memory"] = f"about {_size(plan.memory.total)} of each GPU's {settings.gpu_memory_gb:g} GiB"
        lines["duration"] = (
            f"about {format_duration(seconds)} ({seconds * plan.world_size / 3600:,.0f} GPU-hours) at "
            f"{estimates.ASSUMED_MFU:.0%} of {settings.gpu_tflops or estimates.ASSUMED_TFLOPS:g} TFLOP/s"
        )
    return lines


def _check_extent(run: Run, plan: TrainingPlan) -> None:
    kept = kept_checkpoints(run)
    if kept and kept[-1].step > plan.recipe.max_steps:
        raise Mistake(
            f"train.max_steps is {plan.recipe.max_steps}, and this run is at step {kept[-1].step} already. "
            f"Set it to {kept[-1].step} or more. convert.checkpoint picks an earlier checkpoint."
        )


def _check_node_count(run: Run, plan: TrainingPlan) -> None:
    resources, settings = run.resources("train"), plan.settings
    chosen_elsewhere = any(
        word.startswith(("-p", "--partition", "-M", "--cluster")) for word in resources.sbatch_args
    )
    if chosen_elsewhere or getattr(run.cluster, "autoscaling", False):
        return
    try:
        count = len(run.nodes.list(resources.partition))
    except Mistake:
        # Listing nodes may take a permission that training doesn't.
        return
    if 0 < count < (needed := settings.min_nodes or settings.nodes):
        where = f'partition "{resources.partition}"' if resources.partition else "the cluster"
        key = "min_nodes" if settings.min_nodes else "nodes"
        raise Mistake(
            f"train.{key} is {needed}, and {where} has {count} nodes, so training can never start.\n"
            "Lower it, or choose another partition."
        )


def _check_weights(run: Run) -> None:
    """Before tokenizing, as far as the listing tells: a shard that gives no tokens takes no weight."""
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
    counted = plan.with_vocabulary(2).size.parameters
    count = 2 if plan.settings.rehearse else estimates.checkpoints_at_once(plan.recipe, plan.settings)
    more = max(1, count - len(checkpoint_folders(run)))
    needed, free = more * estimates.checkpoint_bytes(counted), run.files.free_bytes(run.dir)
    if needed > free:
        raise Mistake(
            f"{more} checkpoints need {_size(needed)}, and {run.cluster.workdir} has {_size(free)}. "
            "Free some space, or lower train.keep_checkpoints.",
            "disk_full",
        )


def _size(count: float) -> str:
    return f"{count / estimates.GIB:,.1f} GiB" if count >= estimates.GIB else f"{count / (1 << 20):,.0f} MiB"
