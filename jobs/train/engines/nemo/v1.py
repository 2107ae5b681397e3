"""The nemo1 engine's program, run once for each GPU: python -m jobs.train.engines.nemo.v1 --settings FILE.

Each starts NeMo's script. That of rank 0 also follows it, and keeps the run's checkpoints.
"""

import json
import math
import shutil
import signal
import time
from pathlib import Path

import yaml

from jobs.contract.atomic import write_atomically
from jobs.contract.engines import NEMO1_CONFIG, NEMO1_RESULTS, NEMO1_RESUME, Nemo1Job
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.placement import Placement, ensure_newest
from jobs.contract.train import Checkpoint, TrainedModel
from jobs.train import transport
from jobs.train.checkpoints import store
from jobs.train.checkpoints.resuming import Alone, going_on_from, starting_point
from jobs.train.data.local_shards import with_local_shards
from jobs.train.engines.nemo import v1_saves
from jobs.train.engines.nemo.progress import Step, is_validating, read_step
from jobs.train.engines.nemo.script import Script, rank_variables
from jobs.train.launch import run_and_exit
from jobs.train.node import raise_open_files_limit, use_own_kernel_cache
from jobs.train.pacing import Pacing
from jobs.train.recovery.watchdog import Watchdog


def _has_ended(job: Nemo1Job, checkpoint: Checkpoint) -> bool:
    return checkpoint.step >= job.recipe.max_steps or 0 < job.settings.max_time <= checkpoint.seconds


def _warned() -> Path:
    """Return the marker, in the attempt's folder, which says that some rank has had SIGTERM."""
    return Path(f"warned-{Placement().round}")


def train(job: Nemo1Job) -> TrainedModel | None:
    """Train with NeMo 1, going on from the run's newest checkpoint."""
    variables = rank_variables(job.settings.processes_per_node)
    leads = variables["RANK"] == "0"
    standing = _starting_point(job, leads)
    if _has_ended(job, standing):
        return TrainedModel.at(standing, job.recipe).measured() if leads else None
    # A folder of its own, as an attempt that was given up for lost may still be writing in the one before.
    results = Path(job.folder, "nemo1", f"attempt-{fingerprint(str(Path.cwd()), Placement().round)}")
    variables[NEMO1_RESULTS] = str(results)
    if resume := str(v1_saves.nemo_folder(standing)) if standing.path else job.start:
        variables[NEMO1_RESUME] = resume
    if job.vocabulary:
        _write_vocabulary(Path(job.corpus.tokenizer_dir, "tokenizer.json"), Path(job.vocabulary))
    if leads:
        _clear_earlier_attempts(job)
    use_own_kernel_cache()
    raise_open_files_limit()
    if job.gpus:
        transport.log_to_files()
    script = Script(
        job.script, [f"--config-path={_config_folder(job)}", f"--config-name={NEMO1_CONFIG}"], variables
    )
    if leads:
        with Watchdog(job.settings, leads=True) as watchdog:
            return _Follower(job, standing, script, results, watchdog).follow()
    # NeMo listens on rank 0 alone, and an eviction warns only the node that it takes.
    signal.signal(signal.SIGTERM, lambda number, frame: _warned().touch())
    for _ in script.lines():
        pass
    script.raise_if_failed()
    return None


def _config_folder(job: Nemo1Job) -> Path:
    """Return the folder of the config. With a local disk, each node has its own, which names its copies."""
    local = with_local_shards(job).corpus.prefixes
    if local == job.corpus.prefixes:
        return Path.cwd()
    config = yaml.safe_load(Path(NEMO1_CONFIG).read_bytes())
    weights = job.settings.weights or [1] * len(local)
    config["model"]["data"]["data_prefix"][1::2] = [
        p for p, weight in zip(local, weights, strict=True) if weight
    ]
    folder = Path.cwd() / "configs" / Placement().node
    write_atomically(folder / NEMO1_CONFIG, yaml.safe_dump(config, sort_keys=False).encode())
    return folder


def _starting_point(job: Nemo1Job, leads: bool) -> Checkpoint:
    """Every rank finds the same records, since nothing is saved until all of them have started."""
    standing = going_on_from(job, next(reversed(store.kept(job.checkpoints)), None))
    # The ranks can't talk before NeMo runs, so if the leader finds damage, all must begin again.
    if leads and starting_point(job, Alone()).id != standing.id:
        raise TransientError(
            f"{standing.path} was damaged, so the one before it is next.", Cause.DAMAGED_CHECKPOINT
        )
    if job.start and not standing.path:
        standing.first_step = v1_saves.step_of(job.start)
    return standing


def _write_vocabulary(tokenizer: Path, folder: Path) -> None:
    if not (folder / "merges.txt").exists():
        model = json.loads(tokenizer.read_bytes())["model"]
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        write_atomically(folder / "vocab.json", json.dumps(model["vocab"]).encode())
        write_atomically(folder / "merges.txt", "\n".join(["#version: 0.2", *merges, ""]).encode())


