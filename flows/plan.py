"""The `plan` flow, whose artifacts hold a plan and its run file."""

from typing import Any

import yaml

from blocks.parsing import parse_settings
from blocks.registered import AnyCluster
from flows.hooks import cluster_of
from flows.own_flow import ending, own_flow
from flows.planning import plan_of
from flows.run_file import read_pasted
from tasks.planning.capacity import PlanRequest
from tasks.planning.summary import choices_of, in_short
from tasks.reporting.views import Table, Text
from tasks.runs.opening import new_report
from tasks.settings import RunSettings


@own_flow("plan")
def plan(
    cluster: AnyCluster,
    gpus: int = 0,
    days: float = 0,
    gpu_hours: float = 0,
    cost: float = 0,
    parameters: str = "",
    tokens: str = "",
    run_file: str = "",
) -> dict[str, Any]:
    """Choose a model, its length and its settings for a budget. Nothing is started.

    Args:
        cluster: Gives the GPUs on a node, and its price.
        gpus: How many GPUs there are, spares included.
        days: For how long.
        gpu_hours: The budget in GPU-hours, in place of days.
        cost: The budget in money, in place of days.
        parameters: Fix the model's size, such as 7B.
        tokens: Fix the run's length, such as 300B.
        run_file: The data, and any settings to keep. Paste a run file, or give its path.
    """
    budget = {"gpus": gpus, "days": days, "gpu_hours": gpu_hours, "cost": cost}
    request = parse_settings(PlanRequest, budget | {"parameters": parameters or 0, "tokens": tokens or 0})
    settings = read_pasted(run_file)
    summary, _ = plan_of(request, settings, cluster_of(settings, cluster))
    report = new_report(RunSettings(name="plan"), planned=False).of("plan")
    report.publish(Table(key="rules", title="The plan", rows=summary["rules"]))
    report.publish(Table(key="choices", title="Other choices", rows=choices_of(summary)))
    text = yaml.safe_dump(summary["settings"], sort_keys=False, allow_unicode=True)
    report.publish(Text(key="run-file", title="Run file, for train-a-model", text=text))
    size, length = (in_short(summary["plan"][name]) for name in ("parameters", "tokens"))
    return ending(summary, " ".join([f"{size} parameters on {length} tokens.", *summary["notes"]]))
