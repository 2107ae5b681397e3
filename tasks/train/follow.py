"""Following a training job: show its progress, keep its story, and end it when it hangs."""

import time
from collections import deque
from contextlib import suppress
from statistics import median_low
from typing import Self

from blocks.cluster import Unreachable
from blocks.job import State, Status
from jobs.contract.errors import PassingFault, PretrainError
from jobs.contract.events import Event
from jobs.contract.settings import format_duration
from jobs.contract.train import TrainJob
from tasks.runtime.ledger import Ledger
from tasks.runtime.run import Run
from tasks.runtime.work import Attempt, Observer
from tasks.train.engines.base import Engine
from tasks.train.history import Story, publish_charts, read_chapters, story_path
from tasks.train.slowdown import Slowdown
from tasks.train.state import kept_checkpoints

_PLOTTED_STEPS = 500
_PUBLISH_SECONDS = 60
_TIMEOUT_SETTINGS = {"starting": "startup_timeout", "saving": "save_timeout"}


class Follower(Observer):
    def __init__(self, run: Run, ledger: Ledger, task: TrainJob, engine: Engine) -> None:
        self._run, self._ledger, self._task, self._engine = run, ledger, task, engine
        self._attempt: Attempt | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        # Failing to keep the story must not hide why the attempt ended.
        with suppress(PretrainError):
            self._store()

    def begin(self, attempt: Attempt) -> None:
        self._store()
        chapters = read_chapters(self._run, self._ledger)
        self._earlier = [c.story for c in chapters if c.attempt.number < attempt.number]
        self._story = self._run.read(story_path(attempt), Story) or self._new_story()
        self._attempt, self._nodes = attempt, 0
        self._slowdown = Slowdown(self._story.best_rate)
        self._latest: Event | None = None
        self._seconds: deque[float] = deque(maxlen=50)
        self._phase, self._published = "starting", time.monotonic()
        self._silent_since: float | None = None
        self._store()

    def translate(self, line: str) -> Event | None:
        return self._engine.translate(line)

    def event(self, element: int, event: Event) -> None:
        story, kind = self._story, event["kind"]
        if kind == "step":
            self._step(event)
        elif kind == "resumed":
            story.resumed = event["step"]
        elif kind == "validation":
            story.validation_losses[event["step"]] = event["loss"]
        elif kind == "checkpoint":
            story.saved = max(story.saved, event["step"])
        if kind in ("step", "phase"):
            self._phase, self._silent_since = event.get("name", "stepping"), time.monotonic()

    def tick(self, statuses: dict[int, Status]) -> None:
        now, status = time.monotonic(), statuses[0]
        self._nodes = len(status.nodes) or self._nodes
        self._show()
        if now - self._published > _PUBLISH_SECONDS:
            self._published = now
            with suppress(Unreachable):
                self._store()
            publish_charts(self._run, [*self._earlier, self._story])
        # Time in the queue, or suspended, is no hang.
        self._silent_since = (self._silent_since or now) if status.state is State.RUNNING else None
        if self._silent_since and now - self._silent_since > self._task.settings.allowance(self._phase):
            setting = _TIMEOUT_SETTINGS.get(self._phase, "hang_timeout")
            silence = format_duration(now - self._silent_since)
            raise PassingFault(f"it hung, with no sign of life for {silence} (train.{setting}).", "hang")

    def progressed(self) -> bool:
        return max(self._story.saved, self._newest_step()) > self._story.resumed

    def _new_story(self) -> Story:
        start = self._newest_step() or (self._task.fork.step if self._task.fork else 0)
        return Story(resumed=start, best_rate=self._earlier[-1].best_rate if self._earlier else 0)

    def _newest_step(self) -> int:
        return max((each.step for each in kept_checkpoints(self._run, self._task.folder)), default=0)

    def _store(self) -> None:
        if self._attempt:
            self._run.write(story_path(self._attempt), self._story)

    def _step(self, event: Event) -> None:
        story, step, recipe = self._story, event["step"], self._task.recipe
        self._latest = event
        if step <= story.step:
            return  # An earlier flow has seen it.
        story.step = step
        if step - next(reversed(story.losses), -recipe.max_steps) >= recipe.max_steps / _PLOTTED_STEPS:
            story.losses[step] = event["loss"]
        if (seconds := event.get("seconds")) and step > story.resumed + 1:
            self._seconds.append(seconds)
            story.timed_steps += 1
            story.timed_seconds += seconds
            if step in story.losses:
                story.rates[step] = round(recipe.tokens_per_step / seconds)
            self._watch_rate(step, seconds)

    def _watch_rate(self, step: int, seconds: float) -> None:
        if not self._nodes:
            return
        share = self._slowdown.add(self._task.recipe.tokens_per_step / seconds / self._nodes, seconds)
        self._story.best_rate = self._slowdown.best_rate
        if share is not None:
            text = (
                f"At step {step:,}, throughput has stayed at {share:.0%} of its best. "
                "`pretrain-flows validate` and train.rehearse can find a slow node."
            )
            self._run.report.note(text)
            self._run.notify(f"{self._run.settings.name} has slowed down", text)

    def _show(self) -> None:
        if (event := self._latest) is None:
            return
        self._latest, recipe = None, self._task.recipe
        parts = [f"step {event['step']:,}/{recipe.max_steps:,}", f"loss {event['loss']:.3f}"]
        if validated := self._story.validation_losses:
            parts.append(f"val {validated[max(validated)]:.3f}")
        if self._seconds:
            seconds = median_low(self._seconds)
            left = format_duration(seconds * (recipe.max_steps - event["step"]))
            parts += [
                f"{left} left",
                f"{recipe.tokens_per_step / seconds:,.0f} tokens/s",
                f"{seconds:.3g} s/step",
            ]
        forms = {"mfu": "MFU {:.1%}", "lr": "lr {:.1e}", "grad_norm": "grad {:.2f}"}
        parts += [form.format(event[name]) for name, form in forms.items() if event.get(name) is not None]
        self._run.report.progress(event["step"] / recipe.max_steps, ", ".join(parts))