def _clear_earlier_attempts(job: Nemo1Job) -> None:
    for unfinished in Path(job.folder, "nemo1").glob("attempt-*/checkpoints"):
        ensure_newest()
        shutil.rmtree(unfinished, ignore_errors=True)


class _Follower:
    def __init__(
        self, job: Nemo1Job, standing: Checkpoint, script: Script, results: Path, watchdog: Watchdog
    ) -> None:
        self._job, self._script, self._results, self._watchdog = job, script, results, watchdog
        self._saved, self._standing = standing, standing.model_copy()
        state_bytes = 14 * job.recipe.model.parameters(job.vocab_size)
        self._pacing = Pacing(job, time.monotonic(), standing.seconds, state_bytes)
        self._saving_since = self._longest_save = 0.0
        self._why_stopped, self._has_stepped = Cause.PREEMPTED, False
        signal.signal(signal.SIGTERM, lambda number, frame: script.stop())

    def follow(self) -> TrainedModel:
        emit("resumed", step=self._standing.step)
        self._watchdog.resumed(self._standing.step)
        for lines in self._script.lines():
            for line in lines:
                if (step := read_step(line)) and step.number > self._standing.step:
                    self._count(step)
                elif is_validating(line):
                    self._watchdog.expect("validating", pauses=False)
            self._look_for_saves()
            if _warned().exists():
                self._script.stop()
        if _has_ended(self._job, self._saved):
            return TrainedModel.at(self._saved, self._job.recipe).measured()
        # NeMo's exit code is 0 after a signal too, so only a checkpoint of the last step means done.
        kept = f"The newest checkpoint is of step {self._saved.step}."
        if self._script.stopped:
            raise TransientError(f"It was told to stop. {kept}", self._why_stopped)
        self._script.raise_if_failed()
        raise TransientError(
            f"NeMo ended at step {self._standing.step}, before the last. {kept}", Cause.ENDED_EARLY
        )

    def _count(self, step: Step) -> None:
        recipe = self._job.recipe
        if not math.isfinite(step.loss):
            # Without a signal, on which NeMo would save the damaged weights.
            self._script.kill()
            raise Mistake(
                f"The loss isn't finite at step {step.number}. The checkpoints up to step "
                f"{self._saved.step} are kept. Fork from one under a new name, with train.resume_from.",
                Cause.NOT_FINITE,
                step=step.number,
            )
        if not self._has_stepped:
            self._report_transport()
        self._standing.advance(step.number, step.loss)
        speed = {"seconds": step.seconds, "tokens_per_second": recipe.tokens_per_step / (step.seconds or 1)}
        fields = {"loss": step.loss, "time": round(time.time(), 3), **(speed if step.seconds else {})}
        emit("step", step=step.number, total=recipe.max_steps, **fields)
        self._watchdog.beat()
        self._watchdog.stepped(step.number)
        if self._saving_since:
            self._watchdog.expect("saving", pauses=False)
        votes = self._pacing.vote(step.number, self._standing.first_step, self._longest_save)
        # NeMo has its own schedule, so the flow has fitted its decay to the limit.
        is_out_of_time = 0 < self._job.settings.max_time <= self._pacing.seconds
        if (votes.near_limit or is_out_of_time) and not self._script.stopped:
            self._why_stopped = Cause.TIMED_OUT
            self._script.stop()

    def _report_transport(self) -> None:
        self._has_stepped = True
        try:
            transport.report(self._job.network_fix, leads=True)
        except Mistake:
            self._script.kill()
            raise

    def _look_for_saves(self) -> None:
        if (saved := v1_saves.newest_finished(self._results)) and saved.step > self._saved.step:
            self._keep(saved)
        now = time.monotonic()
        if not v1_saves.is_saving(self._results):
            self._longest_save = max(self._longest_save, now - (self._saving_since or now))
            self._saving_since = 0
        elif not self._saving_since:
            self._saving_since = now
            self._watchdog.expect("saving", pauses=False)

    def _keep(self, saved: v1_saves.Saved) -> None:
        job = self._job
        # Between validations, the name repeats the last one's loss.
        validated = (
            saved.step % min(job.recipe.validate_every, job.recipe.max_steps) == 0
            and saved.validation_loss > 0
        )
        news = {
            "step": saved.step,
            "validation_loss": saved.validation_loss if validated else None,
            "seconds": self._pacing.seconds,
        }
        self._saved = v1_saves.adopt(saved, self._standing.model_copy(update=news), job.checkpoints)
        if validated:
            emit("validation", step=saved.step, loss=saved.validation_loss)
        emit("checkpoint", step=saved.step)
        store.prune(job.checkpoints, job.settings.keep_checkpoints, job.milestones)


if __name__ == "__main__":
    run_and_exit(Nemo1Job, train)
