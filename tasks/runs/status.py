"""Where a run stands, by its scheduler and its folder. It needs no flow, and changes nothing."""

from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any, Literal, cast

from pydantic import BaseModel

from blocks.cluster import Connection, Files
from blocks.job import State, Status
from blocks.job_logs import job_files, read_end
from jobs.contract.errors import PretrainError
from jobs.contract.events import Event
from jobs.contract.settings import format_duration
from tasks.lineage.training_state import checkpoints_in
from tasks.reporting.facts import Fact, Facts
from tasks.reporting.report import Report
from tasks.reporting.state import RunState, StageState
from tasks.runs.controller import ENDED, controllers, on_duty
from tasks.runs.stored import last_account
from tasks.runtime.ledger import Ledger
from tasks.runtime.markers import Markers
from tasks.runtime.tracker import Tracker
from tasks.runtime.work import Attempt, Observer, Outcome
from tasks.train.attempt_metrics import AttemptHistory, read_attempts
from tasks.train.engines import engine_named
from tasks.train.history import describe, interruptions

_LOG_BYTES = 1 << 16
_GOODPUT_KEYS = {"goodput", "seconds", "useful_seconds", "lost_seconds", "spare_node_hours", "replaced_nodes"}
_NO_FLOW = "No flow is following this run."


class ControllerJob(BaseModel):
    id: str
    state: Literal["waiting", "running"]
    node: str = ""


class LiveJob(BaseModel):
    id: str
    stage: str
    state: Literal["waiting", "running"]
    reason: str = ""
    nodes: list[str] = []


class Standing(RunState):
    state: Literal["running", "waiting", "interrupted", "done", "failed", "cancelled"] = "running"
    """Finer than `status`: `waiting` is running, and `interrupted` has failed only for want of a flow."""
    followed: bool = False
    controller: ControllerJob | None = None
    jobs: list[LiveJob] = []
    step: int | None = None
    max_steps: int | None = None
    loss: float | None = None
    seconds_left: float | None = None
    checkpoint_step: int | None = None
    checkpoint: str = ""
    interruptions: list[dict[str, Any]] = []
    goodput: float | None = None
    seconds: float | None = None
    useful_seconds: float | None = None
    lost_seconds: dict[str, float] = {}
    spare_node_hours: float | None = None
    replaced_nodes: list[str] = []
    """These six are training's, as the last flow that followed it gave them."""
    next: str = ""
    """What to do."""

    def facts(self) -> Facts:
        """What `status` shows ahead of the run's stored facts."""
        training = (
            [f"step {self.step:,}" + (f" of {self.max_steps:,}" if self.max_steps else "")]
            if self.step
            else []
        )
        training += [f"loss {self.loss:.3f}"] if self.loss is not None else []
        training += [f"{format_duration(self.seconds_left)} of training left"] if self.seconds_left else []
        jobs = (f"{j.id} ({j.stage}) is {j.state}" + (f": {j.reason}" if j.reason else "") for j in self.jobs)
        boss = self.controller
        facts = {
            "training": ", ".join(training),
            "checkpoint": self.checkpoint and f"step {self.checkpoint_step:,}, in {self.checkpoint}",
            "jobs": "; ".join(jobs),
            "interruptions": describe(self.interruptions),
            "controller": f"{boss.id} is {boss.state}" + (f" on {boss.node}" if boss.node else "")
            if boss
            else "",
        }
        return {key: Fact(label=key.capitalize(), text=text) for key, text in facts.items() if text}


@dataclass(frozen=True)
class _Open:
    """An attempt that no flow has closed."""

    stage: str
    ledger: Ledger
    attempt: Attempt
    statuses: dict[int, Status]

    @property
    def live(self) -> list[Status]:
        return [status for status in self.statuses.values() if status.state.live]

    def outcome(self, connection: Connection) -> Outcome | None:
        """Judge the attempt's ending as a flow would, without changing anything."""
        looking = replace(connection, scheduler=cast(Any, _NoCancel()))
        tracker = Tracker(looking, self.attempt, Observer(), Report(RunState(name=""), []), 0, _LOG_BYTES)
        return self.ledger.outcome(self.attempt.number) or tracker.update(self.statuses)


class _NoCancel:
    def cancel(self, job: object) -> None: ...


def current_state(connection: Connection, run_dir: str) -> Standing:
    """The stored state, corrected by the scheduler: the flow that wrote it may have died since."""
    return _look(connection, run_dir)[0]


def standing(connection: Connection, run_dir: str) -> Standing:
    """Return the run's state, with how far training has come."""
    state, outcomes = _look(connection, run_dir)
    if kept := checkpoints_in(connection.files, run_dir):
        state.step = state.checkpoint_step = kept[-1].step
        state.checkpoint, state.loss = kept[-1].path, next(reversed(kept[-1].recent_losses), None)
    if history := read_attempts(connection.files, Ledger(connection.files, f"{run_dir}/train/ledger")):
        _add_training(state, connection.files, history, outcomes)
    trained = state.stages.get("train", StageState()).outputs
    for key in trained.keys() & _GOODPUT_KEYS:
        setattr(state, key, trained[key])
    if trained.get("steps") == state.step and "final_loss" in trained:
        state.loss, state.seconds_left = trained["final_loss"], None
    return state


