"""The validate stage, and the quick check of the nodes of a failed training job."""

from collections.abc import Sequence

from jobs.contract.errors import Mistake
from jobs.contract.validation import Health
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.train.state import is_live_or_done
from tasks.validate import drain, views
from tasks.health.examination import examine
from tasks.health.plan import Plan, fold, named_nodes, plan_after_failure
from tasks.validate.series import Conclusion, latest_conclusion, open_validation

_QUICK_DCGM_LEVEL = 2
_QUICK_START_WITHIN = 300
_ENOUGH_TO_TELL = 4
"""With fewer nodes than this, a failure of them all says little of the rest of the cluster."""
_LINES_A_MESSAGE = 40


class Unfit(Mistake):
    """The validation is over, and what it found stops the run."""

    def __init__(self, message: str, health: Health) -> None:
        super().__init__(message, "unfit")
        self.health = health


def _check(run: Run) -> None:
    settings = run.settings.validation
    named_nodes(settings)
    if settings.probe == "nccl-tests" and not run.cluster.runs_mpi:
        raise Mistake(f"validation.probe: nccl-tests needs MPI, which {run.cluster.kind} lacks. Use torch.")


@stage(check=_check, recall=False)
def validate(run: Run) -> Health:
    """Check the cluster's nodes, and name those that training must avoid."""
    if run.selected("train") and is_live_or_done(run):
        return latest_conclusion(run).health
    settings = run.settings.validation
    folder, plan = open_validation(run, settings)
    if run.dry:
        examine(run, settings, plan, folder)
        return Health()
    with drain.on_trial(run.nodes, plan):
        health = examine(run, settings, plan, folder)
        if settings.drain:
            drain.settle(run.nodes, plan, health, settings.max_drained_share)
    health = _conclude(run, health)
    _show(run, health)
    if run.selected("train"):
        _require_fit_for_training(run, health)
    elif health.status == "error":
        raise Unfit(f"{health.cause or 'no node could be tested'}.", health)
    return health


def check_nodes(run: Run, nodes: Sequence[str], folder: str) -> Health:
    """Check the nodes of a job that failed, once for each `folder`. Failures that all share blame nobody."""
    if health := run.read(f"{folder}/health.json", Health):
        return health
    usual = run.settings.validation
    quick = {
        "dcgm_level": min(usual.dcgm_level, _QUICK_DCGM_LEVEL),
        "start_within": min(usual.start_within, _QUICK_START_WITHIN),
        "group_size": 2,
        "round_robin": False,
    }
    partners = 2 if usual.nccl and len(nodes) < _ENOUGH_TO_TELL else 0
    plan: Plan = run.create(f"{folder}/plan.json", plan_after_failure(run, nodes, partners))
    # These jobs take validation's resources, and aren't counted as tries of the caller's stage.
    caller, run.report.stage = run.report.stage, "validate"
    try:
        health = examine(run, usual.model_copy(update=quick), plan, folder)
    finally:
        run.report.stage = caller
    for node in health.nodes.values():
        node.suspect &= not health.cause
    return run.create(f"{folder}/health.json", health)


def _conclude(run: Run, health: Health) -> Health:
    """Tell what has changed before storing the result: an alert may come twice, but isn't lost."""
    path = f"{health.folder}/result.json"
    if rivals := run.read(path, Conclusion):
        return rivals.health
    history = latest_conclusion(run).history
    history.enter(health, run.settings.validation)
    news = history.unsent + health.changes
    if len(news) > _LINES_A_MESSAGE:
        news[_LINES_A_MESSAGE:] = [f"and {len(news) - _LINES_A_MESSAGE} more"]
    if news and run.settings.notify:
        body = "\n".join([*news, f"Logs: {health.folder}"])
        history.unsent = [] if run.notify(f"{run.settings.name}: {views.headline(health)}", body) else news
    return run.create(path, Conclusion(health=health, history=history)).health


def _show(run: Run, health: Health) -> None:
    for line in views.findings(health):
        run.report.note(line)
    run.report.publish(views.node_table(health))
    if (heat_map := views.heat_map(health)).cells:
        run.report.publish(heat_map)
    run.report.headline("Nodes", views.headline(health))
    verdicts = {name: node.verdict for name, node in health.nodes.items()}
    run.outputs(status=health.status, simulated=health.simulated, nodes=verdicts, logs=health.folder)


def _require_fit_for_training(run: Run, health: Health) -> None:
    """A cluster that is merely busy is no reason to stop: training will wait its turn."""
    fleet = run.nodes.list(run.resources("train").partition)
    gpus = run.resources("train").gpus_per_node if any(node.gpus for node in fleet) else 0
    in_service = {node.name for node in fleet if node.state in ("idle", "busy") and node.gpus >= gpus}
    left = len(in_service - health.avoid.keys())
    needed = run.settings.train.min_nodes or run.settings.train.nodes
    too_few = bool(health.avoid) and left < needed
    suspects = sum(node.suspect for node in health.nodes.values() if node.check)
    if health.cause and (too_few or not 0 < suspects < _ENOUGH_TO_TELL):
        advice = "Mend that, or turn the check off (validation.dcgm, validation.nccl)."
        raise Unfit(f"{health.cause}.\n{advice} The logs are in {health.folder}.", health)
    if too_few:
        raise Unfit(
            f"training needs {needed} nodes, and only {left} are left without {fold(list(health.avoid))}.\n"
            "Mend those, or lower train.nodes.",
            health,
        )
