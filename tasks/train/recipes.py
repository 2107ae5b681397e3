"""From a recipe's name and a run's overrides to the values that are trained with."""

import json
from pathlib import Path
from typing import Any

import data
from blocks.local_paths import with_paths_beside
from blocks.parsing import parse_settings
from blocks.yaml_file import DEEPEST, read_yaml
from jobs.contract.errors import Mistake
from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.suggest import did_you_mean
from jobs.contract.train import TrainSettings
from tasks.train.engines import engine_named

_FOLDER = Path(data.__file__).parent / "recipes"
_LARGEST_CONFIG = 4 << 20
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


def recipe_names() -> list[str]:
    return sorted(path.relative_to(_FOLDER).with_suffix("").as_posix() for path in _FOLDER.rglob("*.yaml"))


def resolve_recipe(settings: TrainSettings) -> Recipe:
    """The recipe under the run's overrides, with every value settled."""
    recipe = load_recipe(settings.recipe)
    given = {name: getattr(settings, name) for name in Recipe.model_fields if getattr(settings, name)}
    given["model"] = _resolve_model(recipe.model, settings.model.model_dump(exclude_none=True))
    given["optimizer"] = recipe.optimizer.model_copy(update=settings.optimizer.model_dump(exclude_none=True))
    recipe = recipe.model_copy(update=given)
    recipe.optimizer.decay_steps = recipe.optimizer.decay_steps or recipe.max_steps
    recipe.split = [share / sum(recipe.split) for share in recipe.split]
    if not (settings.pipeline_parallel or engine_named(settings.engine).pipeline_parallel):
        recipe.pipeline_parallel = 1
    return recipe


def load_recipe(name: str) -> Recipe:
    if name in recipe_names():
        path = _FOLDER / f"{name}.yaml"
    elif name.endswith((".yaml", ".yml")):
        path = Path(name).expanduser()
    else:
        hint = did_you_mean(name, recipe_names()) or f" There are {', '.join(recipe_names())}."
        raise Mistake(f'train.recipe: there is no recipe "{name}".{hint}')
    return parse_settings(Recipe, with_paths_beside(path.parent, read_yaml(path), "model.config"), str(path))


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


def read_config(config: str | dict[str, Any]) -> dict[str, Any]:
    keys = _read_json(Path(config).expanduser()) if isinstance(config, str) else config
    if not isinstance(keys, dict) or not isinstance(keys.get("model_type"), str):
        raise Mistake("train.model.config needs a model_type, such as qwen3.")
    return keys


def _read_json(path: Path) -> Any:
    too_deep = f"train.model.config: {path} is nested more than {DEEPEST} levels deep."
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            content = file.read(_LARGEST_CONFIG + 1)
        if len(content) > _LARGEST_CONFIG:
            raise Mistake(f"train.model.config: {path} is over 4 MiB, too large for a config.")
        keys = json.loads(content)
    except OSError as error:
        raise Mistake(f"train.model.config: can't read {error.filename}: {error.strerror}.") from error
    except ValueError as error:
        raise Mistake(f"train.model.config: {path} isn't JSON: {error}") from error
    except RecursionError as error:
        raise Mistake(too_deep) from error
    if _is_deeper(keys, DEEPEST):
        raise Mistake(too_deep)
    return keys


def _is_deeper(value: Any, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(levels == 1 or _is_deeper(each, levels - 1) for each in inner)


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
