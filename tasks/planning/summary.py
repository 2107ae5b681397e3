"""A plan in figures, and in words with the rule behind each."""

from typing import Any

from jobs.contract.settings import format_duration, format_money
from tasks.planning.designs import Design
from tasks.planning.planner import Plan
from tasks.recipes.rules import TOKENS_A_PARAMETER
from tasks.reporting.summary import Row
from tasks.train import estimates
from tasks.train.mixture import HARMLESS_EPOCHS
from tasks.train.plan_summary import describe_layout

_GIVEN = "as you gave it"


def in_short(count: float) -> str:
    """Three digits and a unit, as in 1.4T."""
    unit = max((power for power in range(5) if count >= 999.5 * 1000 ** (power - 1)), default=0)
    return (
        f"{count / 1000**unit:,.3g}{' KMBT'[unit]}".strip() if count < 999.5e12 else f"{count / 1e12:,.0f}T"
    )


def figures_of(design: Design, data_tokens: int) -> dict[str, Any]:
    plan, capacity = design.plan, design.capacity
    recipe, counted, spent = plan.recipe, plan.size.parameters, capacity.spent_in(design.seconds)
    return {
        "parameters": counted.total,
        "active_parameters": counted.total - counted.idle,
        "layers": plan.size.shape.layers,
        "hidden": plan.size.shape.hidden,
        "tokens": design.tokens,
        "epochs": float(f"{design.tokens / data_tokens:.3g}") if data_tokens else None,
        "steps": recipe.max_steps,
        "global_batch_size": recipe.global_batch_size,
        "context": recipe.model.context,
        "lr": recipe.optimizer.lr,
        "warmup_steps": recipe.optimizer.warmup_steps,
        "schedule": recipe.optimizer.schedule,
        "nodes": capacity.nodes,
        "gpus": capacity.gpus,
        "mfu": plan.assumed_mfu,
        "goodput": round(capacity.goodput, 4),
        "seconds": int(design.seconds),
        "gpu_hours": int(100 * spent["gpu_hours"]) / 100,
        "cost": int(100 * spent["cost"]) / 100 if capacity.price else None,
    }


def summary_of(plan: Plan, written: dict[str, Any]) -> dict[str, Any]:
    """What `--json` prints. `written` are the keys of `train` that the user gave."""
    others = {name: figures_of(each, plan.data_tokens) for name, each in plan.others.items()}
    return {
        "status": "done",
        "plan": figures_of(plan.chosen, plan.data_tokens),
        "rules": _explained(plan, written),
        "alternatives": others,
        "notes": _notes(plan),
    }


def choices_of(summary: dict[str, Any]) -> list[Row]:
    choices = summary["alternatives"] | {"this plan": summary["plan"]}
    return [
        {
            "choice": name,
            "parameters": in_short(each["parameters"]),
            "tokens": in_short(each["tokens"]),
            "tokens a parameter": f"{each['tokens'] / each['active_parameters']:,.0f}",
            "duration": format_duration(each["seconds"]),
        }
        for name, each in sorted(choices.items(), key=lambda item: item[1]["parameters"])
    ]