def _look(connection: Connection, run_dir: str) -> tuple[Standing, dict[str, Outcome]]:
    """Return the run's state, and by job id the outcomes of the jobs that no flow has seen end."""
    # First, since a controller writes the run's state before it goes.
    duty = on_duty(connection, run_dir)
    state = Standing(**dict(last_account(connection, run_dir)))
    if duty:
        attempt, status = duty[1]
        state.controller = ControllerJob(
            id=attempt.job.id, state=status.state.value, node="".join(status.nodes[:1])
        )
    state.followed = bool(duty or (state.follower and state.follower.alive))
    announced = sorted(Markers(connection.files, run_dir).announced(), key=lambda each: each[2].number)
    polled = connection.scheduler.poll([attempt.job for _, _, attempt in announced]) if announced else {}
    opened = [_Open(stage, ledger, attempt, polled[attempt.job.id]) for stage, ledger, attempt in announced]
    outcomes = {e.attempt.job.id: ended for e in opened if not e.live and (ended := e.outcome(connection))}
    for each in opened:
        _add_job(state, each)
    if state.jobs or duty:
        state.status, state.error = "running", "" if state.followed else _NO_FLOW
    elif state.status == "running" and not state.followed:
        state.status, state.error = "failed", _NO_FLOW
    state.state = state.status
    if state.error == _NO_FLOW:
        _settle_without_flow(state, opened, outcomes)
        state.error += _fate_of_controller(connection, run_dir)
    if state.state == "running" and state.jobs and all(job.state == "waiting" for job in state.jobs):
        state.state = "waiting"
    state.next = _advice(state)
    return state, outcomes


def _add_job(state: Standing, opened: _Open) -> None:
    job, stage = opened.attempt.job, state.stages.get(opened.stage, StageState())
    stage.jobs += [] if job.id in stage.jobs else [job.id]
    stage.ledgers += [] if opened.ledger.folder in stage.ledgers else [opened.ledger.folder]
    if live := opened.live:
        stage.status, waits = "running", all(status.state is State.WAITING for status in live)
        nodes = list(dict.fromkeys(node for status in live for node in status.nodes))
        phase, reason = ("waiting", live[0].reason) if waits else ("running", "")
        state.jobs.append(LiveJob(id=job.id, stage=opened.stage, state=phase, reason=reason, nodes=nodes))


def _settle_without_flow(state: Standing, opened: list[_Open], outcomes: dict[str, Outcome]) -> None:
    """A stage that was running has come as far as its last job."""
    last_jobs = {each.stage: each for each in opened}
    state.state = "running" if state.jobs else "interrupted"
    for name, stage in state.stages.items():
        if stage.status != "running" or any(job.stage == name for job in state.jobs):
            continue
        job = last_jobs[name].attempt if name in last_jobs else None
        outcome = outcomes.get(job.job.id) if job and job.records else None
        failure = outcome and outcome.failure
        if job and failure:
            state.error = f"{name}: job {job.job.id} {failure.message}\n{state.error}"
        if failure and failure.kind != "fault":
            stage.status = "cancelled" if failure.kind == "cancelled" else "failed"
            if not state.jobs:
                state.status = state.state = stage.status
        elif outcome and not failure and name == "train":
            stage.status = "done"
        else:
            stage.status, stage.interrupted = "failed", True


def _fate_of_controller(connection: Connection, run_dir: str) -> str:
    for controller in controllers(connection, run_dir)[-1:]:
        said = controller.text(ENDED) if controller.has(ENDED) else "Its controller is gone."
        return said and f"\n{said}"
    return ""


def _advice(state: Standing) -> str:
    if state.followed and state.status == "running":
        return "Nothing. `logs --follow` watches it, and `cancel` stops it."
    return {
        "done": "",
        "failed": "Fix the cause. Then `pretrain` or `resume` carries on.",
        "cancelled": "`resume` carries on, and with --detach needs no machine of yours.",
        "interrupted": "`resume` carries on, and with --detach needs no machine of yours.",
    }.get(state.state, "`resume --detach`, or the run stops when its job does.")


def _add_training(
    state: Standing, files: Files, history: list[AttemptHistory], outcomes: dict[str, Outcome]
) -> None:
    """A metrics is as old as the last flow that followed the job, so the job's own log completes it."""
    engine = engine_named(state.settings.get("train", {}).get("engine", "torch"))
    steps: list[Event] = []
    for place, (attempt, outcome, metrics) in enumerate(history):
        if outcome and place < len(history) - 2:
            continue
        events = [event for line in _log_end(files, attempt) if (event := engine.translate(line))]
        metrics.resumed = next(
            (each["step"] for each in events if each["kind"] == "resumed"), metrics.resumed
        )
        metrics.saved = max(
            [metrics.saved, *(each["step"] for each in events if each["kind"] == "checkpoint")]
        )
        if own := [each for each in events if each["kind"] == "step"]:
            steps, metrics.step = own, max(metrics.step, own[-1]["step"])
        if place == len(history) - 1:
            metrics.saved = max(metrics.saved, state.checkpoint_step or 0)
        elif not history[place + 1].metrics.resumed:
            history[place + 1].metrics.resumed = metrics.saved or metrics.resumed
        history[place] = AttemptHistory(attempt, outcome or outcomes.get(attempt.job.id), metrics)
    state.interruptions = interruptions(history)
    if steps:
        state.step, state.loss, state.max_steps = steps[-1]["step"], steps[-1]["loss"], steps[-1].get("total")
        if state.max_steps and (seconds := [each["seconds"] for each in steps if each.get("seconds")]):
            # The job's own figure counts train.max_time.
            by_steps = median_low(seconds) * (state.max_steps - steps[-1]["step"])
            state.seconds_left = round(steps[-1].get("seconds_left", by_steps), 1)


def _log_end(files: Files, attempt: Attempt) -> list[str]:
    """An engine reports from its first rank or its last."""
    with suppress(PretrainError):
        names = job_files(files.list(attempt.job.folder), "log").get(0, [])
        ends = (
            read_end(files, f"{attempt.job.folder}/{n}", _LOG_BYTES)
            for n in dict.fromkeys(names[:1] + names[-1:])
        )
        return [line for end in ends for line in end.splitlines()]
    return []
