"""From the run file, the base model, the corpus and the cluster to all that training will do."""

import hashlib
import math
import re
from dataclasses import replace
from typing import Any

from jobs.contract.data import Corpus, share_of
from jobs.contract.errors import Mistake
from jobs.contract.recipe import ModelOverrides, ModelShape, Recipe
from jobs.contract.train_settings import AUTO_RECIPE, TrainSettings
from tasks.data.checks import estimate_tokens
from tasks.lineage.base_model import Base, base_model_to_plan, training_context
from tasks.lineage.past import base_recipe, past_of, visible
from tasks.lineage.training_state import trained_on
from tasks.recipes.files import load_recipe
from tasks.recipes.rotary import ROTARY_SETTINGS, with_rotary
from tasks.recipes.rules import (
    DEMO,
    FINETUNE,
    Fitted,
    fitted_momentum,
    fitted_rate,
    fitted_to_small_set,
    fitted_warmup,
    is_fine_tuning,
)
from tasks.runtime.bundle import Bundle, read_bundle
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.train.budget import BUDGET, budget_seconds
from tasks.train.engines import engine_named
from tasks.train.identity import named_by_the_fork
from tasks.train.mixture import phases_of, shard_weights, training_sequences
from tasks.train.plan import Training
from tasks.train.recipes import Start, resolve_recipe

RUN_FILE = "the run file"
"""The origin of a value that the user gave."""
_DROPOUT = re.compile(r"(attention|hidden|resid\w*|embed\w*)_dropout|(attn|resid|embd)_pdrop|dropout")


def resolve(run: Run, corpus: Corpus | None = None) -> Training:
    """What the run will train. The settings and the files that they name are read once for each flow.

    Without a `corpus`, a length in epochs follows from the data that the run has trained on. Before it has
    any, the recipe's steps stand in.
    """
    training = run.once("training", lambda: _from_settings(run))
    counted = None if run.dry else corpus or (trained_on(run, run.dir) if training.epochs else None)
    if sequences := _sequences(run, training.recipe, counted):
        training = replace(training, sequences=sequences)
    training = _for_its_data(run, training)
    if training.epochs and (sequences or counted):
        training = _for_epochs(training, base_recipe(run), counted)
    training = _fitted(run, training)
    if corpus and (phases := phases_of(run.settings, corpus)):
        weights = shard_weights(corpus, phases) if training.engine.orders_data else []
        training = replace(training, phases=phases, shard_weights=weights)
    return training


def sent_files(run: Run) -> Bundle:
    """Read once, so that every job gets what was checked."""
    sender = run.settings.train.sender
    return run.once(
        "sent files",
        lambda: read_bundle(sender.sent_files, sender.files_from, run.secret_places(), run.cluster.workdir),
    )


def _from_settings(run: Run) -> Training:
    given, changes = run.settings.train, dict[str, Any]()
    # A fork has its parent's model already.
    is_inherited = past_of(run).parent and given.model.model_dump()["dropout"] is None
    if not is_inherited and (base := base_model_to_plan(run)):
        changes["model"] = ModelOverrides.model_validate(_model_of(base, given, training_context(run)))
    if given.sender.sent_files:
        contents = sent_files(run).contents.items()
        digests = sorted(f"{hashlib.sha256(text).hexdigest()} {name}" for name, text in contents)
        section = "trl" if given.engine == "trl" else "script"
        changes[section] = given.sender.model_copy(update={"files": digests, "files_from": ""})
    if is_capped := 0 < (cap := budget_seconds(run)) < (given.max_time or math.inf):
        changes["max_time"] = round(cap, 1)
    settings, epochs = given.model_copy(update=changes), _epochs_of(run.settings)
    fitted = _for_a_longer_context(run)
    batch = {"global_batch_size": settings.global_batch_size or fitted.global_batch_size}
    recipe = resolve_recipe(settings.model_copy(update=batch), base_recipe(run), _start(run))
    return Training(
        settings=settings,
        recipe=recipe,
        gpus_per_node=0 if run.cluster.simulated else run.resources("train").gpus_per_node,
        epochs=epochs,
        phases=phases_of(run.settings, None),
        origins=_origins(run, recipe.model.context, epochs),
        fitted=fitted,
        limit=BUDGET if is_capped else "train.max_time",
        has_model=bool(changes.get("model") or past_of(run).parent or not given.init_from),
    )


