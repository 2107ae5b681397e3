"""The plan in words and in figures, for the console, a dry run and the report."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from jobs.contract.pace import snapshots_fit
from jobs.contract.settings import format_duration, format_money
from tasks.lineage.past import past_of
from tasks.reporting.views import Table
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.train import estimates
from tasks.train.engines.base import TrainingPlan
from tasks.train.estimates import format_size
from tasks.train.mixture import HARMLESS_EPOCHS
from tasks.train.plan import Training
from tasks.train.preflight import asked_memory
from tasks.train.resolve import RUN_FILE, is_demo

_TRACED = {
    "width": ("model.hidden", "width"),
    "context": ("model.context", "context"),
    "steps": ("max_steps", "steps"),
    "global_batch_size": ("global_batch_size", "batch"),
    "lr": ("optimizer.lr", "learning rate"),
    "warmup_steps": ("optimizer.warmup_steps", "warm-up"),
    "schedule": ("optimizer.schedule", "schedule"),
    "checkpoint_every": ("checkpoint_every", "saves"),
    "validate_every": ("validate_every", "validations"),
}
"""By its name among the figures, the key of each value whose origin is shown, and its name for people."""


def show_plan(ctx: Context, training: Training, plan: TrainingPlan) -> None:
    """`plan` is the training's, with the tokenizer's vocabulary."""
    training = replace(training, recipe=plan.recipe)
    run, figures = ctx.run, plan_figures(ctx.run, training, plan)
    lines = _describe(plan, figures, is_estimate=run.dry) if figures else _describe_script(plan)
    if (fork := training.fork) and fork.step and "learning rate" in lines:
        lines["learning rate"] += (
            f"; {plan.recipe.optimizer.rate(fork.step + 1):.3g} at step {fork.step + 1:,}"
        )
    ctx.report.publish(
        Table(key="train-plan", title="Plan", rows=[{"": k, "plan": v} for k, v in lines.items()])
    )
    text = "\n".join(f"{name}: {text}" for name, text in lines.items())
    is_sample = run.settings.data.source == "sample" and not run.settings.data.corpora and is_demo(run)
    if run.dry:
        ctx.report.show("train: plan", text)
        ctx.outputs(plan=figures)
    elif plan.gpus_per_node or (figures and not is_sample):
        ctx.report.note(f"The plan:\n{text}")
    if (
        figures
        and training.passes > HARMLESS_EPOCHS
        and not (is_sample or training.phases or training.epochs)
    ):
        ctx.report.note(
            f"Warning: the data is repeated {'about ' * run.dry}{training.passes:,.0f} times, and more than "
            f"{HARMLESS_EPOCHS} epochs add little. Give more data, or fewer steps."
        )
    if plan.gpus_per_node and plan.memory.total > plan.settings.gpu_memory_gb * estimates.GIB:
        remedy = (
            "Lower train.micro_batch_size"
            if plan.recipe.micro_batch_size > 1
            else "Raise train.context_parallel"
        )
        ctx.report.note(f"That may not fit a GPU. {remedy}, or try it with train.rehearse.")


def plan_figures(run: Run, training: Training, plan: TrainingPlan) -> dict[str, Any]:
    """`plan` of `--dry-run --json`. A value that can't be known yet is None. A script has none at all."""
    if not plan.engine.follows_recipe:
        return {}
    recipe, settings = plan.recipe, plan.settings
    figures: dict[str, Any] = {
        "context": recipe.model.context,
        "steps": training.steps_in_time(),
        "max_steps": recipe.max_steps,
        "tokens": training.tokens,
        "epochs": float(f"{training.passes:.3g}") if training.sequences else training.epochs or None,
        "global_batch_size": recipe.global_batch_size,
        "optimizer": recipe.optimizer.name,
        "lr": recipe.optimizer.lr,
        "warmup_steps": recipe.optimizer.warmup_steps,
        "schedule": recipe.optimizer.schedule,
        "checkpoint_every": recipe.checkpoint_every,
        "validate_every": recipe.validate_every,
        "snapshot_every": settings.snapshot_every if _snapshots_fit(run, plan) else 0,
        "hang_timeout": settings.hang_timeout,
        **_size_and_time(training, plan, run.cluster.node_hour_price),
    }
    origins = {name: training.origins[key] for name, (key, _) in _TRACED.items()}
    if figures["steps"] < recipe.max_steps:
        origins["steps"] = training.limit
    unknown = (
        {name for name, origin in origins.items() if origin != RUN_FILE} if past_of(run).no_parent else set()
    )
    if past_of(run).no_parent or (training.epochs and not training.sequences):
        unknown |= {"tokens", "seconds", "gpu_hours", "cost"} | (
            {"steps", "max_steps"} if training.epochs else set()
        )
    if not plan.engine.counts_tokens:
        unknown |= {"tokens", "seconds", "gpu_hours", "cost"}
    if past_of(run).no_parent:
        unknown |= {"parameters", "active_parameters", "epochs"}
    return {name: None if name in unknown else value for name, value in figures.items()} | {
        "origins": origins
    }


