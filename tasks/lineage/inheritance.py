"""What a fork takes from its parent: all that it doesn't set."""

from typing import Any

from blocks.parsing import parse_settings
from jobs.contract.data import SHOWN, DataSettings
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import first_default
from jobs.contract.optimizers import Optimizer
from jobs.contract.recipe import Recipe
from jobs.contract.roles import declaration_of
from jobs.contract.train import Checkpoint, TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.lineage.training_state import (
    Identity,
    Parent,
    fork_source,
    job_that_trained,
    named_checkpoint,
    run_folder_of,
    stored_identity,
)
from tasks.recipes.files import load_recipe, recipe_names
from tasks.reporting.state import RUN_FILE, RunState
from tasks.runtime.run import Run
from tasks.settings import RunSettings

Keys = dict[str, Any]
_IN_THE_RECIPE = {"model", "optimizer", "global_batch_size", "split", "max_steps"}
"""These come with the parent's resolved recipe, which needs none of the files that they named."""
_WITH_THE_WEIGHTS = {"tokenizer", "vocab_size", "eod_token", "start_token", "special_tokens"}
"""A fork gets the stored tokenizer itself."""
_OF_THE_SOURCE = {"source", "corpora", "shards", "sha256", "hub", "exclude_subsets", "subset_field"}
_REPLACED_BY = {
    "nodes": {"min_nodes", "spares"},
    "max_steps": {"max_time"},
    "max_tokens": {"max_time"},
    "skip_batches": {"skips"},
    "global_batch_size": {"skips"},
    "seed": {"skips"},
    "restart_in_place": {"spares", "snapshot_every"},
}
"""A fork that sets one of these keys of `train` has no use for its parent's values of the others."""


def heritable(settings: RunSettings) -> dict[str, Keys]:
    """The given keys that a fork would take."""
    fields = TrainSettings.model_fields
    passed_on = {name for name, field in fields.items() if declaration_of(field).inherited} - _IN_THE_RECIPE
    options: Keys = {"mode": "json", "exclude_unset": True, "context": SHOWN}
    return {
        "data": settings.data.model_dump(exclude=_WITH_THE_WEIGHTS, **options),
        "train": settings.train.model_dump(include=passed_on, **options),
    }


def find_parent(run: Run) -> Parent | None:
    """None for a checkpoint that was copied without its run."""
    checkpoint = named_checkpoint(run, *fork_source(run), "train.resume_from")
    if checkpoint.is_from_script:
        raise Mistake("train.resume_from: a script's checkpoints are its own. Use train.init_from instead.")
    if checkpoint.averaged:
        raise Mistake("train.resume_from: an average has no optimizer's state. Use train.init_from instead.")
    folder = run_folder_of(checkpoint.path)
    if not ((job := job_that_trained(run, checkpoint)) and (identity := stored_identity(run, folder))):
        return None
    settings = identity.settings or _as_last_run(run, folder, job)
    skips = {str(step): count for step, count in job.skips.items() if step > checkpoint.step}
    train = {key: value for key, value in settings["train"].items() if key != "skips"}
    forked_at = checkpoint.first_step
    before = identity.parent.tokens_at(forked_at) if identity.parent else None
    return Parent(
        token_offset=0 if before is None else before - forked_at * job.recipe.tokens_per_step,
        folder=folder,
        settings={"data": settings["data"], "train": train | ({"skips": skips} if skips else {})},
        recipe=job.recipe,
        named_recipe=_named_recipe(identity, job),
        data_rules=identity.data_rules,
        trained_rows=identity.trained_rows,
    )


def _named_recipe(identity: Identity, job: TrainJob) -> Recipe | None:
    if identity.recipes:
        return next(iter(identity.recipes.values()))
    return load_recipe(job.settings.recipe) if job.settings.recipe in recipe_names() else None


def _as_last_run(run: Run, folder: str, job: TrainJob) -> dict[str, Keys]:
    """Release 0.1.0 kept the settings of a run's last flow, which may have trained nothing."""
    path = f"{folder}/{RUN_FILE}"
    state = RunState.if_whole(run.files.read(path), path)
    if not (state and state.settings):
        raise Mistake(f"train.resume_from: {path} is missing or damaged. Run the parent again to repair it.")
    trained = {"engine", "seed", "init_from", "lora", "document_masking", "z_loss"}
    train = state.settings["train"] | job.settings.model_dump(mode="json", include=trained)
    fields = TrainSettings.model_fields
    train = {key: value for key, value in train.items() if value != first_default(fields[key])}
    parsed = parse_settings(RunSettings, {"data": state.settings["data"], "train": train})
    sections = {"data": parsed.data.without_defaults(), "train": parsed.train.without_defaults()}
    return heritable(parsed.model_copy(update=sections))


def inherit(asked: RunSettings, parent: Parent) -> RunSettings:
    """The fork's settings over its parent's."""
    own, theirs = asked.data.model_dump(exclude_unset=True), parent.settings["data"]
    data = parse_settings(DataSettings, _data(own, theirs))
    if lacking := [name for name, corpus in data.corpora.items() if not corpus.source]:
        raise Mistake(f"data.corpora.{lacking[0]}.source is missing, and the parent has no such corpus.")
    given = asked.train.model_dump(exclude_unset=True)
    dropped = {key for name in given for key in _REPLACED_BY.get(name, ())}
    if _sources(data) != _sources(DataSettings.model_validate(theirs)):
        dropped |= {"weights", "phases", "skips"}
    train = {key: value for key, value in parent.settings["train"].items() if key not in dropped}
    return asked.model_copy(
        update={"data": data, "train": parse_settings(TrainSettings, _over(train, given))}
    )


