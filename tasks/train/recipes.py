"""From a recipe's name and a run's overrides to the values that are trained with."""

from jobs.contract.errors import Mistake
from jobs.contract.recipe import Recipe
from jobs.contract.train_settings import TrainSettings
from tasks.recipes.rules import named_recipe
from tasks.recipes.shapes import resolve_model
from tasks.train.engines import engine_named


def resolve_recipe(settings: TrainSettings, base: Recipe | None = None) -> Recipe:
    """The recipe under the run's overrides, with every value settled. `base` stands in for its file."""
    recipe = base or named_recipe(settings)
    given = {name: getattr(settings, name) for name in Recipe.model_fields if getattr(settings, name, None)}
    given["validation_batch_tokens"] = recipe.validation_batch_tokens or recipe.tokens_per_step
    given["model"] = resolve_model(recipe.model, settings.model.model_dump(exclude_none=True))
    given["optimizer"] = recipe.optimizer.model_copy(update=settings.optimizer.model_dump(exclude_none=True))
    recipe = recipe.model_copy(update=given)
    recipe.optimizer.decay_steps = recipe.optimizer.decay_steps or recipe.max_steps
    if recipe.optimizer.cooldown_steps and recipe.optimizer.schedule != "wsd":
        raise Mistake(
            "train.optimizer.cooldown_steps is for train.optimizer.schedule: wsd. Set that as well."
        )
    recipe.split = [share / sum(recipe.split) for share in recipe.split]
    if not (settings.pipeline_parallel or engine_named(settings.engine).pipeline_parallel):
        recipe.pipeline_parallel = 1
    return recipe