def _snapshots_fit(run: Run, plan: TrainingPlan) -> bool:
    """As far as the flow can tell. Where the job asks for no memory, it looks at its nodes' own."""
    memory = asked_memory(run)
    fits = not memory or snapshots_fit(plan.checkpoint_bytes, plan.nodes, memory)
    return plan.settings.asks_for_snapshots or fits


def _size_and_time(training: Training, plan: TrainingPlan, price: float) -> dict[str, Any]:
    figures: dict[str, Any] = dict.fromkeys(
        ("parameters", "active_parameters", "seconds", "gpu_hours", "cost")
    )
    if training.has_model:
        counted = plan.size.parameters
        figures |= {"parameters": counted.total, "active_parameters": counted.total - counted.idle}
    if training.has_model and (plan.gpus_per_node or plan.settings.mfu):
        seconds = estimates.seconds_a_step(
            plan.size.flops_per_token * training.tokens, plan.settings, plan.world_size, plan.assumed_mfu
        )
        is_cut = training.steps_in_time() < plan.recipe.max_steps
        seconds = plan.settings.max_time if is_cut else min(seconds, plan.settings.max_time or seconds)
        figures |= {"seconds": round(seconds, 1), "gpu_hours": round(seconds * plan.world_size / 3600, 2)}
        figures["cost"] = (
            round(seconds / 3600 * (plan.nodes + plan.settings.spares) * price, 2) if price else None
        )
    return figures


def _nodes(plan: TrainingPlan) -> str:
    return f"{plan.nodes:,} node{'s' * (plan.nodes > 1)}" + f" and {plan.settings.spares} on standby" * bool(
        plan.settings.spares
    )


def _describe_script(plan: TrainingPlan) -> dict[str, str]:
    return {
        "script": " ".join(plan.settings.script.run),
        "layout": f"{_nodes(plan)}, {plan.world_size} processes",
    }


def _describe(plan: TrainingPlan, figures: dict[str, Any], is_estimate: bool) -> dict[str, str]:
    settings = plan.settings
    lines = {
        "starts from": settings.resume_from or settings.init_from,
        "model": _describe_model(plan) if figures["parameters"] else "",
        **_describe_course(plan, figures, is_estimate),
        "layout": describe_layout(plan),
        **(_describe_needs(plan, figures) if figures["parameters"] else {}),
        "advice": plan.engine.advice(plan) if figures["parameters"] else "",
        "set by": _describe_origins(figures["origins"]),
    }
    return {name: text for name, text in lines.items() if text}


def _describe_model(plan: TrainingPlan) -> str:
    _, counted, exact = plan.size
    used = f", of which a token uses {counted.total - counted.idle:,}" if counted.idle else ""
    return f"{'' if exact else 'roughly '}{counted.total:,} parameters{used}"


