"""From a budget to a run file. It needs no connection."""

import math
from dataclasses import dataclass
from typing import Any

from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake
from jobs.contract.train_settings import AUTO_RECIPE
from tasks.data.checks import estimate_tokens
from tasks.data.sources import PILE, addresses
from tasks.planning.capacity import Capacity, PlanRequest, capacity_of
from tasks.planning.designs import Design, Keys, affordable_tokens, design, first_that_works, shapes, size_by
from tasks.recipes.rules import TOKENS_A_PARAMETER
from tasks.runs.opening import dry_run
from tasks.settings import RunSettings
from tasks.train.engines import engine_named
from tasks.train.mixture import HARMLESS_EPOCHS
from tasks.train.recipes import resolve_recipe

_FEWEST_TOKENS_A_PARAMETER = 5
"""Where the data runs out, a model that is larger than this allows gains next to nothing."""
_NEAR_ENOUGH = 1.25
_PILE_SHARD_TOKENS = 9e9
_LENGTHS = ("max_steps", "max_tokens", "epochs")


@dataclass(frozen=True)
class Plan:
    chosen: Design
    others: dict[str, Design]
    """A smaller and a larger model for the same budget, where there are such."""
    settings: dict[str, Any]
    """The run file's keys."""
    data_tokens: int
    """0 where that isn't known."""
    fixed: set[str]
    """Of `size` and `tokens`."""
    has_data: bool


def make_a_plan(request: PlanRequest, settings: RunSettings, cluster: ClusterSettings) -> Plan:
    """Whatever the run file sets is kept, and the plan chooses the rest."""
    _refuse_other_runs(request, settings)
    capacity, written = capacity_of(request, settings, cluster), _as_written(settings)
    given = {key: value for key, value in written.get("train", {}).items() if key not in _LENGTHS}
    if size := settings.data.vocab_size:
        given["model"] = {"vocab_size": size} | given.get("model", {})
    has_data = bool(settings.data.corpora or "source" in settings.data.model_fields_set)
    data = request.data_tokens or (_data_tokens(settings, cluster) if has_data else 0)
    tokens = request.tokens or _fixed_tokens(settings, data)
    has_size = bool(request.parameters) or _gives_the_size(settings)
    if not (capacity.budget.limits or (has_size and tokens)):
        raise Mistake("plan needs --gpus and --days, or --gpu-hours, or --cost.")
    most = tokens or HARMLESS_EPOCHS * data or math.inf
    family = _by_size(
        {key: value for key, value in given.items() if key != "model" or not _gives_the_size(settings)}
    )
    if _gives_the_size(settings):
        chosen = design(given, capacity, most, bool(tokens))
    elif request.parameters:
        if not family[0][0] / _NEAR_ENOUGH <= request.parameters <= family[-1][0] * _NEAR_ENOUGH:
            raise Mistake(
                f"plan chooses among models of {family[0][0]:,} to {family[-1][0]:,} parameters. "
                "For another size, give train.model."
            )
        chosen = design(_nearest(family, request.parameters)[0], capacity, most, bool(tokens))
    else:
        chosen = _best(family, capacity, most, bool(tokens))
    fixed = {name for name, is_fixed in {"size": has_size, "tokens": tokens}.items() if is_fixed}
    others = _others(family, chosen, HARMLESS_EPOCHS * data or math.inf) if capacity.budget.limits else {}
    return Plan(chosen, others, _run_file(written, chosen, has_data, cluster), data, fixed, has_data)


def _refuse_other_runs(request: PlanRequest, settings: RunSettings) -> None:
    train = settings.train
    if train.init_from or train.resume_from or not engine_named(train.engine).follows_recipe:
        raise Mistake(
            "plan is for a model that is trained from scratch. For this run, see pretrain --dry-run."
        )
    if settings.sweep.vary:
        raise Mistake("plan is for one run. Leave out the sweep.")
    if request.parameters and _gives_the_size(settings):
        raise Mistake("plan: the run file gives the model, so leave out --parameters.")


