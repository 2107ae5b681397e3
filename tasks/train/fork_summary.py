"""Showing what a fork does otherwise than its parent."""

from typing import Any

from blocks.parsing import parse_settings
from jobs.contract.optimizers import DERIVED, Optimizer
from jobs.contract.recipe import Recipe
from tasks.lineage.inheritance import heritable
from tasks.lineage.past import past_of
from tasks.lineage.training_state import Parent, changed_settings, flat
from tasks.reporting.views import Text
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.train.plan import Training

_OF_THE_RECIPE = {"model", "optimizer", "global_batch_size", "max_steps", "split"}


def show_differences(ctx: Context, training: Training) -> None:
    """Once for each flow: before the data is prepared, or in a flow of the user's own before training."""
    if ctx.settings.train.resume_from and not past_of(ctx.run).begun:
        ctx.run.once("differences shown", lambda: _show(ctx, training))


def _show(ctx: Context, training: Training) -> None:
    run, source = ctx.run, ctx.settings.train.resume_from
    if not (parent := past_of(run).parent):
        if run.dry:
            ctx.report.note(
                f"{source} can't be seen from here. What the fork doesn't set will be taken from it."
            )
        return
    start = f"step {training.fork.step:,} of {parent.folder}" if training.fork else source
    changes = differences(run, training, parent)
    told = "but for:" + "".join(f"\n  {each}" for each in changes) if changes else "with no change."
    ctx.report.note(text := f"It forks from {start}, and trains as that run did, {told}")
    ctx.report.publish(Text(key="train-fork", title="Fork", text=text))


def differences(run: Run, training: Training, parent: Parent) -> list[str]:
    theirs = parse_settings(RunSettings, parent.settings)
    before, now = (_values(*each) for each in ((theirs, parent.recipe), (run.settings, training.recipe)))
    given = {*flat(parent.settings), *flat(heritable(run.settings))}
    shown = [key for key in before | now if key in given or key.split(".")[1] in _OF_THE_RECIPE]
    return changed_settings({key: before.get(key) for key in shown}, now)


def _values(settings: RunSettings, recipe: Recipe) -> dict[str, Any]:
    derived = {name for name, field in Optimizer.model_fields.items() if DERIVED in field.metadata}
    resolved = recipe.model_dump(mode="json", include=_OF_THE_RECIPE, exclude={"optimizer": derived})
    resolved["split"] = [round(share, 12) for share in recipe.split]
    shown = settings.shown()
    return flat({"data": shown["data"], "train": shown["train"] | resolved})
