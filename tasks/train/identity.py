"""Settling a run's identity. Once it has a checkpoint, a change to it is refused by name."""

import math
import posixpath
from contextlib import suppress
from typing import Any

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.recipe import Recipe
from jobs.contract.train import Checkpoint, pin_path
from tasks.data.identity import data_changes, data_identity
from tasks.data.lineage import check_tokenizer_fits
from tasks.lineage.training_state import (
    DECAY,
    Identity,
    bound_identity,
    changed_settings,
    checkpoint_folders,
    fork_source,
    identity_changed,
    job_that_trained,
    named_checkpoint,
    run_folder_of,
    stored_identity,
)
from tasks.runtime.run import Run

_LATER = {"init_from", "lora", "document_masking", "z_loss", "skips"}
_LATER_OF_THE_OPTIMIZER = {"schedule", "cooldown_steps", "decay_embeddings", "from_step", "from_lr"}
"""Settings that count only where they are given, since a run's hash must stay what it was without them."""
_FREE_IN_A_FORK = (
    "train.model.dropout",
    "train.model.init_std",
    "train.model.rotary_base",
    "train.model.context",
)


def settle_identity(run: Run, recipe: Recipe, corpus: Corpus) -> Identity:
    """The run's identity so far, or a new one where nothing has been trained that it must fit."""
    if (stored := check_identity(run, recipe)) is None:
        return new_identity(run, recipe, corpus)
    if stored.corpus != corpus.fingerprint:
        raise identity_changed(run, ["data: the tokenized corpus differs"])
    return stored


def new_identity(run: Run, recipe: Recipe, corpus: Corpus) -> Identity:
    train, fork = _train_values(run, recipe), find_fork(run, recipe)
    check_tokenizer_fits(run, corpus.tokenizer_digest)
    curve = _without_a_jump(run, recipe, fork) if fork and not run.dry else {}
    return Identity(train=train, data=data_identity(run), corpus=corpus.fingerprint, fork=fork, curve=curve)


def _without_a_jump(run: Run, recipe: Recipe, fork: Checkpoint) -> dict[str, Any]:
    """Has a fork's curve start at its parent's rate, unless it asks for another `lr`."""
    if fork.engine != "torch" or not (parent := job_that_trained(run, fork)):
        return {}
    theirs = parent.recipe.optimizer
    # A parent that is extended no longer has the curve that this step was trained on.
    if fork.cooldown:
        start, end = fork.cooldown
        theirs = theirs.model_copy(update={"decay_steps": end, "cooldown_steps": end - start})
    rate, asked = theirs.rate(fork.step), run.settings.train.optimizer.model_dump()["lr"]
    if not rate or asked not in (None, theirs.lr) or math.isclose(rate, recipe.optimizer.rate(fork.step)):
        return {}
    return {"lr": theirs.lr, "from_step": fork.step, "from_lr": rate}


def check_identity(run: Run, recipe: Recipe) -> Identity | None:
    """The identity that the run is bound to, if any. Raises `Mistake` where the settings differ from it."""
    if (stored := bound_identity(run)) is None:
        return None
    if changes := identity_changes(run, recipe, stored):
        raise identity_changed(run, changes)
    return stored


def identity_changes(run: Run, recipe: Recipe, stored: Identity) -> list[str]:
    train = _train_values(run, recipe)
    follows_the_end = not run.settings.train.optimizer.model_dump()["decay_steps"]
    if follows_the_end and train.get(DECAY) == recipe.max_steps and DECAY in stored.train:
        train[DECAY] = stored.train[DECAY]
    return changed_settings(dict.fromkeys(train) | stored.train, train) + data_changes(run, stored.data)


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


def find_fork(run: Run, recipe: Recipe) -> Checkpoint | None:
    """The checkpoint that `train.resume_from` names."""
    if not (source := run.settings.train.resume_from):
        return None
    if run.dry:
        return Checkpoint(path=f"<{source}>", id="<id>", step=0, engine=run.settings.train.engine)
    fork = named_checkpoint(run, *fork_source(run), "train.resume_from")
    parent = run_folder_of(fork.path)
    if parent == run.dir:
        raise Mistake("train.resume_from names this run, which resumes by itself. Give the fork a new name.")
    if fork.engine != run.settings.train.engine:
        raise Mistake(
            f"train.resume_from: {fork.path} is the {fork.engine} engine's. Set train.engine to that."
        )
    if fork.step >= recipe.max_steps:
        raise Mistake(f"train.max_steps ({recipe.max_steps}) must be above the fork's step, {fork.step}.")
    if early := [step for step in run.settings.train.skips if step <= fork.step]:
        raise Mistake(f"train.skips names step {early[0]}, and the fork starts after step {fork.step}.")
    if theirs := stored_identity(run, parent):
        model = {"train.lora": None} | {
            k: v
            for k, v in theirs.train.items()
            if k.startswith(("train.model.", "train.lora")) and k not in _FREE_IN_A_FORK
        }
        if changes := changed_settings(model, _train_values(run, recipe)):
            hint = " Give it its parent's train.init_from too." * ("train.init_from" in theirs.train)
            raise Mistake(f"train.resume_from: a fork keeps its model, and {'; '.join(changes)}.{hint}")
        # The place in the data is counted in batches, which the fork may have resized.
        seen = (fork.step + fork.skipped_batches) * theirs.train["train.global_batch_size"]
        fork.skipped_batches = math.ceil(seen / recipe.global_batch_size) - fork.step
    return fork


def _train_values(run: Run, recipe: Recipe) -> dict[str, Any]:
    values = run.settings.train.model_dump(
        include={"engine", "seed", "weights", "resume_from", "skip_batches"}
    )
    values |= {"global_batch_size": recipe.global_batch_size, "split": [round(s, 12) for s in recipe.split]}
    optimizer = recipe.optimizer.model_dump(mode="json", exclude=_LATER_OF_THE_OPTIMIZER)
    optimizer |= recipe.optimizer.model_dump(include=_LATER_OF_THE_OPTIMIZER, exclude_defaults=True)
    # Where these schedules end is free to change.
    for key in ("decay_steps", "cooldown_steps") if recipe.optimizer.schedule in ("wsd", "constant") else ():
        optimizer.pop(key, None)
    for name, section in (("model", recipe.model.model_dump(mode="json")), ("optimizer", optimizer)):
        values |= {f"{name}.{key}": value for key, value in section.items()}
    values |= run.settings.train.model_dump(mode="json", include=_LATER, exclude_defaults=True)
    if run.settings.train.engine == "nemo1" and (corpora := run.settings.data.corpora):
        # Its checkpoints don't say what they were trained on, so nothing of the mixture may change.
        values["corpora"] = {name: corpus.weight for name, corpus in corpora.items()}
    if run.settings.train.engine == "script":
        values = {"engine": "script", "split": values["split"]}
    return {f"train.{name}": value for name, value in values.items()}