def _as_written(settings: RunSettings) -> dict[str, Any]:
    written = settings.as_written()
    if written.get("train", {}).get("recipe") == AUTO_RECIPE:
        del written["train"]["recipe"]
    return written


def _gives_the_size(settings: RunSettings) -> bool:
    model = settings.train.model.model_dump(exclude_none=True)
    return settings.train.recipe != AUTO_RECIPE or bool(model.keys() & {"layers", "hidden", "config"})


def _data_tokens(settings: RunSettings, cluster: ClusterSettings) -> int:
    if settings.data.source == PILE and not settings.data.corpora:
        return round(len(addresses(settings.data)) * _PILE_SHARD_TOKENS)
    return estimate_tokens(dry_run(settings, cluster, ()))


def _fixed_tokens(settings: RunSettings, data_tokens: int) -> int:
    train = settings.train
    if train.epochs and not data_tokens:
        raise Mistake("plan: train.epochs needs the data's size, which can't be seen. Give --data-tokens.")
    if train.max_steps and not (train.global_batch_size or train.recipe != AUTO_RECIPE):
        raise Mistake(
            "plan chooses the batch, so give the run's length as train.max_tokens and not in steps."
        )
    by_steps = train.max_steps and train.max_steps * resolve_recipe(train).tokens_per_step
    return train.max_tokens or by_steps or round(train.epochs * data_tokens)


Family = list[tuple[int, Keys]]
"""Models with their parameters, the smallest first."""


def _by_size(given: Keys) -> Family:
    family = {}
    for keys in shapes({key: value for key, value in given.items() if key != "recipe"}):
        family[size_by(keys).parameters.total] = keys
    return sorted(family.items())


def _nearest(family: Family, parameters: float) -> list[Keys]:
    return [keys for _, keys in sorted(family, key=lambda each: abs(math.log(each[0] / parameters)))]


def _best(family: Family, capacity: Capacity, most_tokens: float, is_exact: bool) -> Design:
    """The largest model that gets its share of tokens, and fits the GPUs."""

    def is_within_reach(keys: Keys) -> bool:
        size = size_by(keys)
        affordable, active = (
            affordable_tokens(size, keys, capacity),
            size.parameters.total - size.parameters.idle,
        )
        if is_exact:
            return affordable >= most_tokens
        wanted = min(TOKENS_A_PARAMETER * active, most_tokens)
        return affordable >= wanted >= _FEWEST_TOKENS_A_PARAMETER * active

    reachable = [keys for _, keys in reversed(family) if is_within_reach(keys)]
    return first_that_works(reachable, capacity, most_tokens, is_exact) or design(
        family[0][1], capacity, most_tokens, is_exact
    )


def _others(family: Family, chosen: Design, most_tokens: float) -> dict[str, Design]:
    sides = {
        "smaller": ([each for each in family if each[0] < 0.8 * chosen.parameters], 0.5),
        "larger": ([each for each in family if each[0] > 1.25 * chosen.parameters], 2),
    }
    found = {
        name: first_that_works(
            _nearest(own, factor * chosen.parameters)[:4], chosen.capacity, most_tokens, False
        )
        for name, (own, factor) in sides.items()
    }
    return {name: each for name, each in found.items() if each}


def _run_file(
    written: dict[str, Any], chosen: Design, has_data: bool, cluster: ClusterSettings
) -> dict[str, Any]:
    capacity, keys = chosen.capacity, written | {"train": chosen.keys}
    if not has_data:
        keys["data"] = {"source": PILE} | written.get("data", {})
    if limits := capacity.budget.limits:
        keys["budget"] = {name: round(limit, 6) for name, limit in limits.items()}
    resources = written.get("resources", {})
    if cluster.simulated and chosen.plan.recipe.tensor_parallel > 1:
        keys["train"] = chosen.keys | {"processes_per_node": capacity.gpus_per_node}
    usual = cluster.gpus_per_node or cluster.simulated_gpus
    if capacity.gpus_per_node != resources.get("train", {}).get("gpus_per_node", usual):
        own = resources.get("train", {}) | {"gpus_per_node": capacity.gpus_per_node}
        keys["resources"] = resources | {"train": own}
    return keys
