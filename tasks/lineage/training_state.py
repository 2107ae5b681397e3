"""What a run's folder says of its training."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, ValidationError, model_validator

from blocks.cluster import Files
from blocks.job import SETTINGS_FILE
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.mirror import MIRRORED
from jobs.contract.paths import MayHoldPaths, RunFolder, StoredPath, load_settings
from jobs.contract.recipe import Recipe
from jobs.contract.records import Record
from jobs.contract.script import SCRIPT_FOLDER
from jobs.contract.train import CHECKPOINT_RECORD, Checkpoint, Milestones, TrainJob, is_checkpoint_name
from tasks.recipes.rules import Fitted
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run

IDENTITY_FILE = "identity.json"
"""Among each attempt's inputs, so that it is claimed with the attempt and no rival can replace it."""
DECAY = "train.optimizer.decay_steps"


class Parent(BaseModel):
    """What a fork takes from the run that it starts from."""

    folder: StoredPath
    settings: dict[str, MayHoldPaths]
    """The keys that it was given, or has inherited, under `data` and `train`."""
    recipe: Recipe
    """As its job was told."""
    named_recipe: Recipe | None = None
    """The same before its overrides, where that is known."""
    data_rules: int = 0
    trained_rows: list[int] = []
    """These two are as `Identity` has them."""
    token_offset: int = 0
    """What its own parents' steps had of tokens beyond as many steps of its own size."""

    def tokens_at(self, step: int) -> int:
        return self.token_offset + step * self.recipe.tokens_per_step


class Identity(Record):
    """The settings that make a run what it is."""

    train: dict[str, MayHoldPaths]
    """By setting. One that is missing here has its first default."""
    data: dict[str, StoredPath]
    """By setting, without those at their default."""
    corpus: str
    fork: Checkpoint | None = None
    curve: dict[str, Any] = {}
    """Over the optimizer's settings, so that a fork starts at its parent's rate."""
    defaults: dict[str, Any] = {}
    """By setting, the improved defaults as they were when the run began."""
    recipes: dict[str, Recipe] = {}
    """By its name, the recipe as it was when the run began."""
    fitted: Fitted = Fitted()
    data_rules: int = 0
    """The version of the rules that made its tokens, as `past.data_rules` gives it."""
    trained_rows: list[int] = []
    """The tokens whose embeddings LoRA trains too."""
    parent: Parent | None = None
    """None also for a fork of release 0.1.0, which inherited nothing."""
    settings: dict[str, MayHoldPaths] = {}
    """What its forks get as `Parent.settings`. It follows the run's edits, such as new phases."""
    averaged: list[str] = []
    """For a run that `average` made, its sources as `NAME@STEP`. All else is the newest one's."""
    hash: str = ""
    """What the run's checkpoints know it by. It is stored, since a move changes the paths in `train`."""

    @model_validator(mode="after")
    def _hashed(self) -> Self:
        self.hash = self.hash or fingerprint(self.train, self.corpus)
        return self

    def applied_to(self, recipe: Recipe) -> Recipe:
        """The recipe, on the decay curve that the run began with."""
        decay = {"decay_steps": self.train.get(DECAY, recipe.optimizer.decay_steps)}
        optimizer = recipe.optimizer.model_copy(update=decay | self.curve)
        return recipe.model_copy(update={"optimizer": optimizer})


class _TrainingSettings(BaseModel):
    """What every engine's job is told."""

    folder: RunFolder = ""
    corpus: Corpus


def ledger_folder(run: Run, folder: str = "") -> str:
    """One ledger serves all the training of the run, or of the run in `folder`, so it has one job at most."""
    return f"{folder or run.dir}/train/ledger"


def training_ledger(run: Run, folder: str = "") -> Ledger:
    return run.ledger(ledger_folder(run, folder))


def checkpoint_folders(run: Run, folder: str = "") -> list[str]:
    """Whole or damaged, oldest first."""
    return _folders_in(run.files, folder or run.dir)


def _folders_in(files: Files, run_dir: str) -> list[str]:
    checkpoints = f"{run_dir}/checkpoints"
    return [f"{checkpoints}/{name}" for name in sorted(filter(is_checkpoint_name, files.list(checkpoints)))]


def kept_checkpoints(run: Run, folder: str = "") -> list[Checkpoint]:
    """The complete checkpoints of the run, or of the run in `folder`, oldest first."""
    return checkpoints_in(run.files, folder or run.dir)


def checkpoints_in(files: Files, run_dir: str) -> list[Checkpoint]:
    records = {f"{each}/{CHECKPOINT_RECORD}": each for each in _folders_in(files, run_dir)}
    contents = files.read_many(list(records)) if records else {}
    found = (Checkpoint.found_in(each, contents[path]) for path, each in records.items() if path in contents)
    return list(filter(None, found))


def job_input(run: Run, folder: str, name: str) -> Iterator[tuple[str, bytes]]:
    """The path and content of a file that the training jobs of the run in `folder` were given, newest first.

    Every job of a run with checkpoints has the same model and data, so an older one can stand in.
    """
    ledger = training_ledger(run, folder)
    attempt = ledger.latest()
    if attempt and (content := run.files.read(path := f"{attempt.job.folder}/{name}")) is not None:
        yield path, content
    for path in (f"{each}/{name}" for each in [*ledger.job_folders(), f"{folder}/{MIRRORED}"]):
        if (content := run.files.read(path)) is not None:
            yield path, content


