"""From a recipe's name and a run's overrides to the values that are trained with."""

from typing import Any

from jobs.contract.errors import Mistake
from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.train_settings import TrainSettings
from tasks.lineage.recipe_files import load_recipe, read_config
from tasks.train.engines import engine_named

_CONFIG_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads",),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim"),
    "vocab_size": ("vocab_size",),
    "tie_embeddings": ("tie_word_embeddings",),
}
"""What transformers' configs call the sizes that the estimates need."""


def resolve_recipe(settings: TrainSettings, base: Recipe | None = None) -> Recipe:
    """The recipe under the run's overrides, with every value settled. `base` stands in for its file."""
    recipe = base or load_recipe(settings.recipe)
    given = {name: getattr(settings, name) for name in Recipe.model_fields if getattr(settings, name)}
    given["model"] = _resolve_model(recipe.model, settings.model.model_dump(exclude_none=True))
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


def _resolve_model(shape: ModelShape, overrides: dict[str, Any]) -> ModelShape:
    shape = shape.model_copy(update=overrides)
    if shape.config:
        if ignored := sorted(overrides.keys() - {"config", "context"}):
            raise Mistake(f"train.model.{ignored[0]} has no effect beside train.model.config. Set it there.")
        shape = _described_by(read_config(shape.config), shape.context)
    shape.kv_heads, shape.ffn = shape.kv_heads or shape.heads, shape.ffn or 4 * shape.hidden
    if not shape.config:
        _check_shape(shape)
    return shape


def _described_by(config: dict[str, Any], context: int) -> ModelShape:
    longest = config.get("max_position_embeddings") or config.get("n_positions")
    if isinstance(longest, int) and longest < context:
        raise Mistake(f"train.model.context is {context}, and train.model.config allows {longest} positions.")
    sizes = {ours: config[key] for ours, keys in _CONFIG_KEYS.items() for key in keys if key in config}
    usable = {name: size for name, size in sizes.items() if isinstance(size, int) and size > 0}
    return ModelShape().model_copy(update={**usable, "config": config, "context": context})


def _check_shape(shape: ModelShape) -> None:
    if shape.hidden % shape.heads:
        raise Mistake(f"train.model.heads ({shape.heads}) must divide train.model.hidden ({shape.hidden}).")
    if shape.heads % shape.kv_heads:
        raise Mistake(
            f"train.model.kv_heads ({shape.kv_heads}) must divide train.model.heads ({shape.heads})."
        )
    if shape.architecture == "gpt" and shape.kv_heads != shape.heads:
        raise Mistake("train.model.kv_heads: the gpt architecture has as many as heads. Set it to 0.")
    multiple = {"gpt": 1, "llama": 2, "gpt_improved": 4}[shape.architecture]
    if (width := shape.hidden // shape.heads) % multiple:
        raise Mistake(
            f"train.model: hidden / heads is {width}, and rotary embeddings need a multiple of {multiple}."
        )
