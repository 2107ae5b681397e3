"""Runs that train nothing: an average of checkpoints, and a published model that is scored as a baseline."""

import re
from collections.abc import Sequence
from contextlib import suppress

from blocks.cluster import Connection
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.fingerprints import fingerprint
from tasks.lineage.base_model import published_model
from tasks.lineage.past import recall_past
from tasks.model.average import Part, average, require_free_name
from tasks.model.baseline import Scoring, baseline, scoring_like
from tasks.model.convert import convert
from tasks.model.evaluate import evaluate
from tasks.model.export import export
from tasks.reporting.report import Report
from tasks.reporting.state import RunState, StageState
from tasks.runs.opening import new_report, open_run
from tasks.runs.request import Request
from tasks.runtime.run import Run
from tasks.settings import RunSettings


def looking(settings: RunSettings, cluster: ClusterSettings, connection: Connection) -> Run:
    """A run that only reads the workdir, so that a refusal leaves no folder behind."""
    return Run(settings, cluster, connection, Report(RunState(name=settings.name), []), aside=True)


def run_average(source: Run, name: str, parts: Sequence[Part]) -> RunState:
    """`source` is the newest part's run, under the settings that the average is to have."""
    require_free_name(source, name, parts)
    recall_past(source)
    for stage in (convert, evaluate, export):
        stage.admit(source)
    settings = source.asked.model_copy(update={"name": name})
    with open_run(settings, source.cluster, report=_starting_with("average", settings)) as run:
        run.packages |= source.packages
        with suppress(PretrainError):
            run.report.state.request = Request.of(run).store(run.files, run.dir)
        checkpoint = average(run, parts)
        # Its folder now says what it has inherited.
        recall_past(run)
        model = convert(run, checkpoint)
        evaluation = evaluate(run, model) if run.selected("evaluate") else None
        if run.selected("export"):
            export(run, model, evaluation)
    return run.report.state


def baseline_name(source: str, like: str) -> str:
    """Scores on the text of another run don't replace these."""
    words = re.sub(r"[^\w.-]+", "-", source.rstrip("/").rpartition("/")[2], flags=re.ASCII)
    return f"baseline-{words[:60]}-{fingerprint(source.rstrip('/'), like)[:6]}"


def run_baseline(looker: Run, source: str, like: str) -> RunState:
    """Score a folder or a hub id on the held-out text of the run named `like`, if any."""
    settings, base = looker.settings, published_model(looker, source)
    if not (like or settings.evaluate.text or settings.evaluate.tasks):
        raise Mistake("There is nothing to score it on. Give --like RUN, evaluate.text or evaluate.tasks.")
    scoring = scoring_like(looker, like) if like else Scoring()
    scoring.context = settings.train.model.model_dump()["context"] or scoring.context
    with open_run(
        settings, looker.cluster, [baseline, evaluate], _starting_with("baseline", settings)
    ) as run:
        if not evaluate(run, baseline(run, base, scoring)).results:
            raise Mistake(f'Nothing was scored, since "{like}" holds no data out. Give evaluate.text.')
    return run.report.state


def _starting_with(stage: str, settings: RunSettings) -> Report:
    report = new_report(settings)
    report.state.stages = {stage: StageState(), **report.state.stages}
    return report
