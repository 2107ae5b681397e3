"""Times layouts one after another in one job. It runs on each node, and starts the engine for each trial.

The nodes keep in step through files in the attempt's folder, since a trial that runs out of memory takes its
process group with it. The first node chooses each trial, and times it by the steps that its engine prints.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import median

from jobs.contract.atomic import create_exclusively, write_atomically
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.events import Event, emit, parse_event
from jobs.contract.failures import Cause
from jobs.contract.placement import ATTEMPT, RECORDS, Placement
from jobs.contract.program import main
from jobs.contract.tuning import Trial, TuneJob, Tuning
from jobs.tune.search import next_candidate

_WARM_UP_STEPS, _TIMED_STEPS = 2, 3
_POLL_SECONDS, _EXIT_SECONDS = 0.2, 120
_MOST_FAILURES = 3
_CHOICE, _OVER, _FAILED = "choice", "over", "failed-"


def tune(job: TuneJob) -> Tuning | None:
    """Time layouts until none is likely to be faster."""
    trials: dict[int, Trial] = {}
    here = Placement()
    for number in count():
        (folder := Path(os.environ[ATTEMPT], "trials", str(number))).mkdir(parents=True, exist_ok=True)
        if not here.node_rank:
            _choose(job, trials, folder)
        _await(folder, {_CHOICE}, job.seconds_a_trial + _EXIT_SECONDS)
        if (place := json.loads((folder / _CHOICE).read_bytes())) is None:
            break
        with _engine(job, folder, here.master_port + 1 + number) as output:
            steps = _follow(job, folder, output)
        create_exclusively(folder / f"left-{here.node_rank}", b"")
        if not here.node_rank:
            _await(folder, {f"left-{rank}" for rank in range(here.nodes)}, _EXIT_SECONDS)
            trials[place] = _judge(job, place, folder, steps)
    return None if here.node_rank else _ranked(job, list(trials.values()))


def _choose(job: TuneJob, trials: dict[int, Trial], folder: Path) -> None:
    # So many failures of another kind, and nothing else, are no matter of the layout.
    is_hopeless = [each.status for each in trials.values()] == ["failed"] * _MOST_FAILURES
    is_over = is_hopeless or len(trials) >= job.trials
    place = None if is_over else next_candidate(job.candidates, trials, job.gpu_memory)
    if place is not None:
        task = job.task | job.candidates[place].changes | {"folder": str(folder)}
        write_atomically(folder / "settings.json", json.dumps(task).encode())
        emit("progress", done=len(trials), total=job.trials, unit="trials")
    write_atomically(folder / _CHOICE, json.dumps(place).encode())


def _await(folder: Path, names: set[str], seconds: float) -> None:
    """A listing makes NFS forget that a file was missing."""
    deadline = time.monotonic() + seconds
    while not names <= set(os.listdir(folder)):
        if time.monotonic() > deadline:
            raise TransientError(f"Another node of the job fell silent in {folder}.", Cause.HANG)
        time.sleep(_POLL_SECONDS)


@contextmanager
def _engine(job: TuneJob, folder: Path, port: int) -> Iterator[int]:
    """Gives the pipe with its output. Its workers hold that too, so at its end their GPUs are free."""
    own = {ATTEMPT: str(folder), RECORDS: str(folder), "PF_MASTER_PORT": str(port)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [sys.executable, *job.command], cwd=folder, env=os.environ | own, **streams
    ) as engine:  # type: ignore[call-overload]
        try:
            yield (pipe := engine.stdout.fileno())
        finally:
            engine.send_signal(signal.SIGKILL)
            while select.select([pipe], [], [], _EXIT_SECONDS / 2)[0] and os.read(pipe, 1 << 16):
                pass


def _follow(job: TuneJob, folder: Path, output: int) -> list[Event]:
    """Until the trial is over on any node. Returns the steps that this node's engine printed."""
    here, deadline = Placement(), time.monotonic() + job.seconds_a_trial
    steps, unfinished, has_failed = list[Event](), b"", False
    with (folder / f"{here.node_rank}.log").open("wb", buffering=0) as log:
        while _OVER not in os.listdir(folder):
            is_ready = bool(select.select([output], [], [], _POLL_SECONDS)[0])
            log.write(chunk := os.read(output, 1 << 16) if is_ready else b"")
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            events = list(filter(None, (parse_event(line.decode(errors="replace")) for line in lines)))
            steps += [each for each in events if each["kind"] == "step"]
            for failure in (each for each in events if each["kind"] == "failure"):
                has_failed = _note_failure(folder, failure["cause"], failure["message"])
            if (is_ready and not chunk) or time.monotonic() > deadline:
                has_failed = has_failed or _note_failure(folder, "", f"It ended or hung. See {log.name}.")
            if has_failed or len(steps) >= _WARM_UP_STEPS + _TIMED_STEPS:
                create_exclusively(folder / _OVER, b"")
    return steps


def _note_failure(folder: Path, cause: str, message: str) -> bool:
    write_atomically(folder / f"{_FAILED}{time.time_ns()}", json.dumps([cause, message]).encode())
    return True


def _judge(job: TuneJob, place: int, folder: Path, steps: list[Event]) -> Trial:
    layout = job.candidates[place].layout
    if len(steps) >= _WARM_UP_STEPS + _TIMED_STEPS:
        seconds = median(each["seconds"] for each in steps[_WARM_UP_STEPS:])
        rate, peak = round(job.tokens_per_step / seconds, 1), steps[-1].get("peak_memory_gib")
        return Trial(settings=layout, status="done", tokens_per_second=rate, peak_memory_gib=peak)
    failures = [json.loads(path.read_bytes()) for path in sorted(folder.glob(f"{_FAILED}*"))]
    # The other ranks fail too when one runs out of memory, and may be the first to say so.
    if any(cause == Cause.OUT_OF_MEMORY for cause, _ in failures):
        return Trial(settings=layout, status="out of memory")
    return Trial(settings=layout, status="failed", error=failures[0][1])


def _ranked(job: TuneJob, trials: list[Trial]) -> Tuning:
    ranked = sorted(trials, key=lambda each: -(each.tokens_per_second or 0))
    if ranked[0].status != "done":
        why = next((each.error for each in trials if each.error), "Each ran out of memory. Use more nodes.")
        raise Mistake(f"None of the {len(trials)} layouts that were tried could train. {why}")
    return Tuning(trials=ranked, layouts=len(job.candidates), best=ranked[0].settings)


if __name__ == "__main__":
    main(TuneJob, tune)