def _sources(data: DataSettings) -> object:
    return data.source, data.shards, [(name, c.source, c.weight) for name, c in data.corpora.items()]


def _data(own: Keys, theirs: Keys) -> Keys:
    """How to read and to curate carries over to another source. Which of its parts to take doesn't."""
    corpora = _corpora(own.get("corpora", {}), theirs.get("corpora", {}))
    has_same_source = not theirs.get("corpora") and own.get("source") == theirs.get("source", "sample")
    dropped = set()
    if corpora:
        dropped = {"corpora"} if theirs.get("corpora") else set(_OF_THE_SOURCE)
    elif "source" in own and not has_same_source:
        dropped = set(_OF_THE_SOURCE)
    turns_to_chats = own.get("format") == "chat" and theirs.get("format") != "chat"
    if turns_to_chats or own.get("source") == "synthetic":
        dropped.add("curate")
    if own.get("format") == "text":
        dropped.add("chat_template")
    kept = {key: value for key, value in theirs.items() if key not in dropped}
    return _over(kept, own | ({"corpora": corpora} if corpora else {}))


def _corpora(own: dict[str, Keys], theirs: dict[str, Keys]) -> dict[str, Keys]:
    """A corpus without a source edits the parent's mixture. Otherwise the fork lists a mixture of its own."""
    if any("source" not in each for each in own.values()):
        return _over(theirs, own)
    same = {name for name, each in own.items() if theirs.get(name, {}).get("source") == each["source"]}
    return {name: _over(theirs[name], each) if name in same else each for name, each in own.items()}


def _over(theirs: Keys, own: Keys) -> Keys:
    both = (key for key in own if isinstance(own[key], dict) and isinstance(theirs.get(key), dict))
    return theirs | own | {key: _over(theirs[key], own[key]) for key in both if own[key]}


def forked_recipe(parent: Parent, named: Recipe | None, settings: TrainSettings) -> Recipe:
    """The parent's recipe, for the fork's overrides to go over.

    Where the fork has `named` a recipe, only the values in which that differs from the parent's own count.
    """
    theirs = parent.recipe
    changes = _changes(named, parent.named_recipe, settings.recipe not in recipe_names()) if named else {}
    recipe = Recipe.model_validate(_over(theirs.model_dump(), changes))
    asked = changes.get("optimizer", {}) | settings.optimizer.model_dump(exclude_none=True)
    curve = _curve(
        theirs, asked, settings.model_copy(update={"max_steps": settings.max_steps or recipe.max_steps})
    )
    return recipe.model_copy(update={"optimizer": recipe.optimizer.model_copy(update=curve)})


def _changes(named: Recipe, before: Recipe | None, is_file: bool) -> Keys:
    """A user's file changes only what it names. A built-in recipe is stored with every key."""
    given = named.model_dump(exclude_unset=is_file)
    if not is_file:
        given["model"] = named.model.model_dump(exclude_defaults=True)
    was = before.model_dump() if before else {}
    changes = {key: value for key, value in given.items() if value != was.get(key)}
    for section in changes.keys() & {"model", "optimizer"}:
        own = given[section].items()
        changes[section] = {key: value for key, value in own if value != was.get(section, {}).get(key)}
    return {key: value for key, value in changes.items() if value != {}}


def changes_curve(theirs: Optimizer, asked: Keys, settings: TrainSettings) -> bool:
    return settings.restart_lr or any(
        asked.get(key) not in (None, getattr(theirs, key)) for key in ("lr", "schedule")
    )


def _curve(parent: Recipe, asked: Keys, settings: TrainSettings) -> Keys:
    """A fork stays on its parent's curve, as the parent would if it were extended. 0 follows `max_steps`."""
    theirs = parent.optimizer
    if changes_curve(theirs, asked, settings):
        keeps_cooldown = asked.get("schedule", theirs.schedule) == "wsd"
        reset = {
            "decay_steps": 0,
            "from_step": 0,
            "from_lr": 0,
            "rewarms": False,
            **({} if keeps_cooldown else {"cooldown_steps": 0}),
        }
        return {key: value for key, value in reset.items() if key not in asked}
    would_stop_learning = not theirs.min_lr_ratio and (
        settings.max_tokens or settings.max_steps > theirs.decay_steps
    )
    follows_the_end = theirs.movable and theirs.decay_steps == parent.max_steps
    return {"decay_steps": asked.get("decay_steps", 0)} if follows_the_end or would_stop_learning else {}


def step_to_go_on_from(kept: list[Checkpoint]) -> Checkpoint:
    """The newest, or the one before its cooldown, from which the parent itself would train further."""
    stable = [each for each in kept if each.precedes_cooldown and not each.is_cooled]
    return stable[-1] if kept[-1].is_cooled and stable else kept[-1]