def read_checkpoint(run: Run, folder: str) -> Checkpoint | None:
    """None for a folder whose record is missing or damaged."""
    content = run.files.read(f"{folder}/{CHECKPOINT_RECORD}")
    return None if content is None else Checkpoint.found_in(folder, content)


def stored_identity(run: Run, folder: str) -> Identity | None:
    """Return the identity of the newest training job of the run in `folder`."""
    damaged = ""
    for path, content in job_input(run, folder, IDENTITY_FILE):
        if identity := Identity.if_whole(content, path):
            return _with_its_first_hash(run, identity, content, path)
        damaged = damaged or path
    if damaged:
        raise Mistake(f"{damaged} is damaged. Remove it, and run again with the settings that the run had.")
    return None


def _with_its_first_hash(run: Run, identity: Identity, content: bytes, path: str) -> Identity:
    """Earlier releases stored no hash. If a move may have changed it, the job's settings still have it."""
    has_paths = any(str(value).startswith("/") for value in identity.train.values())
    if has_paths and "hash" not in json.loads(content):
        with suppress(ValueError, KeyError):
            job = json.loads(run.files.read(f"{posixpath.dirname(path)}/{SETTINGS_FILE}") or b"")
            return identity.model_copy(update={"hash": job["identity"]})
    return identity


def bound_identity(run: Run) -> Identity | None:
    """The run's identity, once it has a checkpoint or a live job that the settings must fit."""
    _, attempt, outcome = training_ledger(run).head()
    # In this order: a job that has ended can't save a checkpoint after the look for one.
    live = attempt and not outcome and run.dispatcher.is_live(attempt)
    return stored_identity(run, run.dir) if live or has_saved(run) else None


def identity_changed(run: Run, changes: list[str]) -> Mistake:
    return Mistake(
        f'run "{run.settings.name}" has begun training, and {"; ".join(changes)}.\nNothing was changed. '
        "Put that back, or choose another name (train.resume_from forks from a checkpoint).",
        Cause.IDENTITY_CHANGED,
    )


def trained_on(run: Run, folder: str) -> Corpus | None:
    """The data of the newest training job of the run in `folder`."""
    for path, content in job_input(run, folder, SETTINGS_FILE):
        with suppress(ValidationError):
            return load_settings(_TrainingSettings, content, path).corpus
    return None


def fork_source(run: Run) -> tuple[str, str]:
    """The run's or checkpoint's folder that `train.resume_from` names, and its step if it has one."""
    name, _, step = (source := run.settings.train.resume_from).rpartition("@")
    if not step.isdecimal() or not name:
        name, step = source, ""
    return run.cluster.locate(name) if "/" in name else f"{run.cluster.workdir}/{name}", step


def run_folder_of(path: str) -> str:
    """Return the run's folder that a checkpoint lies in. Any other path is taken for a run's own folder."""
    is_checkpoint = is_checkpoint_name(posixpath.basename(path))
    return posixpath.dirname(posixpath.dirname(path)) if is_checkpoint else path


def flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "unset" if value in (None, "", [], {}) else str(value)[:200]

    return [
        f"{k} was {shown(was)} and is now {shown(now.get(k))}"
        for k, was in before.items()
        if was != now.get(k)
    ]


def named_checkpoint(run: Run, folder: str, step: str, key: str) -> Checkpoint:
    """The one in `folder`, or that run's of this step, or its newest. `key` is the setting that asks."""
    if is_checkpoint_name(posixpath.basename(folder)):
        kept = [checkpoint] if (checkpoint := read_checkpoint(run, folder)) else []
    else:
        kept = kept_checkpoints(run, folder)
    if matching := [checkpoint for checkpoint in kept if not step or checkpoint.step == int(step)]:
        return matching[-1]
    steps = ", ".join(str(checkpoint.step) for checkpoint in kept)
    lacks = f"no checkpoint of step {step}. It has {steps}" if kept else "no checkpoint"
    raise Mistake(f"{key}: {folder} has {lacks}.")


def job_that_trained(run: Run, checkpoint: Checkpoint) -> TrainJob | None:
    """The recipe and the data that the checkpoint was trained with, whatever the settings say now."""
    for path, content in job_input(run, run_folder_of(checkpoint.path), SETTINGS_FILE):
        with suppress(ValidationError):
            if (job := load_settings(TrainJob, content, path)).identity == checkpoint.identity:
                return job
    return None


def milestones_of(run: Run) -> Milestones:
    """Those of the run's settings, and those that its earlier jobs have kept."""
    every = run.settings.train.keep_every
    for path, content in job_input(run, run.dir, SETTINGS_FILE):
        with suppress(ValidationError):
            before = load_settings(TrainJob, content, path).milestones
            steps = [] if before.every == every else [each.step for each in kept_checkpoints(run)]
            return before.changed_to(every, max(steps, default=0))
    return Milestones(every=every)


def training_job(run: Run, checkpoint: Checkpoint) -> TrainJob:
    if job := job_that_trained(run, checkpoint):
        return job
    raise Mistake(
        f"{run_folder_of(checkpoint.path)}/train/ledger no longer says how {checkpoint.path} was trained."
    )


def has_saved(run: Run) -> bool:
    """A script's checkpoints are its own, so whatever it has written counts."""
    return bool(checkpoint_folders(run) or run.files.list(f"{run.dir}/{SCRIPT_FOLDER}"))