def _explained(plan: Plan, written: dict[str, Any]) -> list[Row]:
    laid_out, figures = plan.chosen.plan, figures_of(plan.chosen, plan.data_tokens)
    recipe, settings, capacity = laid_out.recipe, laid_out.settings, plan.chosen.capacity

    def rule(key: str, ours: str) -> str:
        is_given = key in written or key in written.get("optimizer", {})
        return (
            _GIVEN if is_given else f"that of the recipe {written['recipe']}" if "recipe" in written else ours
        )

    lines = {
        "model": (
            f"{in_short(figures['parameters'])}: {figures['layers']} layers, {figures['hidden']:,} wide",
            _why_the_size(plan),
        ),
        "tokens": (f"{in_short(figures['tokens'])} in {figures['steps']:,} steps", _why_the_tokens(plan)),
        "epochs": (f"{figures['epochs'] or 0:g}", f"of about {in_short(plan.data_tokens)} tokens of data"),
        "batch": (
            f"{recipe.global_batch_size:,} x {recipe.model.context:,} tokens",
            rule(
                "global_batch_size", "OLMo's ladder, by size^(2/3) and length^0.38, shared evenly by the GPUs"
            ),
        ),
        "learning rate": (
            f"{figures['lr']:g}",
            rule("lr", "OLMo's ladder, by size^(-1/3), and lower for a longer run or a smaller batch"),
        ),
        "schedule": (
            f"{figures['schedule']}, {figures['warmup_steps']:,} steps of warm-up",
            rule("schedule", "a token of warm-up for each parameter, but at most a tenth of the run"),
        ),
        "layout": (
            describe_layout(laid_out),
            "the least splitting that fits the memory; `tune` measures others",
        ),
        "intervals": (
            f"saves {recipe.checkpoint_every}, validation every {recipe.validate_every:,} steps",
            rule(
                "validate_every",
                "saves follow their cost and the failures, and 20 validations draw the curve",
            ),
        ),
        "duration": (
            f"{format_duration(figures['seconds'])}, {figures['gpu_hours']:,.0f} GPU-hours",
            f"{'a measured' if settings.mfu else 'an assumed'} MFU of {100 * figures['mfu']:.2g}% of "
            f"{estimates.format_peak(settings)}, and {capacity.goodput:.0%} goodput at Llama 3's rate of "
            "failures",
        ),
        "cost": (format_money(figures["cost"] or 0), f"at {format_money(capacity.price)} a node-hour"),
    }
    unknown = {name for name in ("epochs", "cost") if figures[name] is None}
    return [
        {"what": name, "value": value, "rule": why}
        for name, (value, why) in lines.items()
        if name not in unknown
    ]


def _is_short_of_data(plan: Plan) -> bool:
    room = HARMLESS_EPOCHS * plan.data_tokens - plan.chosen.tokens
    return bool(plan.data_tokens) and room < plan.chosen.plan.recipe.tokens_per_step


def _why_the_size(plan: Plan) -> str:
    if plan.fixed:
        return _GIVEN if "size" in plan.fixed else "the largest that the budget can train on those tokens"
    if _is_short_of_data(plan):
        return "the largest that the budget and so little data can train"
    return f"compute-optimal: the largest that fits the GPUs and gets {TOKENS_A_PARAMETER} tokens a parameter"


def _why_the_tokens(plan: Plan) -> str:
    if "tokens" in plan.fixed:
        return _GIVEN
    return (
        f"{HARMLESS_EPOCHS} epochs, since more add little"
        if _is_short_of_data(plan)
        else "what the budget pays for"
    )


def _why_so_little(plan: Plan) -> str:
    if "tokens" in plan.fixed:
        return (
            ", since its length is fixed. To let the plan choose, leave out train.max_steps or the like"
            + ", and train.recipe or train.model" * ("size" in plan.fixed)
            + "."
        )
    return ", as it has no more tokens to train on." if _is_short_of_data(plan) else "."


def _notes(plan: Plan) -> list[str]:
    chosen, capacity, notes = plan.chosen, plan.chosen.capacity, [*plan.chosen.capacity.notes]
    needed = f"The run needs {in_short(chosen.tokens)} tokens, or at least a quarter of that to repeat."
    if not plan.has_data:
        notes.append(f"No data was named, so the run file has the Pile. Put yours in data.source. {needed}")
    elif not plan.data_tokens:
        notes.append(f"The data's size can't be seen from here, and --data-tokens gives it. {needed}")
    spent = capacity.spent_in(chosen.seconds)
    if (
        0
        < (share := max((spent[name] / limit for name, limit in capacity.budget.limits.items()), default=0))
        < 0.8
    ):
        notes += [f"It takes only {share:.0%} of the budget{_why_so_little(plan)}"]
    return [*notes, *filter(None, [chosen.plan.engine.advice(chosen.plan)])]
