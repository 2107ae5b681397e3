"""What a run's settings leave out comes from its past: the values that it began with, or its parent's.

So a better default or recipe touches only new runs.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from blocks.connecting import no_connection
from blocks.local_files import LocalFiles
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import first_default, is_improved
from jobs.contract.recipe import Recipe
from jobs.contract.train_settings import AUTO_RECIPE
from tasks.lineage.hardware import for_the_cluster
from tasks.lineage.inheritance import find_parent, forked_recipe, inherit
from tasks.lineage.training_state import (
    Identity,
    Parent,
    bound_identity,
    has_saved,
    stored_identity,
    training_ledger,
)
from tasks.recipes.files import recipe_names
from tasks.recipes.rules import named_recipe
from tasks.runtime.run import Run

M = TypeVar("M", bound=BaseModel)
_OF_THE_RECIPE = "recipe."
_DATA_RULES = 1


@dataclass(frozen=True)
class Past:
    begun: Identity | None = None
    parent: Parent | None = None
    no_parent: Mistake | None = None
    """Why a new fork's parent wasn't found."""
    is_new: bool = False
    """It hasn't begun training. This is false too while its folder or its mirror can't be seen."""


def past_of(run: Run) -> Past:
    return run.once("past", Past)


def data_rules(run: Run) -> int:
    """Which version of the rules makes the run's tokens. Begun runs, and forks on the same data, keep theirs.

    Version 0 is that of release 0.1.0. Version 1 derives chats' masks anew, keeps a base model's start token,
    reserves ChatML's tokens and finds short benchmark items.
    """
    past = past_of(run)
    if past.begun:
        return past.begun.data_rules
    return past.parent.data_rules if past.parent and not run.asked.data.model_fields_set else _DATA_RULES


def recall_past(run: Run, presume_new: bool = False) -> None:
    """Complete the run's settings. Call it before reading them.

    Args:
        presume_new: For a dry run that can't see the run's folder.
    """
    seen = visible(run)
    past = (
        _look(seen, has_scheduler=not run.dry) if seen else Past(no_parent=_unseen(run), is_new=presume_new)
    )
    _take_over(run, replace(past, is_new=past.is_new and not run.asked.train.mirror))


def recall_mirrored_past(run: Run, mirrored: Identity | None) -> None:
    """The same, once the identity in the run's mirror is known."""
    past = _look(run)
    _take_over(run, Past(mirrored, mirrored.parent) if mirrored and not past.begun else past)


def visible(run: Run) -> Run | None:
    """The run, or for a dry one a view to read its workdir through, if that takes no connection."""
    if not run.dry:
        return run
    files = LocalFiles(run.cluster.workdir) if run.cluster.is_here else None
    return (
        Run(run.settings, run.cluster, no_connection(files), run.report.silent(), aside=True)
        if files
        else None
    )


def _unseen(run: Run) -> Mistake | None:
    return Mistake("Its parent can't be seen from here.") if run.asked.train.resume_from else None


def _look(run: Run, has_scheduler: bool = True) -> Past:
    # Training reports a damaged identity by itself, and the other stages can do without one.
    with suppress(Mistake):
        if begun := bound_identity(run) if has_scheduler else _likely_identity(run):
            return Past(begun, begun.parent)
    try:
        return Past(parent=find_parent(run) if run.settings.train.resume_from else None, is_new=True)
    except Mistake as error:
        return Past(no_parent=error, is_new=True)


def _likely_identity(run: Run) -> Identity | None:
    """Like `bound_identity`, but a job whose end nobody has recorded counts as alive."""
    _, attempt, outcome = training_ledger(run).head()
    return stored_identity(run, run.dir) if (attempt and not outcome) or has_saved(run) else None


def _take_over(run: Run, past: Past) -> None:
    settings = inherit(run.asked, past.parent) if past.parent else run.asked.completed()
    settings = as_begun(settings, past.begun.defaults) if past.begun else settings
    run.start_over(for_the_cluster(settings, run.cluster))
    run.once("past", lambda: past)


def base_recipe(run: Run) -> Recipe:
    """The recipe that the run file's overrides go over."""
    if parent := past_of(run).parent:
        named = None if run.settings.train.recipe == AUTO_RECIPE else _named(run)
        return run.once("forked recipe", lambda: forked_recipe(parent, named, run.settings.train))
    return _named(run)


def _named(run: Run) -> Recipe:
    """A user's own file is read anew, since an edit of it is the user's change and not ours."""

    def find() -> Recipe:
        settings, begun = run.settings.train, past_of(run).begun
        if begun and settings.recipe in begun.recipes.keys() & {AUTO_RECIPE, *recipe_names()}:
            return begun.recipes[settings.recipe]
        gpus = 0 if run.cluster.simulated else run.resources("train").gpus_per_node
        recipe = named_recipe(settings, settings.nodes * (settings.processes_per_node or gpus or 1))
        return as_begun(recipe, begun.defaults, _OF_THE_RECIPE) if begun else recipe

    return run.once("named recipe", find)


def recipes_to_keep(run: Run) -> dict[str, Recipe]:
    name, parent = run.settings.train.recipe, past_of(run).parent
    named = parent.named_recipe if parent and name == AUTO_RECIPE else _named(run)
    return {name: named} if named else {}


def defaults_to_keep(run: Run) -> dict[str, Any]:
    """Today's value of each default that has been improved, by the setting's dotted key."""
    improved = [*_improved(run.settings, ""), *_improved(base_recipe(run), _OF_THE_RECIPE)]
    return {
        key: _adapter(field).dump_python(field.get_default(call_default_factory=True), mode="json")
        for key, field in improved
    }


def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    return TypeAdapter(cast(Any, field.annotation))


def _improved(section: BaseModel, prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in type(section).model_fields.items():
        if is_improved(field):
            yield prefix + name, field
        elif isinstance(inner := getattr(section, name), BaseModel):
            yield from _improved(inner, f"{prefix}{name}.")


def as_begun(section: M, kept: dict[str, Any], prefix: str = "") -> M:
    """The section with the defaults that a run has `kept`. One that it lacks was improved after it began."""
    values: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        key = prefix + name
        if is_improved(field) and name not in section.model_fields_set:
            values[name] = _adapter(field).validate_python(kept[key]) if key in kept else first_default(field)
        elif isinstance(inner := getattr(section, name), BaseModel):
            values[name] = as_begun(inner, kept, f"{key}.")
    # Not `model_copy`, after which these would pass for settings that the user gave.
    return section.model_construct(section.model_fields_set.copy(), **dict(section) | values)
