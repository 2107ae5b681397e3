"""`train`, with what the model of `init_from`, the data's size and a script's files make of it."""

import hashlib
import math
import re
from typing import Any

from jobs.contract.data import Corpus, share_of
from jobs.contract.errors import Mistake
from jobs.contract.recipe import ModelOverrides, ModelShape, Recipe
from jobs.contract.train_settings import TrainSettings
from tasks.lineage.base_model import Base, base_model, training_context
from tasks.lineage.training_state import trained_on
from tasks.runtime.bundle import Bundle, read_bundle
from tasks.runtime.run import Run
from tasks.train.recipes import resolve_recipe

_DROPOUT = re.compile(r"(attention|hidden|resid\w*|embed\w*)_dropout|(attn|resid|embd)_pdrop|dropout")


def training_settings(run: Run) -> TrainSettings:
    """Until there are tokens, a length in epochs counts as the recipe's steps."""
    settings, changes = run.settings.train, dict[str, Any]()
    if base := base_model(run):
        changes["model"] = ModelOverrides.model_validate(_model_of(base, settings, training_context(run)))
    if settings.script.files:
        digests = [
            f"{hashlib.sha256(text).hexdigest()} {name}" for name, text in script_files(run).contents.items()
        ]
        changes["script"] = settings.script.model_copy(update={"files": sorted(digests), "files_from": ""})
    settings = settings.model_copy(update=changes)
    if (epochs := epochs_of(run)) and not run.dry and (corpus := run.corpus or trained_on(run, run.dir)):
        settings.max_steps = _steps_of(epochs, resolve_recipe(settings), corpus)
    return settings


def recipe_of(run: Run) -> Recipe:
    return resolve_recipe(training_settings(run))


def script_files(run: Run) -> Bundle:
    """Read once, so that every job gets what was checked."""
    script = run.settings.train.script
    return run.once("script files", lambda: read_bundle(script.files, script.files_from))


def epochs_of(run: Run) -> float:
    settings = run.settings.train
    if settings.epochs and (
        settings.max_steps or settings.resume_from or run.settings.data.source == "synthetic"
    ):
        raise Mistake("train.epochs counts passes over real data from step 0, in place of train.max_steps.")
    is_unsaid = not (settings.max_steps or settings.resume_from) and settings.engine == "torch"
    return settings.epochs or (1 if run.settings.data.format == "chat" and is_unsaid else 0)


def _steps_of(epochs: float, recipe: Recipe, corpus: Corpus) -> int:
    sequences = sum(len(share_of(count, recipe.split, 0)) for count in corpus.sequences(recipe.model.context))
    return max(1, math.ceil(epochs * sequences / recipe.global_batch_size))


def _model_of(base: Base, settings: TrainSettings, context: int) -> dict[str, Any]:
    given = settings.model.model_dump(exclude_none=True) | {"context": context}
    if fixed := sorted(given.keys() - {"context", "dropout"}):
        raise Mistake(f"train.init_from gives the model. Leave out train.model.{fixed[0]}.")
    if base.recipe and not base.recipe.model.config:
        return _of_our_own(base.recipe.model, given)
    config = base.recipe.model.config if base.recipe else base.config
    assert isinstance(config, dict)
    dropout = {key: given.get("dropout", 0.0) for key in config if _DROPOUT.fullmatch(key)}
    return {"config": config | dropout, "context": context}


def _of_our_own(shape: ModelShape, given: dict[str, Any]) -> dict[str, Any]:
    if shape.architecture == "gpt" and given["context"] > shape.context:
        raise Mistake(
            f"train.model.context: the model of train.init_from has learnt {shape.context} positions."
        )
    return shape.model_dump() | {"dropout": 0.0} | given
