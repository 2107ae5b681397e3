"""`evaluate.every`: training pins those steps' checkpoints, and each is released once it is evaluated."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from blocks.cluster import Unreachable
from jobs.contract.errors import Cancelled, PretrainError
from jobs.contract.retention import EVALUATION, surplus
from jobs.contract.train import CHECKPOINT_RECORD, Checkpoint, is_checkpoint_name, pin_path
from tasks.lineage.training_state import kept_checkpoints, milestones_of, read_checkpoint
from tasks.model.convert import convert
from tasks.model.evaluate import evaluate
from tasks.model.evaluation_history import publish_history
from tasks.runtime.background import BackgroundWork, with_stage
from tasks.runtime.run import Run
from tasks.train.resolve import resolve

_YIELD_SECONDS = 10
"""For how long training may be without its nodes before an evaluation gives up its own."""


@contextmanager
def evaluating_beside(run: Run) -> Iterator[None]:
    """Evaluate checkpoints while the block trains. It ends once the last of them is evaluated."""
    if run.dry or not (run.settings.evaluate.every and run.selected("train") and run.selected("evaluate")):
        yield
        return
    run.evaluate_every = run.settings.evaluate.every
    with BackgroundWork(run, _follow):
        yield


def _follow(background: BackgroundWork) -> None:
    run, released = background.run, set[int]()
    while True:
        is_last_look, due = background.training_ended.is_set(), None
        with suppress(Unreachable):
            due = _due(run)
            for checkpoint in due if is_last_look or run.is_training.is_set() else ():
                if not _evaluate(background, checkpoint):
                    break
                run.files.remove(pin_path(checkpoint.path, EVALUATION))
                released.add(checkpoint.step)
            if is_last_look and not due:
                return _prune(run, released)
        background.pause()


def _due(run: Run) -> list[Checkpoint]:
    folder = f"{run.dir}/checkpoints"
    paths = {f"{folder}/{name}" for name in run.files.list(folder)}
    pinned = (
        p
        for p in sorted(paths)
        if is_checkpoint_name(p.rpartition("/")[2]) and pin_path(p, EVALUATION) in paths
    )
    return list(filter(None, (read_checkpoint(run, path) for path in pinned)))


def _evaluate(background: BackgroundWork, checkpoint: Checkpoint) -> bool:
    """False if it is to be tried again."""
    run, report = background.run, background.run.report.of("evaluate")
    # The pipeline's own stages come to that one.
    if checkpoint.step == resolve(run).recipe.max_steps and run.settings.convert.checkpoint == "latest":
        return True
    in_the_way = _InTheWay(background)
    side = background.side_run(in_the_way)
    try:
        model = with_stage(side, "convert", lambda ctx: convert.body(ctx, checkpoint))
        results = with_stage(side, "evaluate", lambda ctx: evaluate.body(ctx, model)).results
    except PretrainError as error:
        if isinstance(error, Cancelled) and (in_the_way.was or side.dispatcher.markers.cancelled()):
            run.dispatcher.raise_if_stopping()
            return False
        report.note(text := f"Step {checkpoint.step:,} wasn't evaluated, and training goes on: {error}")
        run.notify(f"{run.settings.name}: an evaluation failed", text)
    else:
        shown = ", ".join(f"{name} {value:.4g}" for name, value in results.items())
        report.note(f"Step {checkpoint.step:,}: {shown or 'nothing to measure'}")
        publish_history(run, report)
    finally:
        for name, stage in side.report.state.stages.items():
            for ledger in stage.ledgers:
                run.report.of(name).ledger(ledger)
    return True


class _InTheWay:
    """Whether training has been waiting for nodes that the evaluation may have."""

    def __init__(self, background: BackgroundWork) -> None:
        run = background.run
        partitions = {run.resources(stage).partition for stage in ("convert", "evaluate")}
        self._background, self._competes = background, run.resources("train").partition in partitions
        self._last_fine, self.was = time.monotonic(), False

    def __call__(self) -> bool:
        if (
            not self._competes
            or self._background.run.is_training.is_set()
            or self._background.training_ended.is_set()
        ):
            self._last_fine = time.monotonic()
        self.was |= time.monotonic() - self._last_fine > _YIELD_SECONDS
        return self.was


def _prune(run: Run, released: set[int]) -> None:
    """Remove the checkpoints that outlived training only for their evaluation."""
    settings, names = run.settings.train, run.files.list(f"{run.dir}/checkpoints")
    for each in surplus(kept_checkpoints(run), settings.keep_checkpoints, milestones_of(run), names):
        if each.step in released and each.step != run.settings.convert.checkpoint:
            # The record first, so that a kill leaves nothing that passes for a checkpoint.
            run.files.remove(f"{each.path}/{CHECKPOINT_RECORD}")
            run.files.remove(each.path)
