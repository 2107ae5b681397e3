"""What a flow of the user's own is made of: `open_run`, and each stage as a Prefect task."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal

import tasks.custom
import tasks.data.stages
import tasks.model.convert
import tasks.model.evaluate
import tasks.model.export
import tasks.train.stage
import tasks.tune.stage
import tasks.validate.stage
from blocks.connecting import connected
from blocks.kinds import KINDS, load_cluster
from blocks.parsing import parse_settings
from blocks.settings import ClusterSettings
from flows import cluster_lifecycle
from flows.hooks import cancel_flow_run, someone_cancelled
from flows.pipeline import all_stages, check_offline, warn
from flows.planning import forecast_of, plan_of
from flows.run_file import read_run_file
from jobs.contract.errors import Mistake
from tasks.planning.capacity import PlanRequest
from tasks.provision.stage import locate
from tasks.reporting.notify import load_notifier
from tasks.runs import opening
from tasks.runtime.run import Run
from tasks.settings import RunSettings

Cluster = ClusterSettings | str | os.PathLike[str]
Given = Mapping[str, Any] | RunSettings | str | os.PathLike[str]
"""A run file's keys, or its path."""

validate = tasks.validate.stage.validate.task
download = tasks.data.stages.download.task
extract = tasks.data.stages.extract.task
curate = tasks.data.stages.curate.task
tokenize = tasks.data.stages.tokenize.task
train = tasks.train.stage.train.task
convert = tasks.model.convert.convert.task
evaluate = tasks.model.evaluate.evaluate.task
export = tasks.model.export.export.task
job = tasks.custom.job.task
tune = tasks.tune.stage.tune.task


@task(cache_policy=NO_CACHE, persist_result=False)
def provision(cluster: Cluster) -> ClusterSettings:
    """Create the cluster and its training image, or adopt them. Returns the cluster, for `open_run`."""
    report = opening.new_report(cluster_lifecycle.SETTINGS)
    reached = cluster_lifecycle.bring_up(cluster_lifecycle.SETTINGS, _cluster(cluster), report)
    with opening.open_run(cluster_lifecycle.SETTINGS, reached, report=report) as run:
        cluster_lifecycle.finish_bringing_up(run)
    return reached


@task(cache_policy=NO_CACHE, persist_result=False)
def plan(
    cluster: Cluster | None = None, settings: Given | None = None, **budget: float | str
) -> dict[str, Any]:
    """A run for a budget, as `plan --json` gives it. Its `settings` are for `open_run`.

    Args:
        budget: The command's options: gpus, days, gpu_hours, cost, parameters, tokens and data_tokens.
    """
    summary, keys = plan_of(parse_settings(PlanRequest, budget), *_located(cluster, settings))
    return summary | {"settings": keys}


@task(cache_policy=NO_CACHE, persist_result=False)
def forecast(cluster: Cluster | None = None, settings: Given | None = None) -> dict[str, Any]:
    """Train a ladder of small runs, and predict this one's final loss, as `forecast --json` gives it."""
    return forecast_of(*_located(cluster, settings))[1]


def _located(cluster: Cluster | None, settings: Given | None) -> tuple[RunSettings, ClusterSettings]:
    chosen, folder = _settings(settings or {})
    return chosen, _cluster(chosen.cluster, folder) if cluster is None else _cluster(cluster)


@contextmanager
def open_run(
    cluster: Cluster | None = None,
    settings: Given | None = None,
) -> Iterator[Run]:
    """Open a run, or carry on with the one of this name. It closes once all submitted stages have ended.

    Runs that are opened inside each other's `with`, on the same cluster, share one connection.

    Args:
        cluster: A block, a saved block's name, a cluster file's path, or `mock`. By default, the settings'.
        settings: A run file's keys, or its path.
    """
    chosen, named = _located(cluster, settings)
    check_offline(chosen, named)
    if chosen.notify:
        load_notifier(chosen.notify)
    located = locate(named)
    with connected(located) as connection:
        try:
            with opening.open_run(chosen, located, report=opening.new_report(chosen, planned=False)) as run:
                warn(run.report, chosen, named)
                # Each stage is checked against the cluster when it is called, but all share one environment.
                run.packages |= {
                    each.name: each.packages(chosen) for each in all_stages() if run.selected(each.name)
                }
                yield run
        except TerminationSignal:
            if (context := FlowRunContext.get()) and someone_cancelled(context.flow_run):
                cancel_flow_run(context.flow_run, located, connection, chosen.name)
            raise


def _settings(given: Given) -> tuple[RunSettings, Path]:
    """Return the settings, and the folder that their `cluster` starts from."""
    if isinstance(given, str | os.PathLike):
        settings, folder = read_run_file(Path(given))
    else:
        settings, folder = parse_settings(RunSettings, given), Path()
    for key, instead in {"custom_stages": "`job`", "teardown": "the `teardown` flow"}.items():
        if getattr(settings, key):
            raise Mistake(f"{key} is for the built-in pipeline. In a flow of your own, call {instead}.")
    beside = {
        "sweep": settings.sweep.vary,
        "evaluate.every": settings.evaluate.every,
        "train.mirror": settings.train.mirror,
    }
    if key := next((key for key, value in beside.items() if value), ""):
        raise Mistake(
            f"{key} is for the built-in pipeline. In a flow of your own, call `flows.pretrain.pretrain`."
        )
    return settings, folder


def _cluster(given: Cluster, folder: Path = Path()) -> ClusterSettings:
    if isinstance(given, ClusterSettings):
        return given.relative_to(Path.cwd())
    reference = os.fspath(given)
    if reference != "mock" and reference.replace("-", "").isalnum() and not (folder / reference).exists():
        found = list(_saved_as(reference))
        if len(found) > 1:
            raise Mistake(
                f'Several blocks are named "{reference}". Write {found[0].kind}-cluster/{reference}.'
            )
        if found:
            return found[0]
    return load_cluster(reference, folder)


def _saved_as(name: str) -> Iterator[ClusterSettings]:
    for kind in KINDS:
        with suppress(Mistake):
            yield load_cluster(f"{kind}-cluster/{name}")
