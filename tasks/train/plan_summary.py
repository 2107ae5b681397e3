"""The plan in words, for the console, a dry run and the report."""

from collections import defaultdict

from jobs.contract.settings import format_duration
from tasks.reporting.views import Table
from tasks.runtime.context import Context
from tasks.train import estimates
from tasks.train.engines.base import TrainingPlan
from tasks.train.estimates import format_size

_TRACED = {
    "model.hidden": "width",
    "model.context": "context",
    "max_steps": "steps",
    "global_batch_size": "batch",
    "optimizer.lr": "learning rate",
    "checkpoint_every": "saves",
}
"""The values whose origin is shown, with their names for people."""


def show_plan(ctx: Context, plan: TrainingPlan, origins: dict[str, str]) -> None:
    lines = _describe(plan)
    if plan.engine.follows_recipe:
        lines["set by"] = _describe_origins(origins)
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
    nodes = f"{plan.nodes} nodes" + f" and {settings.spares} on standby" * bool(settings.spares)
    if not plan.engine.follows_recipe:
        return {
            "script": " ".join(settings.script.run),
            "layout": f"{nodes}, {plan.world_size} processes",
        }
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
        "layout": f"{nodes}, {', '.join(layout)}, {settings.precision}",
        "disk": f"up to {count} checkpoints of {format_size(plan.checkpoint_bytes)}",
    }
    if plan.gpus_per_node and (staged := plan.engine.save_bytes(plan)):
        lines["saves"] = f"up to {format_size(staged)} of each node's host memory"
    if settings.snapshot_every:
        lines["snapshots"] = f"about {format_size(plan.snapshot_bytes)} of each node's host memory"
    if settings.init_from:
        lines["starts from"] = settings.init_from
        # A dry run looks nothing up, and has only the recipe's own model.
        if not recipe.model.config and settings.model.model_dump()["layers"] is None:
            return {name: lines[name] for name in ("starts from", "layout")}
    if plan.gpus_per_node:
        flops = plan.size.flops_per_token * recipe.tokens_per_step
        seconds = recipe.max_steps * estimates.seconds_a_step(flops, settings, plan.world_size)
        lines["memory"] = (
            f"about {format_size(plan.memory.total)} of each GPU's {settings.gpu_memory_gb:g} GiB"
        )
        lines["duration"] = (
            f"about {format_duration(seconds)} ({seconds * plan.world_size / 3600:,.0f} GPU-hours) at "
            f"{estimates.ASSUMED_MFU:.0%} of {settings.gpu_tflops or estimates.ASSUMED_TFLOPS:g} TFLOP/s"
        )
    return lines


def _describe_origins(origins: dict[str, str]) -> str:
    by_origin = defaultdict(list)
    for key, name in _TRACED.items():
        by_origin[origins[key]].append(name)
    return "; ".join(f"{origin} ({', '.join(names)})" for origin, names in by_origin.items())