def _for_a_longer_context(run: Run) -> Fitted:
    """A fork that lengthens its context keeps its parent's tokens in a step, as far as its GPUs allow."""
    settings, past = run.settings.train, past_of(run)
    context = settings.model.model_dump()["context"] or 0
    if settings.global_batch_size or not past.parent or context <= past.parent.recipe.model.context:
        return Fitted()
    if past.begun:
        return past.begun.fitted
    recipe, gpus = base_recipe(run), 0 if run.cluster.simulated else run.resources("train").gpus_per_node
    sizes = ("tensor_parallel", "context_parallel")
    split = math.prod(getattr(settings, name) or getattr(recipe, name) for name in sizes)
    copies = max(1, settings.nodes * (settings.processes_per_node or gpus or 1) // split)
    return Fitted(global_batch_size=copies * math.ceil(recipe.tokens_per_step / context / copies))


def _start(run: Run) -> Start:
    """Only a length in tokens depends on it."""
    past = past_of(run)
    if not (run.settings.train.max_tokens and run.settings.train.resume_from) or past.no_parent:
        return Start(0, 0)
    if not past.parent:
        raise Mistake("train.max_tokens counts the parent's tokens, which aren't known. Use train.max_steps.")
    fork = (past.begun and past.begun.fork) or named_by_the_fork(visible(run) or run, past.parent)
    return Start(fork.step, past.parent.tokens_at(fork.step))


def _origins(run: Run, context: int, epochs: float) -> dict[str, str]:
    """Say where each of the recipe's values comes from, by its key under `train`."""
    given, base, origins = run.asked.train, base_recipe(run), {}
    from_recipe, parent = _recipe_origin(run), past_of(run).parent
    has_config = given.model.model_dump()["config"]
    model_origin = (
        "train.init_from" if given.init_from else "train.model.config" if has_config else from_recipe
    )
    for name in Recipe.model_fields:
        if name in ("model", "optimizer"):
            usual = model_origin if name == "model" and not parent else from_recipe
            for key, value in getattr(given, name):
                origins[f"{name}.{key}"] = usual if value is None else RUN_FILE
        else:
            origins[name] = RUN_FILE if getattr(given, name, None) else from_recipe
    if given.max_tokens:
        origins["max_steps"] = RUN_FILE
    if origins["model.context"] == model_origin and context == base.model.context:
        origins["model.context"] = from_recipe
    return origins | ({"max_steps": f"{from_recipe}, until the epochs are counted"} if epochs else {})


def _recipe_origin(run: Run) -> str:
    settings, past = run.settings.train, past_of(run)
    if past.parent or past.no_parent:
        return "the parent run" + f" or recipe {settings.recipe}" * (settings.recipe != AUTO_RECIPE)
    if settings.recipe != AUTO_RECIPE:
        return f"recipe {settings.recipe}"
    if settings.init_from:
        return f"the defaults of {settings.trl.method}" if settings.engine == "trl" else f"recipe {FINETUNE}"
    return f"recipe {DEMO}" if is_demo(run) else "the rule for the model's size"


def is_demo(run: Run) -> bool:
    """Whether it trains by the tiny recipe, named or not."""
    name = run.settings.train.recipe
    return name == DEMO or (name == AUTO_RECIPE and base_recipe(run) == load_recipe(DEMO))


def _epochs_of(run_file: RunSettings) -> float:
    """Chats, and a model that is tuned by no recipe, get one epoch unless the user gives another length."""
    settings, engine = run_file.train, engine_named(run_file.train.engine)
    has_other_length = bool(settings.max_steps or settings.max_tokens or settings.resume_from)
    if (
        settings.epochs
        and not settings.max_tokens
        and (has_other_length or run_file.data.source == "synthetic")
    ):
        raise Mistake("train.epochs counts passes over real data from step 0, in place of train.max_steps.")
    trains_on_chats = run_file.data.format != "text" and engine.takes_chats
    is_tuned = trains_on_chats or (settings.init_from and settings.recipe == AUTO_RECIPE)
    return settings.epochs or (1 if is_tuned and engine.follows_recipe and not has_other_length else 0)


def _sequences(run: Run, recipe: Recipe, corpus: Corpus | None) -> int:
    """How many the data has to train on, or 0 if that isn't known. A dry run goes by its files' size."""
    if corpus:
        return training_sequences(corpus, recipe)
    tokens = (
        run.once("tokens", lambda: estimate_tokens(run))
        if run.dry and run.settings.train.engine != "trl"
        else 0
    )
    return round(tokens * recipe.split[0] / recipe.model.context)


def _for_its_data(run: Run, training: Training) -> Training:
    """The same training, with a batch and epochs by which a small set is really learnt."""
    settings, recipe, fitted = training.settings, training.recipe, training.fitted
    if begun := past_of(run).begun:
        fitted = begun.fitted
    elif (
        is_fine_tuning(settings) and training.epochs and training.sequences and not settings.global_batch_size
    ):
        sizes = fitted_to_small_set(training.sequences, recipe.global_batch_size, settings.epochs)
        fitted = Fitted(global_batch_size=sizes[0], epochs=sizes[1])
    if not (begun or settings.global_batch_size) and settings.engine == "trl":
        # TRL gives every process the same number of rows.
        copies = settings.nodes * (settings.processes_per_node or training.gpus_per_node or 1)
        even = copies * math.ceil((fitted.global_batch_size or recipe.global_batch_size) / copies)
        fitted = fitted.model_copy(update={"global_batch_size": even})
    batch = settings.global_batch_size or fitted.global_batch_size or recipe.global_batch_size
    origin = {"global_batch_size": "the data's size"} if batch != recipe.global_batch_size else {}
    return replace(
        training,
        recipe=recipe.model_copy(update={"global_batch_size": batch}),
        epochs=training.epochs and (settings.epochs or fitted.epochs or training.epochs),
        fitted=fitted,
        origins=training.origins | origin,
    )


def _for_epochs(training: Training, base: Recipe, corpus: Corpus | None) -> Training:
    """The same training, with as many steps as its epochs take. The decay follows, unless it was given."""
    recipe = training.recipe
    counts = corpus.sequences(recipe.model.context) if corpus else []
    sequences = sum(len(share_of(count, recipe.split, 0)) for count in counts) or training.sequences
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


def _fitted(run: Run, training: Training) -> Training:
    """The same training, with the values that the run chooses for itself, or chose when it began."""
    recipe, past = training.recipe, past_of(run)
    fitted = past.begun.fitted if past.begun else _fit(training)
    given = training.settings.optimizer.model_dump(exclude_none=True)
    chosen = {key: value for key, value in fitted.optimizer.items() if key not in given}
    update = {
        "optimizer": recipe.optimizer.model_copy(update=chosen),
        "validation_batch_tokens": fitted.validation_batch_tokens,
    }
    why = {"lr": "LoRA's practice", "decay_steps": training.limit}
    origins = training.origins | {f"optimizer.{key}": why.get(key, "the run's length") for key in chosen}
    return replace(training, recipe=recipe.model_copy(update=update), fitted=fitted, origins=origins)


def _fit(training: Training) -> Fitted:
    settings, recipe = training.settings, training.recipe
    fitted = training.fitted.model_copy(update={"validation_batch_tokens": recipe.validation_batch_tokens})
    if settings.resume_from or not training.engine.follows_recipe:
        return fitted
    optimizer, steps = recipe.optimizer, training.steps_in_time()
    values = {
        "lr": fitted_rate(settings, optimizer.lr),
        "warmup_steps": fitted_warmup(optimizer.warmup_steps, steps),
        "momentum": fitted_momentum(optimizer, steps),
    }
    if not training.engine.cools_down_in_time:
        values["decay_steps"] = steps if steps < recipe.max_steps else optimizer.decay_steps
    given = settings.optimizer.model_dump(exclude_none=True)
    fitted.optimizer = {k: v for k, v in values.items() if k not in given and v != getattr(optimizer, k)}
    return fitted


def _model_of(base: Base, settings: TrainSettings, context: int) -> dict[str, Any]:
    given = settings.model.model_dump(exclude_none=True) | {"context": context}
    if fixed := sorted(given.keys() - {"context", "dropout", *ROTARY_SETTINGS}):
        raise Mistake(f"train.init_from gives the model. Leave out train.model.{fixed[0]}.")
    if base.checkpoint and base.checkpoint.is_reward_model:
        raise Mistake("train.init_from names a reward model, which writes no text. See train.trl.reward.")
    if base.recipe and not base.recipe.model.config:
        return _of_our_own(base.recipe.model, given)
    config = base.recipe.model.config if base.recipe else base.config
    assert isinstance(config, dict)
    dropout = {key: given.get("dropout", 0.0) for key in config if _DROPOUT.fullmatch(key)}
    return {"config": with_rotary(config | dropout, given, context), "context": context}


def _of_our_own(shape: ModelShape, given: dict[str, Any]) -> dict[str, Any]:
    if shape.architecture == "gpt" and given["context"] > shape.context:
        raise Mistake(
            f"train.model.context: the model of train.init_from has learnt {shape.context} positions."
        )
    is_stretched = given.get("yarn_factor", shape.yarn_factor) > 1
    stretched = {"yarn_context": (shape.yarn_context or shape.context) if is_stretched else 0}
    return shape.model_dump() | {"dropout": 0.0} | stretched | given
