"""From a recipe's name and a run's overrides to the values that are trained with."""

from typing import NamedTuple

from jobs.contract.errors import Mistake
from jobs.contract.optimizers import Optimizer
from jobs.contract.recipe import RECIPES_OPTIONS, Recipe
from jobs.contract.train_settings import TrainSettings
from tasks.recipes.rules import named_recipe
from tasks.recipes.shapes import resolve_model
from tasks.train.engines import engine_named


class Start(NamedTuple):
    """Where a fork starts, in its parent's steps and in the tokens that the model had seen by then."""

    step: int
    tokens: int


_FROM_SCRATCH = Start(0, 0)


def resolve_recipe(
    settings: TrainSettings, base: Recipe | None = None, start: Start = _FROM_SCRATCH
) -> Recipe:
    """The recipe under the run's overrides, with every value settled. `base` stands in for its file."""
    recipe = base or named_recipe(settings)
    given = {name: getattr(settings, name) for name in Recipe.model_fields if getattr(settings, name, None)}
    for name in RECIPES_OPTIONS:
        given[name] = getattr(recipe if getattr(settings, name) == "auto" else settings, name)
    given["validation_batch_tokens"] = recipe.validation_batch_tokens or recipe.tokens_per_step
    given["model"] = resolve_model(recipe.model, settings.model.model_dump(exclude_none=True))
    given["optimizer"] = recipe.optimizer.model_copy(update=settings.optimizer.model_dump(exclude_none=True))
    recipe = recipe.model_copy(update=given)
    if settings.max_tokens:
        recipe.max_steps = _steps_for_tokens(settings, recipe, start)
    recipe.optimizer.decay_steps = recipe.optimizer.decay_steps or recipe.max_steps
    if recipe.optimizer.cooldown_steps and recipe.optimizer.schedule != "wsd":
        raise Mistake(
            "train.optimizer.cooldown_steps is for train.optimizer.schedule: wsd. Set that as well."
        )
    recipe.split = [share / sum(recipe.split) for share in recipe.split]
    engine = engine_named(settings.engine)
    if not (settings.pipeline_parallel or engine.pipeline_parallel):
        recipe.pipeline_parallel = 1
    if not (settings.expert_parallel or (engine.expert_parallel and recipe.model.experts)):
        recipe.expert_parallel = 1
    momentum = (
        settings.optimizer.model_dump()["momentum"] if settings.resume_from else recipe.optimizer.momentum
    )
    if recipe.optimizer.name != "muon" and momentum not in (None, Optimizer().momentum):
        raise Mistake("train.optimizer.momentum is Muon's. Set train.optimizer.name to muon, or use beta1.")
    return recipe


def _steps_for_tokens(settings: TrainSettings, recipe: Recipe, start: Start) -> int:
    if other := next((name for name in ("max_steps", "epochs") if getattr(settings, name)), ""):
        raise Mistake(f"train.max_tokens and train.{other} both give the run's length. Set one of them to 0.")
    if start.tokens >= settings.max_tokens:
        raise Mistake(
            f"train.max_tokens is {settings.max_tokens:,}, and counts the {start.tokens:,} that the parent "
            f"had by step {start.step:,}. For so many more, set {start.tokens + settings.max_tokens:,}."
        )
    if settings.max_tokens < recipe.tokens_per_step:
        raise Mistake(
            f"train.max_tokens is {settings.max_tokens:,}, and one step takes {recipe.tokens_per_step:,}. "
            "Give it with its unit, such as 20B."
        )
    return start.step + -(-(settings.max_tokens - start.tokens) // recipe.tokens_per_step)
