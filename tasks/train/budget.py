"""A run's budget as a time for training: in all, and for its next job."""

from jobs.contract.errors import Mistake
from jobs.contract.settings import format_duration, format_money
from jobs.contract.train import Allowance, Checkpoint
from tasks.lineage.training_state import kept_checkpoints, ledger_folder
from tasks.reporting.state import RUN_FILE, RunState, StageState
from tasks.reporting.summary import format_hours
from tasks.runtime.cost import Cost, spans_of
from tasks.runtime.ledger import read_record
from tasks.runtime.run import Run
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan

BUDGET = "the budget"
_LATER_STAGES = ("convert", "evaluate", "export")
_STAGE_SECONDS, _SECONDS_A_BILLION, _TASKS_SECONDS = 20, 120, 3600
"""A guess at each later stage's time on one node: by itself, for the parameters, and for the harness."""
_GPU_START_SECONDS = 60
"""A job with less time than this would spend it all before its first step."""
_SLACK_SHARE, _SLACK_SECONDS = 0.01, 20
"""For a restart during the cooldown, the last validation and the job's own end."""


def _in_each_unit(run: Run, cost: Cost) -> dict[str, float]:
    return {**cost._asdict(), "cost": cost.node_hours * run.cluster.node_hour_price}


def _a_second(run: Run, nodes: int) -> dict[str, float]:
    return _in_each_unit(run, Cost(nodes / 3600, nodes * _gpus_a_node(run) / 3600))


def _gpus_a_node(run: Run) -> int:
    """The mock's simulated GPUs count, so that a budget can be tried there."""
    return run.resources("train").gpus_per_node or run.cluster.simulated_gpus


def budget_seconds(run: Run) -> float:
    """How long the whole budget would keep training's nodes. 0 without one."""
    settings, limits = run.settings.train, run.settings.budget.limits
    rates, engine = _a_second(run, settings.nodes + settings.spares), engine_named(settings.engine)
    if limits and not (engine.follows_recipe and engine.cools_down_in_time):
        raise Mistake(
            f"budget: the {settings.engine} engine can't cool down by the clock. Give a time_limit."
        )
    if "cost" in limits and not rates["cost"]:
        raise Mistake("budget.cost needs a node_hour_price in the cluster file.")
    if "gpu_hours" in limits and not rates["gpu_hours"]:
        raise Mistake("budget.gpu_hours would never be reached, as training takes no GPU. Set node_hours.")
    return min((limit / rates[name] for name, limit in limits.items()), default=0)


def allowance_of(run: Run, plan: TrainingPlan, starts: bool) -> Allowance | None:
    """For the live job, or else for the one that `starts`. Refuses a job that it can't pay for."""
    if not (limits := run.settings.budget.limits):
        return None
    kept = kept_checkpoints(run)
    spent, rates = _spent(run, plan, kept), _a_second(run, plan.nodes + plan.settings.spares)
    later = _in_each_unit(run, _later_stages(run, plan))
    if starts and not kept and (name := next((n for n in limits if later[n] >= limits[n]), "")):
        shown = format_money if name == "cost" else format_hours
        raise Mistake(
            f"budget.{name} is {shown(limits[name])}, and the stages after training alone may take "
            f"{shown(later[name])}.\nRaise it to carry on."
        )
    # The later stages' time is a guess, so most of a small budget is still for training.
    left = {
        name: (limit - spent[name] - min(later[name], limit / 3)) / rates[name]
        for name, limit in limits.items()
    }
    tightest, whole = min(left, key=left.__getitem__), budget_seconds(run)
    slack = min(_SLACK_SHARE * whole + _SLACK_SECONDS, whole / 6)
    needed, to_start = _seconds_needed(plan, kept), _GPU_START_SECONDS if plan.gpus_per_node else 2
    if starts and left[tightest] <= max(needed, slack) + to_start and not _has_ended(plan, kept):
        raise _spent_error(tightest, spent[tightest], limits[tightest], kept, needed)
    seconds = left[tightest] - slack
    if max_time := run.settings.train.max_time:
        seconds = min(seconds, max_time - (kept[-1].seconds if kept else 0))
    return Allowance(seconds=round(seconds, 1), grace=round(slack / 2, 1))


def _spent(run: Run, plan: TrainingPlan, kept: list[Checkpoint]) -> dict[str, float]:
    """By all jobs but a live one of training's."""
    state = read_record(run.files, f"{run.dir}/{RUN_FILE}", RunState) or run.report.state
    trains = {"train": StageState(ledgers=[ledger_folder(run)])}
    whole = state.model_copy(update={"stages": state.stages | trains, "run_dir": run.dir})
    gpus, nodes, node_seconds, gpu_seconds = _gpus_a_node(run), plan.nodes, 0.0, 0.0
    for span in spans_of(run.files, whole, run.scheduler):
        if span.stage != "train" or span.kind != "live":
            node_seconds += span.nodes * (span.end - span.start)
            gpu_seconds += (span.gpus or span.nodes * gpus * (span.stage == "train")) * (
                span.end - span.start
            )
    # A run that has come back from its mirror has no ledger, and its checkpoint knows how long it trained.
    if kept and not run.ledger(ledger_folder(run)).head().number:
        node_seconds += kept[-1].seconds * nodes
        gpu_seconds += kept[-1].seconds * nodes * gpus
    return _in_each_unit(run, Cost(node_seconds / 3600, gpu_seconds / 3600))


def _later_stages(run: Run, plan: TrainingPlan) -> Cost:
    each = _STAGE_SECONDS + _SECONDS_A_BILLION * plan.size.parameters.total / 1e9
    seconds = {name: each * run.selected(name) for name in _LATER_STAGES}
    seconds["evaluate"] += _TASKS_SECONDS * bool(run.selected("evaluate") and run.settings.evaluate.tasks)
    return Cost(
        sum(seconds.values()) / 3600, seconds["evaluate"] * run.resources("evaluate").gpus_per_node / 3600
    )


def _has_ended(plan: TrainingPlan, kept: list[Checkpoint]) -> bool:
    """Then a job only has to say so."""
    if not kept or kept[-1].is_cooled_for_another_end(plan.recipe, plan.settings.max_time):
        return False
    timed, last = kept[-1].timed_cooldown, plan.recipe.max_steps
    # A cooldown of no steps leaves nothing to go back to, and under another limit the job trains on.
    return kept[-1].step >= (timed.end if timed and timed.suits(plan.settings.max_time, last) else last)


def _seconds_needed(plan: TrainingPlan, kept: list[Checkpoint]) -> float:
    """A run that goes back to before its cooldown would get worse with less time than that took."""
    if not (kept and kept[-1].is_cooled_for_another_end(plan.recipe, plan.settings.max_time)):
        return 0
    return kept[-1].seconds - max((each.seconds for each in kept if not each.is_cooled), default=0)


def _spent_error(name: str, spent: float, limit: float, kept: list[Checkpoint], needed: float) -> Mistake:
    shown = format_money if name == "cost" else format_hours
    why = f"too little to cool down again, which took {format_duration(needed)}" if needed else "nothing"
    model = f" `pretrain-flows export NAME@{kept[-1].step}` takes the model as it is." if kept else ""
    return Mistake(
        f"budget.{name} is {shown(limit)}, and the run has used {shown(spent)}. With the later stages, "
        f"that leaves training {why}.\nRaise it to carry on.{model}"
    )
