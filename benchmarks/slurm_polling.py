"""What it costs to watch Slurm jobs over SSH, on the tests' real cluster. Needs root.

python -m benchmarks.slurm_polling
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from blocks.job import Resources, State
from blocks.slurm.settings import SlurmSettings
from tests.blocks.contract.driver import Driver, shell_job
from tests.blocks.slurm.small_flow import RUN, go, starts
from tests.clusters.slurm.fixtures import Slurm, start_slurm
from tests.conftest import wait_for

ELEMENTS = 1000
POLLS = 10
LONG_JOB_SECONDS = 100


def count_calls(slurm: Slurm) -> Path:
    """Put a counting wrapper in front of each of Slurm's commands. Returns the file of calls."""
    home, calls = slurm.folder / "home", slurm.folder / "calls"
    (home / "bin").mkdir()
    for name in ("squeue", "sacct", "sinfo", "scontrol", "sacctmgr"):
        note = f'echo "$EPOCHREALTIME {name} $*" >>{calls}'
        (home / "bin" / name).write_text(f'#!/bin/bash\n{note}\nexec /usr/bin/{name} "$@"\n')
        (home / "bin" / name).chmod(0o755)
    (home / ".bash_profile").write_text(f"PATH={home}/bin:$PATH")
    return calls


def watch_an_array(slurm: Slurm, calls: Path) -> None:
    with closing(Driver(slurm.settings())) as driver:
        # Some have ended and are forgotten, some run, and the rest wait: the dearest mix.
        script = '[ "$PF_ELEMENT" -lt 8 ] || exec sleep 3600'
        job = driver.start(
            shell_job(script, elements=tuple(range(ELEMENTS)), resources=Resources(max_parallel=8))
        )
        slurm.wait_until_forgotten(f"{job.id}_7")
        wait_for(lambda: len(list(Path(job.folder).glob("*.log"))) == 16)
        counts, seconds = [], []
        for _ in range(POLLS):
            calls.write_text("")
            began = time.perf_counter()
            statuses = driver.poll(job)
            driver.files.list(job.folder)
            seconds.append(time.perf_counter() - began)
            counts.append(len(calls.read_text().splitlines()))
        states = [status.state for status in statuses.values()]
        print("elements:", {str(state): states.count(state) for state in State if state in states})
        logins = (slurm.folder / "log/sshd.log").read_text().count("Accepted publickey")
        print(f"scheduler calls in a poll: {min(counts)} to {max(counts)}; SSH connections in all: {logins}")

        began = time.perf_counter()
        for index in range(0, ELEMENTS, 10):
            driver.scheduler.commands.shell.run("squeue", "-h", "-j", f"{job.id}_{index}")
        one_by_one, ours = (time.perf_counter() - began) * 10, statistics.median(seconds)
        print(
            f"a poll: {ours * 1000:.0f} ms, {one_by_one / ours:.0f}x faster than one squeue for each element"
        )
        print(f"  (that takes {one_by_one:.1f} s on the same connection, from a tenth of the elements)")


def start_flow(cluster: SlurmSettings) -> psutil.Popen:
    flow = psutil.Popen([sys.executable, "-m", "tests.blocks.slurm.small_flow", cluster.model_dump_json()])
    wait_for(lambda: starts(cluster))
    return flow


@contextmanager
def watching_a_long_job(slurm: Slurm, calls: Path) -> Iterator[None]:
    cluster = slurm.settings()
    flow, began = start_flow(cluster), time.time()
    yield
    time.sleep(max(0, began + LONG_JOB_SECONDS - time.time()))
    own = f"--jobs={starts(cluster)[0][0]} "
    times = [float(line.split()[0]) for line in calls.read_text().splitlines() if own in line]
    go(cluster)
    flow.wait()
    pauses = [later - earlier for earlier, later in pairwise(times)]
    print(
        f"pause between polls: {pauses[0]:.1f} s at first, {pauses[-1]:.1f} s after {times[-1] - began:.0f} s"
    )


def follow_a_log(slurm: Slurm, size: int) -> None:
    """`logs --follow` and the flow itself both read all that the job writes."""
    cluster = slurm.settings()
    file = slurm.cluster_file(slurm.folder / "cluster.yaml", workdir=cluster.workdir)
    flow = start_flow(cluster)
    command = [
        sys.executable,
        "-m",
        "flows.cli",
        "logs",
        "--cluster",
        file,
        "--set",
        f"name={RUN}",
        "--follow",
    ]
    logs = psutil.Popen(command, stdout=subprocess.PIPE)
    logs.stdout.readline()
    (log,) = Path(cluster.workdir).glob(f"{RUN}/work/ledger/*/0.log")
    block, peaks, seen = (b"x" * 999 + b"\n") * 1000, [0, 0], 0
    began = time.perf_counter()
    with log.open("ab") as growing:
        for _ in range(size // len(block)):
            growing.write(block)
    while seen < size and (chunk := logs.stdout.read1(1 << 20)):
        seen += len(chunk)
        peaks = [
            max(peak, process.memory_info().rss) for peak, process in zip(peaks, (logs, flow), strict=True)
        ]
    seconds = time.perf_counter() - began
    go(cluster)
    logs.communicate()
    assert (flow.wait(), logs.returncode, seen >= size) == (0, 0, True)
    print(
        f"following {seen / 1e6:.0f} MB took {seconds:.1f} s; peak memory of "
        f"`logs --follow` {peaks[0] / 1e6:.0f} MB, of the flow {peaks[1] / 1e6:.0f} MB"
    )


def main() -> None:
    with start_slurm(nodes=2, min_job_age=2) as slurm:
        calls = count_calls(slurm)
        watch_an_array(slurm, calls)
        slurm.reset()
        with watching_a_long_job(slurm, calls):
            for size in (10**7, 10**9):
                follow_a_log(slurm, size)


if __name__ == "__main__":
    main()
