"""A run keeps the defaults and the built-in recipe that it began with. Better ones touch only new runs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar, cast

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import first_default, is_improved
from jobs.contract.recipe import Recipe
from tasks.lineage.recipe_files import load_recipe, recipe_names
from tasks.lineage.training_state import Identity, bound_identity
from tasks.runtime.run import Run

M = TypeVar("M", bound=BaseModel)


def keep_begun_values(run: Run, identity: Identity | None = None) -> None:
    """Give the run what it began with, wherever the user has said nothing. Call it before reading settings.

    Args:
        identity: That of the run's mirror. By default, the one in its folder.
    """
    # Training reports a damaged identity by itself, and the other stages can do without one.
    with suppress(Mistake):
        identity = identity or bound_identity(run)
    if identity is None:
        return
    settings = _with_defaults(run.settings, identity.defaults)
    name = settings.train.recipe
    recipe = identity.recipes.get(name)
    if settings != run.settings or (recipe and recipe != base_recipe(run)):
        run.start_over(settings)
        if recipe:
            run.once(("recipe", name), lambda: recipe)


def base_recipe(run: Run) -> Recipe:
    """The recipe's file, before the run file's overrides."""
    name = run.settings.train.recipe
    return run.once(("recipe", name), lambda: load_recipe(name))


def recipes_to_keep(run: Run) -> dict[str, Recipe]:
    """A user's own recipe isn't kept, since an edit of it is the user's change and not ours."""
    name = run.settings.train.recipe
    return {name: base_recipe(run)} if name in recipe_names() else {}


def defaults_to_keep(run: Run) -> dict[str, Any]:
    """Today's value of each default that has been improved, by the setting's dotted key."""
    return {
        key: _adapter(field).dump_python(field.get_default(call_default_factory=True), mode="json")
        for key, field in _improved(run.settings, "")
    }


def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    return TypeAdapter(cast(Any, field.annotation))


def _improved(section: BaseModel, prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in type(section).model_fields.items():
        if is_improved(field):
            yield prefix + name, field
        elif isinstance(inner := getattr(section, name), BaseModel):
            yield from _improved(inner, f"{prefix}{name}.")


def _with_defaults(section: M, kept: dict[str, Any], prefix: str = "") -> M:
    """A default that isn't among those `kept` was improved only after the run began."""
    values: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        key = prefix + name
        if is_improved(field) and name not in section.model_fields_set:
            values[name] = _adapter(field).validate_python(kept[key]) if key in kept else first_default(field)
        elif isinstance(inner := getattr(section, name), BaseModel):
            values[name] = _with_defaults(inner, kept, f"{key}.")
    # Not `model_copy`, after which these would pass for settings that the user gave.
    return section.model_construct(section.model_fields_set.copy(), **dict(section) | values)