def _describe_course(plan: TrainingPlan, figures: dict[str, Any], is_estimate: bool) -> dict[str, str]:
    recipe, max_time, lines = plan.recipe, plan.settings.max_time, {}
    if figures["steps"] and figures["steps"] < recipe.max_steps:
        lines["steps"] = (
            f"about {figures['steps']:,} of {recipe.max_steps:,}, as {figures['origins']['steps']} ends it"
        )
    elif figures["steps"]:
        lines["steps"] = f"{figures['steps']:,}" + f", or what fits in {format_duration(max_time)}" * bool(
            max_time
        )
    if figures["tokens"] is not None:
        lines["tokens"] = f"{figures['tokens']:,}"
    if figures["epochs"]:
        lines["epochs"] = f"{'about ' * is_estimate}{figures['epochs']:,g}"
    if figures["global_batch_size"] and figures["context"]:
        rows = plan.engine.describe_rows(plan.settings)
        lines["batch"] = f"{recipe.global_batch_size:,} {rows} {recipe.model.context:,} tokens"
    if figures["lr"]:
        curve = f", {figures['schedule']} after {recipe.optimizer.warmup_steps:,} steps of warm-up"
        lines["learning rate"] = (
            f"{figures['lr']:g}"
            + f" for {recipe.optimizer.name}" * (recipe.optimizer.name != "adamw")
            + curve * bool(figures["schedule"])
        )
    every = {"saves": "checkpoint_every", "validations": "validate_every", "snapshots": "snapshot_every"}
    intervals = {name: figures[key] for name, key in every.items() if figures[key]}
    lines["intervals"] = ", ".join(
        f"{name} every {each:,} steps"
        if isinstance(each, int)
        else f"{name} {'every ' * (each != 'auto')}{each}"
        for name, each in intervals.items()
    )
    return lines


def describe_layout(plan: TrainingPlan) -> str:
    recipe, settings = plan.recipe, plan.settings
    layout = [f"{plan.data_parallel_size} data-parallel ({settings.data_parallel})"]
    sizes = {
        "tensor": recipe.tensor_parallel,
        "pipeline": recipe.pipeline_parallel,
        "context": plan.context_parallel,
        "expert": recipe.expert_parallel,
    }
    layout += [f"{size} {name}-parallel" for name, size in sizes.items() if size > 1]
    layout += ["activation checkpointing"] * bool(settings.activation_checkpointing)
    return f"{_nodes(plan)}, {', '.join(layout)}, {settings.precision}"


def _describe_needs(plan: TrainingPlan, figures: dict[str, Any]) -> dict[str, str]:
    settings, count = plan.settings, estimates.checkpoints_at_once(plan.recipe, plan.settings)
    lines = {"disk": f"up to {count} checkpoints of {format_size(plan.checkpoint_bytes)}"}
    if plan.gpus_per_node and (staged := plan.engine.save_bytes(plan)):
        lines["saves"] = f"up to {format_size(staged)} of each node's host memory"
    if figures["snapshot_every"] and (plan.gpus_per_node or settings.asks_for_snapshots):
        proviso = "" if settings.asks_for_snapshots else ", if it has room for them"
        lines["snapshots"] = f"about {format_size(plan.snapshot_bytes)} of each node's host memory{proviso}"
    if plan.gpus_per_node:
        lines["memory"] = (
            f"about {format_size(plan.memory.total)} of each GPU's {settings.gpu_memory_gb:g} GiB"
        )
    if figures["seconds"] is not None:
        lines["duration"] = (
            f"about {format_duration(figures['seconds'])} ({figures['gpu_hours']:,.0f} GPU-hours) at "
            f"{'a measured ' * bool(settings.mfu)}{100 * plan.assumed_mfu:.2g}% of "
            f"{estimates.format_peak(settings)}"
        )
    if figures["cost"] is not None:
        lines["cost"] = f"about {format_money(figures['cost'])}"
    return lines


def _describe_origins(origins: dict[str, str]) -> str:
    by_origin = defaultdict(list)
    for name, (_, label) in _TRACED.items():
        by_origin[origins[name]].append(label)
    return "; ".join(f"{origin} ({', '.join(names)})" for origin, names in by_origin.items())
