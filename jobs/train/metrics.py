"""Training's metrics and timings. They go to the job's log, and the metrics also to TensorBoard and W&B.

If either of those two fails, training goes on without it.
"""

import math
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from jobs.contract.events import emit
from jobs.contract.fingerprints import fingerprint
from jobs.contract.pace import RoundTiming
from jobs.contract.placement import Placement
from jobs.contract.train import TrainJob
from jobs.train.gpu_sampling import GpuMetrics

_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}
"""Dense bf16, by a part of the card's name. The first match counts."""
_TIMING_SECONDS = 10
"""The longest time between two timing events while training steps."""


def peak_tflops(card: str) -> float:
    """0 for a card that isn't known."""
    return next((peak for name, peak in _PEAK_TFLOPS.items() if name in card), 0)


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, job: TrainJob, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the steps that an interrupted attempt took past its checkpoint.
        self._writer = SummaryWriter(f"{job.folder}/tensorboard", purge_step=first_step, flush_secs=30)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    name = "Weights & Biases"

    def __init__(self, job: TrainJob, first_step: int) -> None:
        import wandb

        self._run = wandb.init(
            project=job.settings.wandb.project,
            entity=job.settings.wandb.entity or None,
            name=job.name,
            id=fingerprint(job.folder, job.identity),
            resume="allow",
            dir=job.folder,
            config=job.recipe.model_dump(mode="json"),
            settings=wandb.Settings(console="off", silent=True),
        )
        # Its own step may never go back, and ours does after an interruption.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


class Scored(NamedTuple):
    """A step of the trl engine's."""

    scores: dict[str, float]
    tokens: int


class Metrics:
    """For one process of the job."""

    def __init__(self, job: TrainJob, resumed: int, peak_tokens_per_second: float = 0) -> None:
        self._job, self._peak = job, peak_tokens_per_second
        self._recent_seconds: list[float] = []
        self._sinks: list[Any] = []
        self._gpus = GpuMetrics()
        emit("resumed", step=resumed)
        kinds: list[Any] = [_TensorBoard, _Wandb] if job.settings.wandb.project else [_TensorBoard]
        for kind in kinds:
            with _forgiven(kind.name):
                self._sinks.append(kind(job, resumed + 1))

    @property
    def typical_seconds(self) -> float:
        """The median time of the last steps."""
        return sorted(self._recent_seconds)[(len(self._recent_seconds) - 1) // 2]

    def step(
        self,
        step: int,
        loss: float,
        grad_norm: float,
        seconds: float,
        aux_loss: float | None,
        elapsed: float,
        scored: Scored | None = None,
    ) -> None:
        """`elapsed` is the run's training time so far."""
        recipe, max_time = self._job.recipe, self._job.settings.max_time
        timed = recipe.optimizer.timed_cooldown
        total = timed.end if timed else recipe.max_steps
        allowed = max(0.0, max_time - elapsed) if max_time and not timed else math.inf
        self._recent_seconds = [*self._recent_seconds[-49:], seconds]
        rate = (scored.tokens if scored else recipe.tokens_per_step) / seconds
        values = {
            "loss": loss,
            **({} if aux_loss is None else {"aux_loss": aux_loss}),
            "lr": recipe.optimizer.rate(step),
            "grad_norm": grad_norm,
            "seconds": seconds,
            "tokens_per_second": rate,
            "peak_memory_gib": _peak_bytes(self._job.gpus) / 2**30,
            "seconds_left": min(allowed, (total - step) * self.typical_seconds),
            **({"mfu": rate / self._peak} if self._peak else {}),
        }
        short = {name: float(f"{value:.7g}") for name, value in values.items()}
        more = scored._asdict() if scored else {}
        emit("step", step=step, total=total, **short, **more, time=round(time.time(), 3))
        logged = values | more.get("scores", {}) | self._gpus.take()
        self._each(lambda sink: sink.log(step, logged))

    def held_out(self, step: int, scores: dict[str, float]) -> None:
        emit("held_out", step=step, scores=scores)
        self._each(lambda sink: sink.log(step, {f"held_out/{name}": own for name, own in scores.items()}))

    def validation(
        self, step: int, loss: float, by_corpus: dict[str, float], by_position: dict[str, float]
    ) -> None:
        emit("validation", step=step, loss=loss, **({"by_corpus": by_corpus} if by_corpus else {}))
        values = {"validation_loss": loss}
        values |= {f"validation_loss/{name}": own for name, own in by_corpus.items()}
        values |= {f"validation_loss_by_position/{band}": own for band, own in by_position.items()}
        self._each(lambda sink: sink.log(step, values))

    def close(self) -> None:
        self._each(lambda sink: sink.close())

    def _each(self, action: Callable[[Any], None]) -> None:
        sinks, self._sinks = self._sinks, []
        for sink in sinks:
            with _forgiven(sink.name):
                action(sink)
                self._sinks.append(sink)


def _peak_bytes(gpus: bool) -> int:
    """Return the peak memory of this process's tensors on its GPU, or on CPUs of the whole process."""
    import torch

    return (
        torch.cuda.max_memory_allocated()
        if gpus
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )


@contextmanager
def _forgiven(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        emit("note", text=f"Training goes on without {name}: {type(error).__name__}: {error}")


class Timekeeper:
    """Measures where the leading rank's time goes. Each event has the totals, so only the last matters."""

    def __init__(self, resumed: int) -> None:
        now = time.time()
        self._timing = RoundTiming(
            round=Placement().round, resumed=resumed, step=resumed, ready=now, time=now
        )
        self._pause, self._reported = "", now
        self.report()

    def enter(self, phase: str) -> None:
        """Note that a phase has begun. After start-up, `starting` is a validation that compiles."""
        was_paused = self._count_pause()
        self._pause = {"saving": "saves", "validating": "validation", "starting": "validation"}.get(phase, "")
        if was_paused and not self._pause:
            self.report()

    def stepped(self, step: int) -> None:
        timing = self._timing
        timing.step, timing.time, self._pause = step, time.time(), ""
        if is_first := not timing.first_step:
            timing.first_step, timing.first_seconds = step, timing.time - timing.ready - timing.saves
        if is_first or timing.time - self._reported > _TIMING_SECONDS:
            self.report()

    def add_snapshot(self, seconds: float) -> None:
        self._timing.saves += seconds

    def report(self) -> None:
        self._reported = time.time()
        emit("stint", **{name: max(0, round(value, 3)) for name, value in self._timing.model_dump().items()})

    def _count_pause(self) -> bool:
        if self._pause:
            timing, now = self._timing, time.time()
            setattr(timing, self._pause, getattr(timing, self._pause) + now - timing.time)
            timing.time = now
        return bool(self._pause)
