"""The pipeline's stages in order. It loads no Prefect, so checks and dry runs answer at once."""

from typing import Any

from blocks.secrets import resolve_secret
from blocks.settings import ClusterSettings
from tasks.cluster_life import bring_up, finish_bringing_up, tear_down, validate_and_repair
from tasks.convert import convert
from tasks.corpus.stages import download, extract, tokenize
from tasks.evaluate import evaluate
from tasks.export import check_tokenizer, export
from tasks.provision.stage import check_teardown
from tasks.reporting.notify import load_notifier
from tasks.reporting.report import Report
from tasks.runtime.dry import DryRun
from tasks.runs.opening import check_stages, new_report, open_run
from tasks.runtime.run import Run
from tasks.runtime.stage import Stage, is_missing
from tasks.reporting.state import RunState
from tasks.settings import RunSettings
from tasks.train.stage import train
from tasks.validate.stage import validate

STAGES: tuple[Stage[Any, Any], ...] = (
    validate,
    download,
    extract,
    tokenize,
    train,
    convert,
    evaluate,
    export,
)


def _stages(run: Run) -> None:
    finish_bringing_up(run)
    health = validate_and_repair(run)
    archives = download(run)
    texts = extract(run, archives)
    corpus = tokenize(run, texts)
    if not is_missing(corpus):
        check_tokenizer(run, corpus)
    trained = train(run, corpus, health)
    model = convert(run, trained, corpus)
    evaluation = evaluate(run, model, trained, corpus)
    export(run, model, evaluation)


def check_offline(settings: RunSettings, cluster: ClusterSettings) -> None:
    """Refuse what the settings alone rule out, before a connection is made or a cluster is paid for."""
    check_stages(DryRun(settings, cluster, Report(RunState(name=settings.name), displays=[])), STAGES)
    if settings.teardown:
        check_teardown(cluster, delete_storage=False)
    for place in filter(None, settings.secrets.values()):
        resolve_secret(place)


def run_pipeline(settings: RunSettings, cluster: ClusterSettings) -> RunState:
    check_offline(settings, cluster)
    if settings.notify:
        load_notifier(settings.notify)
    report = new_report(settings)
    with open_run(settings, bring_up(settings, cluster, report), STAGES, report) as run:
        _stages(run)
        run.notify(f"{settings.name} is done", f"Its files are in {run.dir}.")
    tear_down(settings, cluster, report)
    return report.state


def show_pipeline(settings: RunSettings, cluster: ClusterSettings) -> None:
    """A dry run: tell the displays of every script and manifest."""
    report = new_report(settings)
    run = DryRun(settings, bring_up(settings, cluster, report, dry=True), report)
    check_stages(run, STAGES)
    _stages(run)
