"""Settling a run's identity. Once it has a checkpoint, a change to it is refused by name."""

import math
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from jobs.contract.architectures import POSITION_KEY
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import changed_values, fingerprint, first_default
from jobs.contract.optimizers import Optimizer
from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.roles import Role, fields_with
from jobs.contract.train import Checkpoint, pin_path
from jobs.contract.train_settings import TrainSettings
from tasks.data.identity import data_changes, data_identity
from tasks.data.lineage import check_tokenizer_fits
from tasks.lineage.inheritance import changes_curve, heritable, step_to_go_on_from
from tasks.lineage.past import data_rules, defaults_to_keep, past_of, recipes_to_keep, visible
from tasks.lineage.training_state import (
    DECAY,
    Identity,
    Parent,
    bound_identity,
    changed_settings,
    checkpoint_folders,
    fork_source,
    identity_changed,
    job_that_trained,
    kept_checkpoints,
    named_checkpoint,
    run_folder_of,
    stored_identity,
)
from tasks.recipes.rotary import ROTARY_SETTINGS
from tasks.runtime.run import Run
from tasks.train.plan import Training

_FREE_IN_A_FORK = (
    "train.model.dropout",
    "train.model.init_std",
    *(f"train.model.{name}" for name in ROTARY_SETTINGS),
    "train.model.context",
)


def settle_identity(run: Run, training: Training, corpus: Corpus) -> Identity:
    """The run's identity so far, or a new one where nothing has been trained that it must fit."""
    if (stored := check_identity(run, training)) is None:
        return new_identity(run, training, corpus)
    if stored.corpus != corpus.fingerprint:
        raise identity_changed(run, ["data: the tokenized corpus differs"])
    return stored.model_copy(update={"settings": heritable(run.settings)})


def new_identity(run: Run, training: Training, corpus: Corpus) -> Identity:
    train, fork = _train_values(run, training), find_fork(run, training)
    check_tokenizer_fits(run, corpus.tokenizer_digest)
    curve = _without_a_jump(run, training, fork) if fork else {}
    return Identity(
        train=train,
        data=data_identity(run),
        corpus=corpus.fingerprint,
        fork=fork,
        curve=curve,
        defaults=defaults_to_keep(run),
        recipes=recipes_to_keep(run),
        fitted=training.fitted,
        data_rules=data_rules(run),
        trained_rows=_trained_rows(run, corpus),
        parent=past_of(run).parent,
        settings=heritable(run.settings),
    )


def _trained_rows(run: Run, corpus: Corpus) -> list[int]:
    """Adapters can't tell apart tokens that pretraining never saw, and nothing says which those are."""
    if run.settings.train.resume_from:
        return parent.trained_rows if (parent := past_of(run).parent) else []
    return corpus.special_ids if run.settings.train.lora.rank else []


def _without_a_jump(run: Run, training: Training, fork: Checkpoint) -> dict[str, Any]:
    """Has a fork's curve start at its parent's rate, unless it asks for another `lr`."""
    if not training.engine.continues_curve or not (parent := job_that_trained(visible(run) or run, fork)):
        return {}
    theirs = parent.recipe.optimizer
    # A parent that is extended no longer has the curve that this step was trained on.
    if fork.cooldown:
        start, end = fork.cooldown
        theirs = theirs.model_copy(update={"decay_steps": end, "cooldown_steps": end - start})
    theirs = theirs.model_copy(update={"timed_cooldown": fork.timed_cooldown})
    rate, ours = theirs.rate(fork.step), training.recipe.optimizer
    if ours.warmup_steps > fork.step and ours.warmup_steps != theirs.warmup_steps:
        return {"from_step": fork.step, "from_lr": rate, "rewarms": True}
    if ours.lr != theirs.lr or run.settings.train.restart_lr:
        # After the parent's decay, a curve from step 0 would be at its end too, and never reach this rate.
        has_decayed = fork.is_cooled or (fork.step >= theirs.decay_steps and not theirs.movable)
        return {"from_step": fork.step, "from_lr": ours.lr, "rewarms": False} if has_decayed else {}
    if not rate or math.isclose(rate, ours.rate(fork.step)):
        return {}
    return {"lr": theirs.lr, "from_step": fork.step, "from_lr": rate, "rewarms": False}


def check_identity(run: Run, training: Training) -> Identity | None:
    """The identity that the run is bound to, if any. Raises `Mistake` where the settings differ from it."""
    if (stored := bound_identity(run)) is None:
        return None
    if changes := identity_changes(run, training, stored):
        raise identity_changed(run, changes)
    return stored


def identity_changes(run: Run, training: Training, stored: Identity) -> list[str]:
    train = _train_values(run, training)
    follows_the_end = not run.settings.train.optimizer.model_dump()["decay_steps"]
    if follows_the_end and train.get(DECAY) == training.recipe.max_steps and DECAY in stored.train:
        train[DECAY] = stored.train[DECAY]
    return changed_settings(_with_first_defaults(stored.train, train), train) + data_changes(run, stored.data)


