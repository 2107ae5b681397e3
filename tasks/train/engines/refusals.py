"""An engine refuses each setting that it doesn't honour, so that none is silently ignored."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import changed_values, first_default
from jobs.contract.recipe import RECIPES_OPTIONS, Recipe
from jobs.contract.roles import (
    MEGATRON,
    NOT_NEMO,
    NVIDIA,
    ON_TRANSFORMERS,
    SCRIPT,
    TORCH,
    TRL,
    Family,
    declaration_of,
)
from jobs.contract.train_settings import TrainSettings
from tasks.train.engines.base import Engine

_ADVICE: dict[tuple[Family, ...], str] = {
    TORCH: "is for the torch engine, and train.engine is {engine}. Leave it out, or see train.overrides.",
    ON_TRANSFORMERS: "is for the torch engine, and train.engine is {engine}. The trl engine takes it too.",
    TRL: "is for train.engine: trl. Set that as well.",
    NVIDIA + TRL: "is for NVIDIA's engines and trl. Leave it out, or set train.engine to megatron.",
    NOT_NEMO
    + SCRIPT: "is for the torch and megatron engines, and train.engine is {engine}. See train.overrides.",
    NOT_NEMO: "is for the torch and megatron engines, and train.engine is {engine}. See train.overrides.",
    MEGATRON: "is for train.engine: megatron. Leave it out, or set that as well.",
    NVIDIA: "is for NVIDIA's engines. Leave it out, or set train.engine to megatron.",
    SCRIPT: "is for train.engine: script. Set that as well.",
}
"""By the families that do honour the setting."""
_BESIDE_A_SCRIPT = "has no effect on a script. Leave it out, or give it in train.script.run."


def refuse_ignored_settings(settings: TrainSettings, recipe: Recipe, engine: Engine) -> None:
    for key, field in _asked_for(settings, recipe, engine):
        if engine.family not in (honoured_by := declaration_of(field).engines):
            advice = _ADVICE[honoured_by] if engine.follows_recipe else _BESIDE_A_SCRIPT
            if engine.follows_recipe and not _is_given(settings, key):
                raise Mistake(
                    f"train.engine: {settings.engine} can't train {settings.recipe}, which needs "
                    f"train.{key}. Set train.engine to {honoured_by[0]}."
                )
            raise Mistake(f"train.{key} {advice.format(engine=settings.engine)}")


def _is_given(settings: TrainSettings, key: str) -> bool:
    """Whether the user wrote it, where a built-in recipe may have."""
    section, _, name = key.rpartition(".")
    written = getattr(settings, section) if section else settings
    return name in written.model_fields_set or "/" not in settings.recipe or settings.recipe.endswith("yaml")


def _asked_for(settings: TrainSettings, recipe: Recipe, engine: Engine) -> Iterator[tuple[str, FieldInfo]]:
    """The settings that ask for something. A recipe's file can ask as well as the run file."""
    for name, field in TrainSettings.model_fields.items():
        is_given = name in settings.model_fields_set and _asks(field, getattr(settings, name))
        if is_given or (name in RECIPES_OPTIONS and getattr(recipe, name) and engine.follows_recipe):
            yield name, field
    # A script's model comes from `init_from`, and none of that is the user's.
    for section in ("model", "optimizer")[bool(settings.init_from and not engine.follows_recipe) :]:
        resolved, overrides = getattr(recipe, section), getattr(settings, section)
        for name, field in type(resolved).model_fields.items():
            is_given = getattr(overrides, name, None) is not None
            if _asks(field, getattr(resolved, name)) if engine.follows_recipe else is_given:
                yield f"{section}.{name}", field


def _asks(field: FieldInfo, value: Any) -> bool:
    """Prefect's form sends every default. Turning off what an engine never does asks nothing of it either."""
    if isinstance(value, BaseModel):
        return bool(changed_values(value))
    is_off = field.default == "auto" and value is False
    return value not in (field.default, first_default(field)) and not is_off
