"""The pipeline's stages in order. It loads no Prefect, so checks and dry runs answer at once."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from blocks.secrets import resolve_secret
from blocks.settings import ClusterSettings
from flows import cluster_lifecycle
from flows.sweeping import Member, sweep_over
from jobs.contract.errors import PretrainError
from jobs.contract.validation import Health
from tasks.custom import check_custom_stage, custom_stage
from tasks.data.stages import curate, download, extract, tokenize
from tasks.lineage.base_model import base_model
from tasks.lineage.training_state import checkpoint_folders, training_ledger
from tasks.model.convert import convert
from tasks.model.evaluate import evaluate
from tasks.model.export import check_tokenizer, export, needs_evaluation
from tasks.model.periodic_evaluation import evaluating_beside
from tasks.provision.stage import check_teardown, repairs, wanted
from tasks.reporting.notify import load_notifier
from tasks.reporting.report import Report
from tasks.reporting.state import RunState
from tasks.runs.grid import members_of
from tasks.runs.mirror import mirroring
from tasks.runs.opening import dry_run, new_report, open_run
from tasks.runs.request import Request
from tasks.runtime.retries import remaking
from tasks.runtime.run import Run
from tasks.runtime.stage import Missing, Stage, context_of
from tasks.settings import RunSettings
from tasks.stages import ENTRIES
from tasks.train.fork_summary import show_differences
from tasks.train.identity import find_fork, pin_fork
from tasks.train.preflight import will_start
from tasks.train.resolve import resolve
from tasks.train.stage import train
from tasks.validate.stage import validate

T = TypeVar("T")


def all_stages() -> list[Stage[Any, Any]]:
    return [entry.load() for entry in ENTRIES]


def _stages(run: Run) -> None:
    then = _Followers(run)
    then("provision", cluster_lifecycle.finish_bringing_up(run))  # type: ignore[func-returns-value]
    with mirroring(run) as on_trained:
        # Only its mirror can tell whether a run on an empty cluster is new, and what it has inherited.
        for stage in all_stages() if run.settings.train.mirror and not run.dry else ():
            run.patiently(partial(stage.admit, run))
        _pin_parent(run)
        health = then("validate", _start_validation(run))
        archives = then("download", download(run))
        texts = then("extract", extract(run, archives))
        texts = then("curate", curate(run, texts) if run.selected("curate") else texts)
        corpus = then("tokenize", tokenize(run, texts))
        if not isinstance(corpus, Missing):
            check_tokenizer(run, corpus)
        with evaluating_beside(run):
            training = partial(train, run, corpus, _awaited(health))
            trained = then("train", remaking(run.report, training, partial(tokenize, run, texts)))
            on_trained()
        model = then("convert", convert(run, trained, corpus))
        evaluation = then("evaluate", evaluate.submit(run, model))
        exporting = partial(export, run, model, evaluation.result() if needs_evaluation(run) else None)
        then("export", remaking(run.report, exporting, partial(convert, run, trained, corpus)))
        then.wait()


def _pin_parent(run: Run) -> None:
    """Preparing the data may take longer than a live parent keeps the step that this run starts from."""

    def pin() -> str:
        training, base = resolve(run), base_model(run)
        fork = find_fork(run, training)
        show_differences(context_of(run, "train"), replace(training, fork=fork))
        return pin_fork(run, fork or (base.checkpoint if base else None))

    settings = run.settings.train
    if run.selected("train") and (settings.resume_from or settings.init_from) and not settings.rehearse:
        run.patiently(lambda: bool(checkpoint_folders(run)) or pin())


def _start_validation(run: Run) -> "Future[Health] | Health":
    """It goes beside the data stages, unless it may end in a reboot of the nodes that those are on."""
    anew = run.selected("validate") and (not run.selected("train") or run.patiently(lambda: _is_due(run)))
    if anew and not run.dry and repairs(run.cluster):
        return cluster_lifecycle.validate_and_repair(run)
    health = validate.submit(run, anew)
    health.add_done_callback(lambda ended: _halt_if_failed(run, ended))
    return health


def _is_due(run: Run) -> bool:
    """Validation goes before a run's training starts, and not again when only its controller has."""
    if run.restarted and training_ledger(run).head().number:
        return any(stage == "validate" for stage, _, _ in run.dispatcher.markers.announced())
    return will_start(run, resolve(run))


