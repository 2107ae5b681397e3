"""How long it takes on the mock from a node's death to the next step, and what snapshots cost.

    python -m benchmarks.recovery

The peers are a new job after node checks, and torchrun's own restart with a spare, around the same workers.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil

from blocks.mock.processes import family, send
from blocks.mock.settings import MockSettings
from jobs.contract.events import Event, parse_event
from jobs.contract.train import TrainJob
from tasks.data.stages import download, extract, tokenize
from tasks.lineage.training_state import training_ledger
from tasks.runs.opening import open_run
from tasks.settings import RunSettings
from tasks.train.stage import train

_ROUNDS, _DEATH_STEP, _SNAPSHOT_STEPS, _USUAL_SECONDS = 3, 12, 20, 30
_SHORT = {"max_steps": 20, "checkpoint_every": 5}


def _steps(logs: list[Path]) -> list[Event]:
    events = (parse_event(line) for log in logs for line in log.read_text().splitlines())
    return sorted((each for each in events if each and each["kind"] == "step"), key=lambda each: each["time"])


def _gap(steps: list[Event], death: float) -> float:
    """A step that was all but done at the death isn't the next."""
    return float(next(each["time"] for each in steps if each["time"] > death + 0.2) - death)


def _train(workdir: Path, name: str, faults: list[dict[str, Any]], **settings: Any) -> list[Path]:
    """Returns the jobs' folders."""
    cluster = MockSettings.model_validate({"workdir": str(workdir), "faults": faults})
    with open_run(
        RunSettings.model_validate({"name": name, "train": settings}), cluster, stages=[train]
    ) as run:
        train(run, tokenize(run, extract(run, download(run))), None)
        return [Path(attempt.job.folder) for attempt in training_ledger(run).attempts()]


def _on_the_mock(workdir: Path, name: str, **settings: Any) -> float:
    folders = _train(workdir, name, [{"kind": "dies", "at_step": _DEATH_STEP}], **_SHORT, **settings)
    [mark] = workdir.glob(".mock/nodes/*.down.json")
    death = mark.stat().st_mtime
    mark.unlink()
    return _gap(_steps([log for folder in folders for log in folder.glob("*.log")]), death)


def _with_torchrun(job: TrainJob, folder: Path) -> float:
    folder.mkdir()
    (folder / "settings.json").write_text(job.model_copy(update={"folder": str(folder)}).model_dump_json())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logs = [folder / f"{node}.log" for node in range(3)]
    nodes = [_start_torchrun(logs[0], port, is_host=True), _start_torchrun(logs[1], port)]
    try:
        # The spare must come last, and have its own imports done by the death.
        _wait(lambda: (folder / "tensorboard").exists())
        send((stopped := [each for node in nodes for each in family(node)[1:]]), signal.SIGSTOP)
        nodes.append(_start_torchrun(logs[2], port))
        time.sleep(10)
        send(stopped, signal.SIGCONT)
        _wait(lambda: any(each["step"] >= _DEATH_STEP for each in _steps(logs)))
        send(family(nodes[1]), signal.SIGKILL)
        death = time.time()
        _wait(lambda: _steps(logs)[-1]["time"] > death + 0.2)
        return _gap(_steps(logs), death)
    finally:
        send([each for node in nodes for each in family(node)], signal.SIGKILL)


def _start_torchrun(log: Path, port: int, is_host: bool = False) -> psutil.Process:
    rendezvous = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        f"--rdzv-conf=is_host={is_host:d}",
    ]
    options = ["--nnodes=2", "--max-restarts=3", "--rdzv-id=peer", "--local-addr=127.0.0.1", *rendezvous]
    env = os.environ | {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PF_CPUS": "1",
        "PF_NODE": log.stem,
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    argv = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        "-m",
        "jobs.train.engines.torch.pretrain",
    ]
    with log.open("w") as output:
        return psutil.Popen(
            [*argv, "--settings", "settings.json"],
            cwd=log.parent,
            env=env,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def _wait(condition: Callable[[], object], seconds: float = 300) -> None:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            sys.exit("torchrun didn't go on.")
        time.sleep(0.05)


def _snapshot_seconds(workdir: Path) -> tuple[float, float]:
    """What a snapshot adds to the two steps after it, copies and all, and the time of any other step."""
    quiet = {"checkpoint_every": 10**6, "validate_every": 10**6}
    [folder] = _train(workdir, "snapshots", [], max_steps=600, snapshot_every=_SNAPSHOT_STEPS, **quiet)
    ends = {each["step"]: each["time"] for each in _steps(list(folder.glob("*.log")))}
    taken = range(_SNAPSHOT_STEPS, 600 - _SNAPSHOT_STEPS, _SNAPSHOT_STEPS)
    usual = mean(ends[step + _SNAPSHOT_STEPS] - ends[step + 2] for step in taken) / (_SNAPSHOT_STEPS - 2)
    return mean(ends[step + 2] - ends[step] for step in taken) - 2 * usual, usual


def main() -> None:
    times: dict[str, list[float]] = {"in place": [], "a new job": [], "torchrun with a spare": []}
    with tempfile.TemporaryDirectory() as name:
        workdir = Path(name)
        for turn in range(_ROUNDS):
            times["in place"].append(_on_the_mock(workdir, f"in-place-{turn}", spares=1, snapshot_every=5))
            times["a new job"].append(_on_the_mock(workdir, f"new-job-{turn}", restart_in_place=False))
            told = next(workdir.glob(f"new-job-{turn}/train/ledger/0001-*/settings.json"))
            job = TrainJob.model_validate_json(told.read_bytes())
            times["torchrun with a spare"].append(_with_torchrun(job, workdir / f"torchrun-{turn}"))
        cost, step = _snapshot_seconds(workdir)
    ours = median(times["in place"])
    for (way, seconds), target in zip(times.items(), ("", " (target: 0.33)", " (target: 0.5)"), strict=True):
        each = ", ".join(f"{value:.1f}" for value in seconds)
        print(f"{way}: {median(seconds):.1f} s ({each}); ours is {ours / median(seconds):.2f} of it{target}")
    print(f"A snapshot costs {cost * 1000:.0f} ms, and a step takes {step * 1000:.0f} ms (target: under 2%):")
    print(f"  {cost / (_SNAPSHOT_STEPS * step):.2%} every {_SNAPSHOT_STEPS} steps")
    print(f"  {cost / _USUAL_SECONDS:.2%} every {_USUAL_SECONDS} s")


if __name__ == "__main__":
    main()
