"""The validate stage."""

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.validation import Health
from jobs.validate.inventory import Inventory
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages
from tasks.validate import drain, views
from tasks.validate.checks import Checks, DryChecks, resources_of
from tasks.validate.examination import ENOUGH_TO_TELL, examine
from tasks.validate.history import Conclusion, latest_conclusion, next_folder, open_validation
from tasks.validate.node_checks import check_each_node
from tasks.validate.pairing import next_round
from tasks.validate.plan import fold, named_nodes
from tasks.validate.probes import choose_probe
from tasks.validate.smoke_test import obstacle_to_training

_LINES_A_MESSAGE = 40


class Unfit(Mistake):
    """The validation is over, and what it found stops the run."""

    def __init__(self, message: str, health: Health) -> None:
        super().__init__(message, Cause.UNFIT)
        self.health = health


def _check(run: Run) -> None:
    settings = run.settings.validation
    named_nodes(settings)
    if settings.probe == "nccl-tests" and not run.cluster.runs_mpi:
        raise Mistake(f"validation.probe: nccl-tests needs MPI, which {run.cluster.kind} lacks. Use torch.")


@stage(check=_check, packages=lambda _: Packages(("torch",)), outputs=("status", "logs"), recall=False)
def validate(ctx: Context, anew: bool = True) -> Health:
    """Check the cluster's nodes, and name those that training must avoid.

    Args:
        anew: Without this, it gives the findings of the run's last validation, and tests nothing.
    """
    run = ctx.run
    if not anew:
        return latest_conclusion(run).health
    settings = ctx.settings.validation
    real_gpus = run.resources("train").gpus_per_node and not run.cluster.simulated
    tries_training = bool(real_gpus and settings.nccl and run.selected("train"))
    if run.dry:
        _show_jobs(ctx, tries_training)
        return Health()
    folder, plan = open_validation(run, settings)
    ctx.report.withdraw_views()
    checks = Checks(ctx, folder, settings.start_within)
    with drain.reopening_drained(run.nodes, plan, settings.drain):
        health = examine(ctx, settings, plan, folder)
        if settings.drain:
            drain.apply_verdicts(run.nodes, plan, health, settings.max_drained_share)
    if tries_training and not health.cause:
        healthy = [name for name, node in health.nodes.items() if node.verdict == "healthy"]
        health.cause = obstacle_to_training(checks, healthy)
    health = _conclude(ctx, health)
    _show(ctx, health)
    if run.selected("train"):
        _require_fit_for_training(run, health)
    elif health.status == "error":
        raise Unfit(f"{health.cause or 'no node could be tested'}.", health)
    return health


def _show_jobs(ctx: Context, tries_training: bool) -> None:
    """For a dry run, show the jobs that a validation begins with, on the named nodes or on two stand-ins."""
    run, settings = ctx.run, ctx.settings.validation
    nodes = named_nodes(settings) or ["first-node", "second-node"]
    gpus = resources_of(run).gpus_per_node or int(run.cluster.simulated)
    checks = DryChecks(ctx, next_folder(run, []), settings.start_within)
    check_each_node(checks, settings, nodes, gpus)
    if settings.nccl and len(nodes) >= 2:
        probe = choose_probe(checks, settings, dict.fromkeys(nodes, Inventory()), gpus)
        probe.run(checks, next_round(nodes, set(nodes), [], probe.rules), "round-1", settings.nccl_timeout)
    if tries_training:
        obstacle_to_training(checks, nodes)


def _conclude(ctx: Context, health: Health) -> Health:
    """Tell what has changed before storing the result: an alert may come twice, but isn't lost."""
    path = f"{health.folder}/result.json"
    if rivals := ctx.run.read(path, Conclusion):
        return rivals.health
    history = latest_conclusion(ctx.run).history
    history.enter(health, ctx.settings.validation)
    news = _shortened(history.unsent + health.changes)
    if news and ctx.settings.notify:
        body = "\n".join([*news, f"Logs: {health.folder}"])
        subject = f"{views.title(ctx.settings.name, ctx.run.cluster_name)}: {views.headline(health)}"
        history.unsent = [] if ctx.run.notify(subject, body) else news
    conclusion = Conclusion(health=health, history=history, cluster=ctx.run.cluster_name)
    return ctx.run.create(path, conclusion).health


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _LINES_A_MESSAGE
    return lines[:_LINES_A_MESSAGE] + [f"and {more} more"] * (more > 0)


def _show(ctx: Context, health: Health) -> None:
    for line in views.findings(health):
        (ctx.report.warn if health.status == "fail" or health.out_of_service else ctx.report.note)(line)
    # To a first validation everything is new, and its findings have said it.
    if health.changes and health.folder != next_folder(ctx.run, []):
        text = "; ".join(_shortened(health.changes))
        ctx.report.note(f"Since the last validation: {text}")
        ctx.report.headline("changes", text, label="Since the last validation", section="nodes")
    ctx.report.publish(views.node_table(health))
    if (heat_map := views.heat_map(health)).cells:
        ctx.report.publish(heat_map)
    ctx.report.headline("nodes", views.headline(health), label="Nodes", section="nodes")
    bad = {name: node.reason for name, node in health.nodes.items() if node.bad}
    switches = {name: switch.reason for name, switch in health.switches.items()}
    if bad or switches:
        ctx.report.event("validation.found-fault", nodes=bad, switches=switches, logs=health.folder)
    verdicts = {name: node.verdict for name, node in health.nodes.items()}
    ctx.outputs(status=health.status, simulated=health.simulated, nodes=verdicts, logs=health.folder)
    ctx.outputs(out_of_service=health.out_of_service, switches=switches)


def _require_fit_for_training(run: Run, health: Health) -> None:
    """A cluster that is merely busy is no reason to stop: training will wait its turn."""
    fleet = run.nodes.list(run.resources("train").partition)
    gpus = run.resources("train").gpus_per_node if any(node.gpus for node in fleet) else 0
    in_service = {node.name for node in fleet if node.state in ("idle", "busy") and node.gpus >= gpus}
    left = len(in_service - health.avoid.keys())
    needed = run.settings.train.min_nodes or run.settings.train.nodes
    too_few = bool(health.avoid) and left < needed
    suspects = sum(node.suspect for node in health.nodes.values() if node.check)
    if health.cause and (too_few or not 0 < suspects < ENOUGH_TO_TELL):
        advice = "Fix that, or turn the check off (validation.dcgm, validation.nccl)."
        raise Unfit(f"{health.cause}.\n{advice} The logs are in {health.folder}.", health)
    # A run that has trained waits for its nodes.
    if too_few and not run.dispatcher.has_trained():
        raise Unfit(
            f"training needs {needed} nodes, and only {left} are left without {fold(list(health.avoid))}.\n"
            "Fix those, or lower train.nodes.",
            health,
        )