def _halt_if_failed(run: Run, future: "Future[Any]") -> None:
    """Data jobs could wait for ever on a cluster that has just been found unfit."""
    try:
        future.result()
    except BaseException as error:
        run.dispatcher.halt(error)


def _awaited(value: "Future[T] | T") -> T:
    return value.result() if hasattr(value, "add_done_callback") else value  # type: ignore[union-attr]


class _Followers:
    """Is told of each stage's result or future, and submits the added and custom stages that follow."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._results: dict[str, Any] = {}

    def __call__(self, stage: str, result: T) -> T:
        results, settings = self._results, self._run.settings
        results[stage] = result
        for entry in ENTRIES:
            if entry.takes and entry.name not in results and results.keys() >= set(entry.takes):
                results[entry.name] = entry.load().submit(self._run, *(results[n] for n in entry.takes))
        for custom in settings.custom_stages:
            upstream = settings.upstream_of(custom)
            if custom.name not in results and results.keys() >= set(upstream):
                results[custom.name] = custom_stage.submit(
                    self._run, custom.name, [results[n] for n in upstream]
                )
        return result

    def wait(self) -> None:
        for result in self._results.values():
            _awaited(result)


def check_offline(settings: RunSettings, cluster: ClusterSettings) -> None:
    """Refuse what the settings alone rule out, before a connection is made or a cluster is paid for."""
    _check_custom_stages(dry_run(settings, cluster, all_stages(), presume_new=wanted(cluster)))
    for member in members_of(settings) if settings.sweep.vary else ():
        check_offline(member, cluster)
    if settings.teardown:
        check_teardown(cluster, delete_storage=False)
    for place in filter(None, settings.secrets.values()):
        resolve_secret(place)


def _check_custom_stages(run: Run) -> None:
    outputs = {stage.name: stage.outputs for stage in (cluster_lifecycle.provision, *all_stages())}
    for custom in run.settings.custom_stages:
        if run.settings.reaches(custom.name):
            check_custom_stage(run, custom, outputs)
        outputs[custom.name] = custom_stage.outputs


def warn(report: Report, settings: RunSettings, cluster: ClusterSettings) -> None:
    if warning := cluster_lifecycle.teardown_warning(settings, cluster):
        report.of("teardown").note(warning)


def run_pipeline(settings: RunSettings, cluster: ClusterSettings, member: Member | None = None) -> RunState:
    """`member` takes each run of a sweep through the pipeline, in place of this function."""
    check_offline(settings, cluster)
    if settings.notify:
        load_notifier(settings.notify)
    report, warning = new_report(settings), cluster_lifecycle.teardown_warning(settings, cluster)
    warn(report, settings, cluster)
    with _telling_the_end(report):
        with open_run(
            settings, cluster_lifecycle.bring_up(settings, cluster, report), all_stages(), report
        ) as run:
            _check_custom_stages(run)
            # Only `resume` needs it, and that can be given the run file instead.
            with suppress(PretrainError):
                report.state.request = Request.of(run).store(run.files, run.dir)
            if settings.sweep.vary:
                sweep_over(run, member or run_pipeline)
            else:
                _stages(run)
            run.notify(f"{settings.name} is done", f"Its files are in {run.dir}.\n{warning}".strip())
        cluster_lifecycle.tear_down(settings, cluster, report)
    return report.state


@contextmanager
def _telling_the_end(report: Report) -> Iterator[None]:
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        for display in report.displays:
            display.ended(report.state, error)


def show_pipeline(settings: RunSettings, cluster: ClusterSettings) -> dict[str, Any]:
    """A dry run: tell the displays of every script and manifest. Returns the `settings` and the `plan`."""
    report = new_report(settings)
    if settings.sweep.vary:
        members = members_of(settings)
        report.show("sweep: runs, of which the first is shown", "\n".join(each.name for each in members))
        for member in members[1:]:
            dry_run(member, cluster, all_stages(), presume_new=True)
        return show_pipeline(members[0], cluster) | {"settings": settings.shown()}
    warn(report, settings, cluster)
    reached = cluster_lifecycle.bring_up(settings, cluster, report, dry=True)
    run = dry_run(settings, reached, all_stages(), report, presume_new=True)
    _check_custom_stages(run)
    _stages(run)
    return {"settings": run.settings.shown(), "plan": run.outputs["train"].get("plan") or None}
