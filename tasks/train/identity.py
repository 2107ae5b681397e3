"""The settings that make a run what it is. Once it has a checkpoint, a change to one is refused by name."""

import math
import posixpath
from typing import Any

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.recipe import Recipe
from jobs.contract.records import Record, fingerprint
from jobs.contract.train import Checkpoint, is_checkpoint_name
from tasks.corpus.identity import data_identity
from tasks.runtime.run import Run
from tasks.train.state import (
    checkpoint_folders,
    job_input,
    kept_checkpoints,
    read_checkpoint,
    training_ledger,
)

IDENTITY_FILE = "identity.json"
"""Among each attempt's inputs, so that it is claimed with the attempt and no rival can replace it."""
_DECAY = "train.optimizer.decay_steps"
_FREE_IN_A_FORK = (
    "train.model.dropout",
    "train.model.init_std",
    "train.model.rotary_base",
    "train.model.context",
)


class Identity(Record):
    train: dict[str, Any]
    """By setting. One that a later version adds isn't here, and so isn't compared."""
    data: dict[str, str]
    """By setting, without those at their default."""
    corpus: str
    fork: Checkpoint | None = None

    @property
    def hash(self) -> str:
        return fingerprint(self.train, self.corpus)

    def applied_to(self, recipe: Recipe) -> Recipe:
        """The recipe, on the decay curve that the run began with."""
        optimizer = recipe.optimizer.model_copy(update={"decay_steps": self.train[_DECAY]})
        return recipe.model_copy(update={"optimizer": optimizer})


def settle_identity(run: Run, recipe: Recipe, corpus: Corpus) -> Identity:
    """The run's identity so far, or a new one where nothing has been trained that it must fit."""
    if (stored := check_identity(run, recipe)) is None:
        return new_identity(run, recipe, corpus)
    if stored.corpus != corpus.fingerprint:
        raise _refusal(run, ["data: the tokenized corpus differs"])
    return stored


def new_identity(run: Run, recipe: Recipe, corpus: Corpus) -> Identity:
    train, fork = _train_values(run, recipe), find_fork(run, recipe)
    return Identity(train=train, data=data_identity(run), corpus=corpus.fingerprint, fork=fork)


def check_identity(run: Run, recipe: Recipe) -> Identity | None:
    """The identity that the run is bound to, if any. Raises `Mistake` where the settings differ from it."""
    _, attempt, outcome = training_ledger(run).head()
    # In this order: a job that has ended can't save a checkpoint after the look for one.
    live = attempt and not outcome and run.dispatcher.is_live(attempt)
    if not (live or checkpoint_folders(run)) or not (stored := stored_identity(run, run.dir)):
        return None
    train, data = _train_values(run, recipe), data_identity(run)
    if not run.settings.train.optimizer.model_dump()["decay_steps"] and train[_DECAY] == recipe.max_steps:
        train[_DECAY] = stored.train[_DECAY]
    changes = _changes(stored.train, train) + _changes(dict.fromkeys(data) | stored.data, data)
    if changes:
        raise _refusal(run, changes)
    return stored


def find_fork(run: Run, recipe: Recipe) -> Checkpoint | None:
    """The checkpoint that `train.resume_from` names."""
    if not (source := run.settings.train.resume_from):
        return None
    if run.dry:
        return Checkpoint(path=f"<{source}>", id="<id>", step=0, engine=run.settings.train.engine)
    fork = _named_checkpoint(run, source)
    parent = posixpath.dirname(posixpath.dirname(fork.path))
    if parent == run.dir:
        raise Mistake("train.resume_from names this run, which resumes by itself. Give the fork a new name.")
    if fork.engine != run.settings.train.engine:
        raise Mistake(
            f"train.resume_from: {fork.path} is the {fork.engine} engine's. Set train.engine to that."
        )
    if fork.step >= recipe.max_steps:
        raise Mistake(f"train.max_steps ({recipe.max_steps}) must be above the fork's step, {fork.step}.")
    if theirs := stored_identity(run, parent):
        model = {
            k: v for k, v in theirs.train.items() if k.startswith("train.model.") and k not in _FREE_IN_A_FORK
        }
        if changes := _changes(model, _train_values(run, recipe)):
            raise Mistake(f"train.resume_from: a fork keeps its model, and {'; '.join(changes)}.")
        # The place in the data is counted in batches, which the fork may have resized.
        seen = (fork.step + fork.skipped_batches) * theirs.train["train.global_batch_size"]
        fork.skipped_batches = math.ceil(seen / recipe.global_batch_size) - fork.step
    return fork


def _named_checkpoint(run: Run, source: str) -> Checkpoint:
    name, _, step = source.rpartition("@")
    if not step.isdecimal() or not name:
        name, step = source, ""
    folder = run.cluster.locate(name) if "/" in name else f"{run.cluster.workdir}/{name}"
    if is_checkpoint_name(posixpath.basename(folder)):
        kept = [checkpoint] if (checkpoint := read_checkpoint(run, folder)) else []
    else:
        kept = kept_checkpoints(run, folder)
    if matching := [checkpoint for checkpoint in kept if not step or checkpoint.step == int(step)]:
        return matching[-1]
    steps = ", ".join(str(checkpoint.step) for checkpoint in kept)
    lacks = f"no checkpoint of step {step}. It has {steps}" if kept else "no checkpoint"
    raise Mistake(f"train.resume_from: {folder} has {lacks}.")


def stored_identity(run: Run, folder: str) -> Identity | None:
    """That of the newest training job of the run in `folder`."""
    found = next(job_input(run, folder, IDENTITY_FILE), None)
    return Identity.decode(found[1], found[0]) if found else None


def _train_values(run: Run, recipe: Recipe) -> dict[str, Any]:
    values = run.settings.train.model_dump(
        include={"engine", "seed", "weights", "resume_from", "skip_batches"}
    )
    values |= {"global_batch_size": recipe.global_batch_size, "split": [round(s, 12) for s in recipe.split]}
    for name, section in (("model", recipe.model), ("optimizer", recipe.optimizer)):
        values |= {f"{name}.{key}": value for key, value in section.model_dump(mode="json").items()}
    return {f"train.{name}": value for name, value in values.items()}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "unset" if value in (None, "", []) else str(value)[:200]

    return [
        f"{k} was {shown(was)} and is now {shown(now.get(k))}"
        for k, was in before.items()
        if was != now.get(k)
    ]


def _refusal(run: Run, changes: list[str]) -> Mistake:
    return Mistake(
        f'run "{run.settings.name}" has begun training, and {"; ".join(changes)}.\nNothing was changed. '
        "Put that back, or choose another name (train.resume_from forks from a checkpoint).",
        "identity_changed",
    )
