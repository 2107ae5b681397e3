"""Settings that are allowed, and are far more often a slip than meant."""

from collections.abc import Iterator

from blocks.job import Resources
from blocks.settings import ClusterSettings
from jobs.contract.settings import BareSeconds, format_duration
from tasks.lineage.recipe_files import load_recipe
from tasks.settings import RunSettings
from tasks.train.engines import engine_named
from tasks.train.recipes import resolve_recipe

_HIGHEST_USUAL_RATE = 0.1
_LONGEST_IN_MINUTES = 2880
"""Two days. A larger bare number is long enough as seconds to have been meant so."""


def likely_slips(settings: RunSettings, cluster: ClusterSettings) -> Iterator[str]:
    limits: dict[str, Resources] = {"the cluster's time_limit": cluster}
    limits |= {f"resources.{stage}.time_limit": each for stage, each in settings.resources.items()}
    limits |= {f"{custom.name}'s time_limit": custom.resources for custom in settings.custom_stages}
    for name, resources in limits.items():
        if isinstance(limit := resources.time_limit, BareSeconds) and 0 < limit <= _LONGEST_IN_MINUTES:
            yield (
                f"{name} is {limit:g} seconds ({format_duration(limit)}). sbatch would read it as minutes "
                f"({format_duration(60 * limit)}): write {limit:g}m for that, or {limit:g}s."
            )
    if settings.selects("train"):
        yield from _of_training(settings)


def _of_training(settings: RunSettings) -> Iterator[str]:
    recipe = resolve_recipe(settings.train)
    rate, warmup = recipe.optimizer.lr, recipe.optimizer.warmup_steps
    if rate > _HIGHEST_USUAL_RATE:
        digits, _, power = f"{rate:.3e}".partition("e")
        meant = f" Did you mean {float(digits):g}e-{int(power)}?" if int(power) > 0 else ""
        yield f"train.optimizer.lr is {rate:g}, and usual learning rates are under 0.01.{meant}"
    if (
        settings.train.init_from
        and settings.train.recipe == "tiny"
        and rate == load_recipe("tiny").optimizer.lr
    ):
        yield (
            f"train.init_from with the tiny recipe trains at a learning rate of {rate:g}, which undoes most "
            "pretraining. Set train.recipe to finetune, or train.optimizer.lr."
        )
    if (
        warmup > recipe.max_steps
        and not settings.train.epochs
        and engine_named(settings.train.engine).follows_recipe
    ):
        yield (
            f"train.optimizer.warmup_steps is {warmup:,}, so the warm-up outlasts the {recipe.max_steps:,} "
            f"steps of the run, and the learning rate gets to {recipe.max_steps / warmup:.0%} of its peak."
        )