def pin_fork(run: Run, fork: Checkpoint | None) -> str:
    """Keep its parent from pruning what the run starts from, until it has saved. Returns the pin, if any."""
    if fork is None or run.dry or checkpoint_folders(run):
        return ""
    reader = f"fork-{fingerprint(run.settings.name)}"
    pin, folder = pin_path(fork.path, reader), posixpath.dirname(fork.path)
    # The parent may be someone else's, whose folder takes no file of ours.
    with suppress(Mistake):
        run.files.write(pin, b"")
        earlier = {f"{folder}/{name}" for name in run.files.list(folder) if name.endswith(reader)} - {pin}
        run.files.remove_many(sorted(earlier))
        return pin
    return ""


def find_fork(run: Run, training: Training) -> Checkpoint | None:
    """The checkpoint that `train.resume_from` names."""
    if not (source := run.settings.train.resume_from):
        return None
    if run.dry:
        if past_of(run).parent and (seen := visible(run)):
            if theirs := stored_identity(seen, run_folder_of(fork_source(run)[0])):
                _require_same_state(theirs, _train_values(run, training))
            with suppress(Mistake):
                return named_by_the_fork(seen, past_of(run).parent)
        return Checkpoint(path=f"<{source}>", id="<id>", step=0, engine=run.settings.train.engine)
    recipe, fork = training.recipe, named_by_the_fork(run, past_of(run).parent)
    parent = run_folder_of(fork.path)
    if parent == run.dir:
        raise Mistake("train.resume_from names this run, which resumes by itself. Give the fork a new name.")
    if fork.engine != run.settings.train.engine:
        raise Mistake(
            f"train.resume_from: {fork.path} is the {fork.engine} engine's. Set train.engine to that."
        )
    if fork.step >= recipe.max_steps:
        raise Mistake(f"train.max_steps ({recipe.max_steps}) must be above the fork's step, {fork.step}.")
    if early := [step for step in run.asked.train.skips if step <= fork.step]:
        raise Mistake(f"train.skips names step {early[0]}, and the fork starts after step {fork.step}.")
    if theirs := stored_identity(run, parent):
        _require_same_state(theirs, _train_values(run, training))
        # The place in the data is counted in batches, which the fork may have resized.
        seen = (fork.step + fork.skipped_batches) * theirs.train["train.global_batch_size"]
        fork.skipped_batches = math.ceil(seen / recipe.global_batch_size) - fork.step
    return fork


def _require_same_state(parent: Identity, ours: dict[str, Any]) -> None:
    """A fork loads its parent's weights and its optimizer's moments."""
    theirs = _with_first_defaults(parent.train, ours)
    model = {
        k: v
        for k, v in theirs.items()
        if k.startswith(("train.model.", "train.lora")) and k not in _FREE_IN_A_FORK
    }
    if changes := changed_settings(_without_positions(model), _without_positions(ours)):
        raise Mistake(f"train.resume_from: a fork keeps its model, and {'; '.join(changes)}.")
    before, now = (each.get("train.optimizer.name", "adamw") for each in (theirs, ours))
    if before != now:
        raise Mistake(
            f"train.resume_from: the parent has the state of {before}, and train.optimizer.name is {now}. "
            "To start another optimizer from its weights, use train.init_from."
        )


def _without_positions(values: dict[str, Any]) -> dict[str, Any]:
    """A config's keys for the context and for RoPE are as free as the settings of those names."""
    if not isinstance(config := values.get("train.model.config"), dict):
        return values
    fixed = {key: value for key, value in config.items() if not POSITION_KEY.fullmatch(key)}
    return values | {"train.model.config": fixed}


def named_by_the_fork(run: Run, parent: Parent | None) -> Checkpoint:
    """A fork that names only the run, and keeps its curve, trains on as that run itself would."""
    folder, step = fork_source(run)
    fork = named_checkpoint(run, folder, step, "train.resume_from")
    asked = run.settings.train.optimizer.model_dump(exclude_none=True)
    if (
        step
        or not parent
        or folder != parent.folder
        or changes_curve(parent.recipe.optimizer, asked, run.settings.train)
    ):
        return fork
    return step_to_go_on_from(kept_checkpoints(run, folder) or [fork])


def _train_values(run: Run, training: Training) -> dict[str, Any]:
    """The value of each setting that declares itself identity, by its dotted key."""
    recipe, values = training.recipe, {}
    for key in dict(_identity_fields()):
        section, _, name = key.rpartition(".")
        owner = (
            getattr(recipe, section)
            if section
            else recipe
            if name in Recipe.model_fields
            else training.settings
        )
        values[key] = _as_stored(getattr(owner, name))
    values["split"] = [round(share, 12) for share in recipe.split]
    for name in recipe.optimizer.movable:
        del values[f"optimizer.{name}"]
    return {f"train.{key}": value for key, value in training.engine.identity(values, run.settings).items()}


def _with_first_defaults(stored: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """The stored values, with its first default for each of `keys` that was added after they were stored."""
    first = {f"train.{key}": _as_stored(first_default(field)) for key, field in _identity_fields()}
    return {key: first.get(key) for key in keys} | stored


def _identity_fields() -> Iterator[tuple[str, FieldInfo]]:
    sections: dict[str, type[BaseModel]] = {"model": ModelShape, "optimizer": Optimizer}
    for name, field in fields_with(Role.IDENTITY, TrainSettings).items():
        if name in sections:
            inner = fields_with(Role.IDENTITY, sections[name])
            yield from ((f"{name}.{key}", each) for key, each in inner.items())
        else:
            yield name, field


def _as_stored(value: Any) -> Any:
    return changed_values(value) if isinstance(value, BaseModel) else to_jsonable_python(value)
