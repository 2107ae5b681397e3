"""Reading recipes, and the transformers configs that they name."""

import json
from pathlib import Path
from typing import Any

import data
from blocks.local_paths import with_paths_beside
from blocks.parsing import parse_settings, read_settings
from blocks.yaml_file import DEEPEST
from jobs.contract.errors import Mistake
from jobs.contract.recipe import Recipe
from jobs.contract.suggest import did_you_mean

_FOLDER = Path(data.__file__).parent / "recipes"
_LARGEST_CONFIG = 4 << 20


def recipe_names() -> list[str]:
    return sorted(path.relative_to(_FOLDER).with_suffix("").as_posix() for path in _FOLDER.rglob("*.yaml"))


def load_recipe(name: str) -> Recipe:
    if name in recipe_names():
        path = _FOLDER / f"{name}.yaml"
    elif name.endswith((".yaml", ".yml")):
        path = Path(name).expanduser()
    else:
        hint = did_you_mean(name, recipe_names()) or f" There are {', '.join(recipe_names())}."
        raise Mistake(f'train.recipe: there is no recipe "{name}".{hint}')
    return parse_settings(
        Recipe, with_paths_beside(path.parent, read_settings(path, Recipe), "model.config"), str(path)
    )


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
