"""`pretrain-flows export`."""

from typing import Any

from flows.cli.common import Assignments, Cluster, JsonFlag, Step
from flows.cli.one_checkpoint import conclude, converted
from tasks.model.evaluate import evaluate
from tasks.model.export import export as export_stage
from tasks.runtime.stage import Stage
from tasks.settings import RunSettings


def export(
    name: Step, /, *, cluster: Cluster = "", assignments: Assignments = (), as_json: JsonFlag = False
) -> None:
    """Convert and export any kept checkpoint. The run may be training, and is left as it is."""
    with converted(name, cluster, assignments, _stages) as (run, model):
        export_stage(run, model, evaluate(run, model) if run.selected("evaluate") else None)
    conclude(run, as_json)


def _stages(settings: RunSettings) -> list[Stage[Any, Any]]:
    has_thresholds = settings.evaluate.at_most or settings.evaluate.at_least
    return [evaluate, export_stage] if has_thresholds or settings.export.upload else [export_stage]
