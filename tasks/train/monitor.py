"""Following a training job: show its progress, keep its metrics, and end it when it hangs."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import median, median_low
from typing import Self

from blocks.cluster import Files
from blocks.job import State, Status
from blocks.job_logs import job_files
from jobs.contract.errors import PretrainError, TransientError
from jobs.contract.events import Event
from jobs.contract.failures import Cause, Failure
from jobs.contract.pace import RoundTiming
from jobs.contract.script import SCRIPT_FOLDER
from jobs.contract.settings import format_duration
from jobs.contract.train import TrainJob, checkpoint_folder
from tasks.lineage.training_state import kept_checkpoints
from tasks.runtime.context import Context
from tasks.runtime.ledger import Ledger
from tasks.runtime.work import Attempt, Observer
from tasks.train.attempt_metrics import AttemptHistory, AttemptMetrics, metrics_path, read_attempts
from tasks.train.engines.base import TrainingPlan
from tasks.train.forecast import kept_forecast
from tasks.train.gpu_views import publish_gpus
from tasks.train.history import publish_account, publish_charts
from tasks.train.inspection import point_to_batch, show_batch
from tasks.train.recovery import blame
from tasks.train.recovery.in_place import failure_of_round, restarts_in_place
from tasks.train.recovery.restarts import Growth, Replacement, enter_rounds, explain_hang

_PLOTTED_STEPS = 500
_FIRST_PUBLISH_SECONDS, _PUBLISH_SECONDS = 30, 60
_AGENTS_SECONDS = 180
"""What a job that restarts in place gets beyond an allowance, to end its workers and check its nodes."""
_TIMEOUT_SETTINGS = {"starting": "startup_timeout", "saving": "save_timeout"}
_STRETCH_STEPS = 20
_SLOW_SHARE = 0.8
_LASTING_SECONDS = 600
_SAMPLES, _SAMPLE_BYTES = 200, 4096


class Slowdown:
    """Compares the median rate of each stretch of steps with the best, so one slow step is no drop."""

    def __init__(self, best_rate: float = 0) -> None:
        self.best_rate = best_rate
        self._rates: list[float] = []
        self._slow_seconds = self._stretch_seconds = 0.0

    def add(self, rate: float, seconds: float) -> float | None:
        """The share of the best rate that is left, once for each drop that has lasted."""
        self._rates.append(rate)
        self._stretch_seconds += seconds
        if len(self._rates) < _STRETCH_STEPS:
            return None
        typical, before = median(self._rates), self._slow_seconds
        self.best_rate = max(self.best_rate, typical)
        self._slow_seconds = before + self._stretch_seconds if typical < _SLOW_SHARE * self.best_rate else 0
        self._rates, self._stretch_seconds = [], 0
        return typical / self.best_rate if before < _LASTING_SECONDS <= self._slow_seconds else None


class TrainingObserver(Observer):
    def __init__(self, ctx: Context, ledger: Ledger, task: TrainJob, plan: TrainingPlan) -> None:
        self._ctx, self._ledger, self._task, self._plan = ctx, ledger, task, plan
        self._attempt: Attempt | None = None
        self._has_agents = restarts_in_place(plan.settings)
        run = ctx.run
        self._forecast = None if run.dry or task.rehearsal else kept_forecast(run.files, run.dir, task.recipe)
        run.forecast_lines = self._forecast.lines() if self._forecast else {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._store()

    def begin(self, attempt: Attempt) -> None:
        self._store()
        run, path = self._ctx.run, metrics_path(attempt)
        history = [
            each for each in read_attempts(run.files, self._ledger) if each.attempt.number < attempt.number
        ]
        self._history, self._earlier = history, [entry.metrics for entry in history]
        self._outcomes = [entry.outcome for entry in history if entry.outcome]
        self._replacement = Replacement(self._ctx, self._ledger, self._plan, attempt, self._outcomes)
        self._growth = Growth(self._ctx, self._ledger, self._plan, attempt, self._outcomes)
        stored = AttemptMetrics.if_whole(run.files.read(path), path)
        self._metrics = stored or self._new_metrics()
        if not stored and history and (outcome := history[-1].outcome) and outcome.failure:
            facts = {"job": attempt.job.id, "attempt": attempt.number, "step": self._metrics.resumed}
            self._ctx.report.event("training.restarted", cause=str(outcome.failure.cause), **facts)
        elif not stored and self._metrics.resumed:
            self._ctx.report.note(f"Job {attempt.job.id} resumes from step {self._metrics.resumed:,}.")
        self._attempt, self._nodes = attempt, 0
        self._slowdown = Slowdown(self._metrics.best_rate)
        self._latest: Event | None = None
        self._seconds: deque[float] = deque(maxlen=50)
        self._phase, self._publish_at = "starting", time.monotonic() + _FIRST_PUBLISH_SECONDS
        self._silent_since: float | None = None
        self._has_read_start = False
        self._enter_rounds()
        self._store()

    def translate(self, line: str) -> Event | None:
        return self._plan.engine.translate(line)

    def event(self, element: int, event: Event) -> None:
        metrics, kind = self._metrics, event["kind"]
        if kind == "step":
            self._step(event)
        elif kind in ("restart", "stint"):
            self._follow_rounds(event)
        elif kind == "resumed" and not event.get("round"):
            metrics.resumed, self._has_read_start = event["step"], True
        elif kind in ("validation", "held_out"):
            self._validated(event["step"], event["loss"]) if "loss" in event else metrics.plot(event)
        elif kind in ("transport", "batch"):
            self._report(event)
        elif kind == "straggler":
            self._replacement.take(event)
        elif kind == "spike" and event["step"] > metrics.spiked:
            self._tell_of_spike(event)
        elif kind == "checkpoint" and event["step"] > metrics.saved:
            metrics.saved = step = event["step"]
            is_ours, task = self._plan.engine.follows_recipe, self._task
            path = checkpoint_folder(task.checkpoints, step) if is_ours else f"{task.folder}/{SCRIPT_FOLDER}"
            self._ctx.report.event("checkpoint.saved", step=step, path=path)
            self._store()
        if kind in ("step", "phase"):
            self._phase, self._silent_since = event.get("name", "stepping"), time.monotonic()

    def _report(self, event: Event) -> None:
        if event["kind"] == "batch":
            show_batch(self._ctx, event["step"], event["documents"])
        else:
            self._ctx.report.note(f"NCCL uses the network {event['network']}.")
            self._ctx.outputs(transport=event["network"])

    def tick(self, statuses: dict[int, Status]) -> TransientError | None:
        now, status = time.monotonic(), statuses[0]
        rounds = self._metrics.rounds
        self._nodes = (rounds[-1].nodes if rounds else len(status.nodes)) or self._nodes
        if status.state is State.RUNNING:
            self._metrics.started = status.started or self._metrics.started or time.time()
            self._growth.consider(self._nodes)
        is_training = self._ctx.run.is_training
        (is_training.clear if status.state is State.WAITING else is_training.set)()
        self._show()
        self._replacement.consider(self._metrics.restarts.values())
        if now > self._publish_at:
            self._publish_at = now + _PUBLISH_SECONDS
            self._store()
            self._publish()
        # Time in the queue, or suspended, is no hang.
        self._silent_since = (self._silent_since or now) if status.state is State.RUNNING else None
        allowance = self._task.settings.allowance(self._phase) + _AGENTS_SECONDS * self._has_agents
        if self._silent_since and now - self._silent_since > allowance:
            setting = _TIMEOUT_SETTINGS.get(self._phase, "hang_timeout")
            silence = format_duration(now - self._silent_since)
            return TransientError(
                f"it hung, with no sign of life for {silence} (train.{setting}).", Cause.HANG
            )
        return None

    def review(self, failure: Failure) -> Failure:
        self._ctx.run.is_training.clear()
        self._enter_rounds()
        if failure.cause.is_bad_step and failure.step:
            limit = self._task.settings.max_skips
            judged = blame.bad_step_verdict(failure, self._outcomes, self._task.identity, limit)
            if judged.skips_under:
                point_to_batch(self._ctx, judged.step, is_skipped=True)
            return judged
        if failure.cause is Cause.HANG:
            assert self._attempt
            ranks_a_node = self._task.settings.processes_per_node
            failure = explain_hang(self._ctx, self._attempt, self._metrics, failure, ranks_a_node)
        # Once a run has trained, these come from a node that differs from the others.
        is_odd_node = (
            failure.cause in (Cause.DRIVER, Cause.SLOW_NETWORK) and self._metrics.best and failure.seen_on
        )
        if is_odd_node:
            failure = replace(failure, unexplained=True, culprit=failure.seen_on)
        failure = replace(failure, step=max(self._metrics.step, self._metrics.resumed))
        return blame.verdict(failure, self.progressed(), self._outcomes)

    def progressed(self) -> bool:
        """Saving a step that the run had passed before is no progress."""
        metrics, newest = self._metrics, self._newest_step()
        metrics.saved = max(metrics.saved, newest) if newest > metrics.best else metrics.saved
        return metrics.saved > max(metrics.best, metrics.resumed)

    def restarts(self) -> list[Failure]:
        self._enter_rounds()
        self._store()
        metrics = self._metrics
        return [
            failure_of_round(each, metrics.rounds[number + 1].snapshot)
            for number, each in metrics.restarts.items()
        ]

    def _enter_rounds(self) -> None:
        if self._attempt and self._has_agents:
            known = len(self._metrics.rounds)
            enter_rounds(self._ctx, self._ledger, self._attempt, self._metrics)
            if len(self._metrics.rounds) > known:
                self._store()

    def _publish(self) -> None:
        assert self._attempt
        publish_charts(self._ctx, [*self._earlier, self._metrics])
        publish_account(self._ctx, [*self._history, AttemptHistory(self._attempt, None, self._metrics)])
        publish_gpus(self._ctx, self._attempt)

    def _follow_rounds(self, event: Event) -> None:
        metrics, number = self._metrics, event.get("round") or 0
        # Raising would lose the log's other new lines. The next event, or the job's end, asks again.
        with suppress(PretrainError):
            if number >= len(metrics.rounds):
                self._enter_rounds()
        if event["kind"] == "stint" and event["time"] >= metrics.timings.get(number, RoundTiming()).time:
            metrics.timings[number] = RoundTiming(**event | {"round": number})

    def _backfill(self, until: int, total: int) -> None:
        assert self._attempt
        self._has_read_start, metrics = True, self._metrics
        for event in _sampled_events(self._ctx.run.files, self._attempt.job.folder, self.translate):
            if event["kind"] in ("stint", "held_out"):
                self.event(0, event)
            elif event["kind"] == "validation":
                metrics.validation_losses[event["step"]] = event["loss"]
            elif event["kind"] == "step" and metrics.step < event["step"] < until:
                nearest = min((abs(step - event["step"]) for step in metrics.losses), default=total)
                if nearest >= total / _PLOTTED_STEPS:
                    metrics.plot(event)
        metrics.losses = dict(sorted(metrics.losses.items()))
        # The newest checkpoint, by which a new metrics begins, may be this attempt's own.
        if first := metrics.timings.get(0):
            metrics.resumed = first.resumed
        elif metrics.losses:
            metrics.resumed = min(metrics.resumed, min(metrics.losses) - 1)

    def _validated(self, step: int, loss: float) -> None:
        """Only the first loss that leaves the forecast is told, until one has come back to it."""
        known = {s: each for m in (*self._earlier, self._metrics) for s, each in m.validation_losses.items()}
        self._metrics.validation_losses[step] = loss
        if not self._forecast or step in known or not (text := self._forecast.departure(step, loss)):
            return
        if not (known and self._forecast.departure(max(known), known[max(known)])):
            self._ctx.report.note(text)
            self._ctx.run.notify(f"{self._ctx.settings.name} has left its forecast", text)
        self._store()

    def _tell_of_spike(self, event: Event) -> None:
        self._metrics.spiked = event["step"]
        text = (
            f"The loss has stayed high since step {event['step']:,}: it is {event['loss']:.3f}, and was "
            f"{event['usual']:.3f}. Training goes on. To go back, fork from an earlier checkpoint."
        )
        self._ctx.report.note(text)
        self._ctx.run.notify(f"{self._ctx.settings.name} has a loss spike", text)
        self._store()

    def _new_metrics(self) -> AttemptMetrics:
        newest, last = self._newest_step(), self._earlier[-1] if self._earlier else AttemptMetrics()
        start = newest or (self._task.fork.step if self._task.fork else 0)
        best = max([newest, last.best, *(metrics.saved for metrics in self._earlier)])
        return AttemptMetrics(resumed=start, best=best, best_rate=last.best_rate)

    def _newest_step(self) -> int:
        kept, task = kept_checkpoints(self._ctx.run, self._task.folder), self._task
        usable = (c for c in kept if not c.is_cooled_for_another_end(task.recipe, task.settings.max_time))
        return max((each.step for each in usable), default=0)

    def _store(self) -> None:
        # A write that fails must neither end the job nor hide why it ended.
        with suppress(PretrainError):
            if self._attempt:
                self._ctx.run.write(metrics_path(self._attempt), self._metrics)

    def _step(self, event: Event) -> None:
        metrics, step, recipe = self._metrics, event["step"], self._task.recipe
        self._latest = event
        if (timing := metrics.timings.get(event.get("round") or 0)) and step > timing.step:
            timing.step, timing.time = step, max(timing.time, event.get("time") or 0)
        if step <= metrics.step:
            return  # An earlier flow has seen it, or it is taken again.
        # A script may not say how many there will be.
        total = event.get("total") or max(recipe.max_steps, step)
        if not (self._has_read_start or (metrics.step and step == metrics.step + 1)):
            with suppress(PretrainError):
                self._backfill(step, total)
        metrics.step = step
        if step - next(reversed(metrics.losses), -total) >= total / _PLOTTED_STEPS:
            metrics.plot(event)
        if (seconds := event.get("seconds")) and step > metrics.resumed + 1:
            self._seconds.append(seconds)
            rate = event.get("tokens", recipe.tokens_per_step) / seconds
            if step in metrics.losses:
                metrics.rates[step] = round(rate)
            self._watch_rate(step, rate, seconds)

    def _watch_rate(self, step: int, rate: float, seconds: float) -> None:
        if not self._nodes:
            return
        share = self._slowdown.add(rate / self._nodes, seconds)
        self._metrics.best_rate = self._slowdown.best_rate
        if share is not None:
            text = (
                f"At step {step:,}, throughput has stayed at {share:.0%} of its best. "
                "If no straggler has been named, `pretrain-flows validate` can find a slow link."
            )
            self._ctx.report.note(text)
            self._ctx.run.notify(f"{self._ctx.settings.name} has slowed down", text)

    def _show(self) -> None:
        if (event := self._latest) is None:
            return
        self._latest, recipe = None, self._task.recipe
        total = event.get("total", recipe.max_steps)
        parts = [f"step {event['step']:,}" + (f"/{total:,}" if total else ""), f"loss {event['loss']:.3f}"]
        parts += [f"{name} {value:.3g}" for name, value in event.get("scores", {}).items()]
        if validated := self._metrics.validation_losses:
            parts.append(f"val {validated[max(validated)]:.3f}")
        if self._seconds:
            seconds, limit = median_low(self._seconds), self._task.settings.max_time or math.inf
            left = event.get("seconds_left", min(seconds * (total - event["step"]), limit))
            parts += [f"{format_duration(left)} left"] if total else []
            parts += [
                f"{event.get('tokens', recipe.tokens_per_step) / seconds:,.0f} tokens/s",
                f"{seconds:.3g} s/step",
            ]
        forms = {"mfu": "MFU {:.1%}", "lr": "lr {:.1e}", "grad_norm": "grad {:.2f}"}
        forms |= {"peak_memory_gib": "{:.1f} GiB"} if self._task.gpus else {}
        parts += [form.format(event[name]) for name, form in forms.items() if event.get(name) is not None]
        self._ctx.report.progress(min(1, event["step"] / total) if total else None, ", ".join(parts))


def _sampled_events(files: Files, folder: str, translate: Callable[[str], Event | None]) -> Iterator[Event]:
    """Yield the events of evenly spread pieces of the job's logs. A larger log gets more pieces."""
    listing = files.list(folder)
    sizes = {name: listing[name].size for name in job_files(listing, "log").get(0, [])}
    stride = max(_SAMPLE_BYTES, sum(sizes.values()) // _SAMPLES)
    for name, size in sizes.items():
        for offset in range(0, size, stride) if size >= stride else ():
            piece = files.read(f"{folder}/{name}", offset, _SAMPLE_BYTES) or b""
            # The first and the last line are cut.
            lines = piece.decode(errors="replace").split("\n")[bool(offset) : -1]
            yield from filter(None, map(translate, lines))
