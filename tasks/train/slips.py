"""Settings that would end in a model that nobody meant. A run that has begun keeps them all the same."""

from jobs.contract.errors import Mistake
from jobs.contract.recipe import refuse_unknown_keys
from jobs.contract.settings import refuse_bare_minutes
from jobs.contract.train_settings import AUTO_RECIPE
from tasks.lineage.past import past_of
from tasks.recipes.files import recipe_names
from tasks.recipes.rules import DEMO, is_toy
from tasks.recipes.shapes import census_of
from tasks.runtime.run import Run
from tasks.train.engines import engine_named
from tasks.train.mixture import HARMLESS_EPOCHS
from tasks.train.plan import Training
from tasks.train.resolve import RUN_FILE, is_demo

_HIGHEST_RATE = 0.1


def refuse_slips(run: Run, training: Training) -> None:
    """What the settings alone show."""
    if not training.engine.follows_recipe:
        return
    model = training.recipe.model
    if isinstance(model.config, dict) and not model.is_pretrained and not past_of(run).parent:
        refuse_unknown_keys(model.config, census.unknown_keys if (census := census_of(model)) else {})
    _check_rate(run, training)
    _check_base_of_fork(run)
    if not run.cluster.simulated:
        refuse_bare_minutes("train.max_time", run.asked.train.max_time)
    if not training.epochs:
        _check_warmup(run, training)


def refuse_slips_of_length(run: Run, training: Training) -> None:
    """What shows once the data is counted, and the fork's step is known."""
    if past_of(run).is_new and training.engine.follows_recipe and not run.dry:
        _check_warmup(run, training)
        _check_repeats(run, training)


def refuse_the_sample_unasked(run: Run) -> None:
    data, train, past = run.settings.data, run.settings.train, past_of(run)
    if not engine_named(train.engine).follows_recipe:
        return
    if data.corpora or "source" in data.model_fields_set or past.parent or past.no_parent:
        return
    if train.resume_from:
        why = "the checkpoint of train.resume_from has no run around it to take the data from"
    elif train.init_from or not is_demo(run):
        why = f"the built-in sample is only for a toy model on the {DEMO} recipe"
    else:
        return
    raise Mistake(
        f"data.source isn't set, and {why}.\nName your data there. To try the pipeline, set it to sample "
        "(in Prefect, on the short form) or to synthetic."
    )


def _check_rate(run: Run, training: Training) -> None:
    rate = training.recipe.optimizer.lr
    if rate > _HIGHEST_RATE:
        digits, _, power = f"{rate:.3e}".partition("e")
        meant = f"Did you mean {float(digits):g}e-{int(power)}?" if int(power) > 0 else "Try 3e-4."
        raise Mistake(f"train.optimizer.lr is {rate:g}, and nothing learns above {_HIGHEST_RATE}. {meant}")
    has_demos_rate = run.settings.train.recipe == DEMO and training.origins["optimizer.lr"] != RUN_FILE
    if (
        has_demos_rate
        and not past_of(run).parent
        and not (training.has_model and is_toy(training.recipe.model))
    ):
        raise Mistake(
            f"train.recipe is {DEMO}, whose learning rate of {rate:g} would ruin a model of this size. "
            "Leave the recipe out to get values that suit it, or set train.optimizer.lr."
        )


def _check_base_of_fork(run: Run) -> None:
    parent, asked = past_of(run).parent, run.asked.train.init_from
    if parent and asked and asked != parent.settings["train"].get("init_from"):
        raise Mistake(
            f"train.init_from is {asked}, but a fork goes on with its parent's weights. "
            "Leave out either it or train.resume_from."
        )


def _check_decay(run: Run, training: Training) -> None:
    given, optimizer = run.asked.train.optimizer.model_dump(), training.recipe.optimizer
    if given["warmup_steps"] and 0 < (given["decay_steps"] or 0) < given["warmup_steps"]:
        raise Mistake(
            f"train.optimizer.decay_steps is the step at which the decay ends, and {optimizer.decay_steps:,} "
            f"lies within the warm-up of {optimizer.warmup_steps:,} steps."
        )
    if optimizer.schedule == "wsd" and (given["cooldown_steps"] or 0) > optimizer.decay_steps:
        raise Mistake(
            f"train.optimizer.cooldown_steps is {optimizer.cooldown_steps:,}, and the schedule has only "
            f"{optimizer.decay_steps:,} steps. Lower it, or leave it out to get a tenth of them."
        )


def _check_warmup(run: Run, training: Training) -> None:
    if not past_of(run).no_parent:
        _check_decay(run, training)
    warmup, steps = run.asked.train.optimizer.model_dump()["warmup_steps"], training.steps_in_time()
    parent, fork = past_of(run).parent, training.fork
    if (
        warmup is None
        or past_of(run).no_parent
        or (parent and warmup == parent.recipe.optimizer.warmup_steps)
    ):
        return
    if warmup > steps:
        length = f" that its {training.epochs:g} epochs take" if training.epochs else ""
        length = f" that should fit in {training.limit}" if steps < training.recipe.max_steps else length
        raise Mistake(
            f"train.optimizer.warmup_steps is {warmup:,}, so the warm-up outlasts the run's {steps:,} "
            f"steps{length}. Lower it, or leave it out to get one that fits."
        )
    if fork and 0 < warmup <= fork.step:
        raise Mistake(
            f"train.optimizer.warmup_steps counts from step 0, and the fork starts after step {fork.step:,}. "
            f"Leave it out, or set {fork.step + warmup:,} to warm up again for {warmup:,} steps."
        )


def _check_repeats(run: Run, training: Training) -> None:
    """A built-in length is for a corpus of that size. On a smaller one it would only learn that by heart."""
    settings = run.settings.train
    is_built_in = settings.recipe in (AUTO_RECIPE, *recipe_names()) and not is_demo(run)
    is_chosen = any(
        (
            settings.max_steps,
            settings.max_tokens,
            training.settings.max_time,
            training.epochs,
            settings.resume_from,
        )
    )
    if is_built_in and not (is_chosen or settings.rehearse) and training.passes > HARMLESS_EPOCHS:
        raise Mistake(
            f"the {training.recipe.max_steps:,} steps of {training.origins['max_steps']} would repeat "
            f"the data {training.passes:,.0f} times, and more than {HARMLESS_EPOCHS} add little.\n"
            "Give more data, or set train.epochs or train.max_steps. The tokens are kept."
        )
