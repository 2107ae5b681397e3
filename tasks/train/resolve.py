"""From the run file, the base model, the corpus and the cluster to all that training will do."""

import hashlib
import math
import re
from dataclasses import replace
from typing import Any

from jobs.contract.data import Corpus, share_of
from jobs.contract.errors import Mistake
from jobs.contract.recipe import ModelOverrides, ModelShape, Recipe
from jobs.contract.train_settings import TrainSettings
from tasks.lineage.base_model import Base, base_model, training_context
from tasks.lineage.begun_values import base_recipe
from tasks.lineage.training_state import trained_on
from tasks.runtime.bundle import Bundle, read_bundle
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.train.engines import engine_named
from tasks.train.mixture import phases_of, shard_weights
from tasks.train.plan import Training
from tasks.train.recipes import resolve_recipe

_DROPOUT = re.compile(r"(attention|hidden|resid\w*|embed\w*)_dropout|(attn|resid|embd)_pdrop|dropout")


def resolve(run: Run, corpus: Corpus | None = None) -> Training:
    """What the run will train. The settings and the files that they name are read once for each flow.

    Without a `corpus`, a length in epochs follows from the data that the run has trained on. Before it has
    any, the recipe's steps stand in.
    """
    training = run.once("training", lambda: _from_settings(run))
    if training.epochs and not run.dry and (counted := corpus or trained_on(run, run.dir)):
        training = _for_epochs(training, base_recipe(run), counted)
    if corpus and (phases := phases_of(run.settings, corpus)):
        weights = shard_weights(corpus, phases) if training.engine.orders_data else []
        training = replace(training, phases=phases, shard_weights=weights)
    return training


def script_files(run: Run) -> Bundle:
    """Read once, so that every job gets what was checked."""
    script = run.settings.train.script
    return run.once("script files", lambda: read_bundle(script.files, script.files_from))


def _from_settings(run: Run) -> Training:
    given, changes = run.settings.train, dict[str, Any]()
    if base := base_model(run):
        changes["model"] = ModelOverrides.model_validate(_model_of(base, given, training_context(run)))
    if given.script.files:
        contents = script_files(run).contents.items()
        digests = sorted(f"{hashlib.sha256(text).hexdigest()} {name}" for name, text in contents)
        changes["script"] = given.script.model_copy(update={"files": digests, "files_from": ""})
    settings, epochs = given.model_copy(update=changes), _epochs_of(run.settings)
    recipe = resolve_recipe(settings, base_recipe(run))
    return Training(
        settings=settings,
        recipe=recipe,
        gpus_per_node=0 if run.cluster.simulated else run.resources("train").gpus_per_node,
        epochs=epochs,
        phases=phases_of(run.settings, None),
        origins=_origins(given, base_recipe(run), recipe.model.context, epochs),
    )


def _origins(given: TrainSettings, base: Recipe, context: int, epochs: float) -> dict[str, str]:
    """Say where each of the recipe's values comes from, by its key under `train`."""
    from_recipe, origins = f"recipe {given.recipe}", {}
    has_config = given.model.model_dump()["config"]
    model_origin = (
        "train.init_from" if given.init_from else "train.model.config" if has_config else from_recipe
    )
    for name in Recipe.model_fields:
        if name in ("model", "optimizer"):
            usual = model_origin if name == "model" else from_recipe
            for key, value in getattr(given, name):
                origins[f"{name}.{key}"] = usual if value is None else "the run file"
        else:
            origins[name] = "the run file" if getattr(given, name) else from_recipe
    if origins["model.context"] == model_origin and context == base.model.context:
        origins["model.context"] = from_recipe
    return origins | ({"max_steps": f"{from_recipe}, until the epochs are counted"} if epochs else {})


def _epochs_of(run_file: RunSettings) -> float:
    """Chats get one epoch unless the user gives another length."""
    settings, engine = run_file.train, engine_named(run_file.train.engine)
    has_other_length = bool(settings.max_steps or settings.resume_from)
    if settings.epochs and (has_other_length or run_file.data.source == "synthetic"):
        raise Mistake("train.epochs counts passes over real data from step 0, in place of train.max_steps.")
    trains_on_chats = run_file.data.format == "chat" and engine.takes_chats and engine.follows_recipe
    return settings.epochs or (1 if trains_on_chats and not has_other_length else 0)


def _for_epochs(training: Training, base: Recipe, corpus: Corpus) -> Training:
    """The same training, with as many steps as its epochs take. The decay follows, unless it was given."""
    recipe = training.recipe
    sequences = sum(len(share_of(count, recipe.split, 0)) for count in corpus.sequences(recipe.model.context))
    steps = max(1, math.ceil(training.epochs * sequences / recipe.global_batch_size))
    given = training.settings.optimizer.model_dump()["decay_steps"]
    decay_steps = (base.optimizer.decay_steps if given is None else given) or steps
    optimizer = recipe.optimizer.model_copy(update={"decay_steps": decay_steps})
    return replace(
        training,
        settings=training.settings.model_copy(update={"max_steps": steps}),
        recipe=recipe.model_copy(update={"max_steps": steps, "optimizer": optimizer}),
        origins=training.origins | {"max_steps": "the epochs"},
    )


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
