"""Large jobs, and jobs on the login node: a real shell and disk, with a stand-in for Slurm's commands."""

import shlex
from contextlib import closing
from pathlib import Path

import pytest

from blocks.job import JobRef, JobSpec, State
from blocks.local_files import LocalFiles
from blocks.slurm import options, script
from blocks.slurm.commands import Commands
from blocks.slurm.scheduler import SlurmScheduler
from blocks.slurm.settings import SlurmSettings
from blocks.ssh.shell import Shell
from jobs.contract.errors import Mistake
from tests.blocks.contract.driver import shell_job
from tests.blocks.disks import CountingStream
from tests.conftest import wait_for

MAX_SCRIPT_SIZE, MAX_SUBMIT_LINE_SIZE, MAX_ARG_STRLEN = 4 << 20, 1 << 20, 128 << 10
NODES = tuple(f"{number:04d}".rjust(63, "n") for number in range(1000))
PAIRS = {number: NODES[2 * number : 2 * number + 2] for number in range(500)}
LARGE = {
    "scattered array": {"elements": tuple(range(1, 81_000, 3))},
    "one group": {"pinned": {0: NODES}},
    "pairs": {"elements": tuple(PAIRS), "pinned": PAIRS},
    "exclusions": {"nodes": 1000, "excluded": NODES},
}


@pytest.fixture
def trips():
    return []


@pytest.fixture
def scheduler(tmp_path, trips):
    (tmp_path / "queue").touch()
    setup = f"squeue() {{ cat {tmp_path}/queue; }}; sacct() {{ false; }}"
    with closing(Shell("here", lambda: CountingStream(["bash", "--norc"], trips), setup)) as shell:
        yield SlurmScheduler(
            SlurmSettings(workdir=str(tmp_path), internet="login"), Commands(shell), LocalFiles()
        )


@pytest.mark.parametrize("shape", LARGE)
def test_a_large_job_is_within_slurms_and_linuxs_limits(shape):
    job = JobSpec(("true",), name="pf-x", folder="/w/x", **LARGE[shape])
    arguments = options.sbatch_options(job)
    assert len(script.render(SlurmSettings(workdir="/w"), job)) < MAX_SCRIPT_SIZE
    assert len(shlex.join(arguments)) < MAX_SUBMIT_LINE_SIZE
    assert max(map(len, arguments)) < MAX_ARG_STRLEN
    assert ("--array=0-26999" in arguments) == (shape == "scattered array")


def test_a_poll_of_a_large_array_takes_a_few_round_trips(scheduler, tmp_path, trips):
    job = JobRef(id="7", name="x", folder=str(tmp_path), elements=tuple(range(0, 81_000, 3)))
    rows = [f"7|{index}|x|FAILED|1:0|n1|p|1|1:00||{index}|{index + 9}|None|" for index in range(200, 400)]
    rows += [f"7|{index}|x|PENDING|0:0||p|1|1:00||N/A|N/A|Priority|" for index in range(400, 27_000)]
    (tmp_path / "queue").write_text("\n".join(rows))
    for index, element in enumerate(job.elements[:400]):
        (tmp_path / f"slurm-{index}.out").touch()
        (tmp_path / f"{element}.exit").write_text(f"{int(index >= 200)}\n")
        (tmp_path / f"{element}.log").write_text("srun: error: n1: task 0: Out Of Memory\n" * (index % 2))

    first = scheduler.poll([job])["7"]
    expected = [State.GONE] * 200 + [State.EXITED, State.OUT_OF_MEMORY] * 100 + [State.WAITING] * 26_600
    assert [status.state for status in first.values()] == expected
    assert len(trips) <= 6
    assert (first[603].started, first[603].ended) == (201, 210)
    trips.clear()
    assert (scheduler.poll([job])["7"], len(trips)) == (first, 1)


def test_several_jobs_cost_one_squeue(scheduler, tmp_path, trips):
    jobs = [JobRef(id=str(number), name="x", folder=f"/w/{number}", elements=(0,)) for number in range(9)]
    (tmp_path / "queue").write_text(
        "".join(f"{job.id}|N/A|x|RUNNING|0:0|n1|p|1|1:00||1|2|None|\n" for job in jobs)
    )
    assert [statuses[0].state for statuses in scheduler.poll(jobs).values()] == [State.RUNNING] * 9
    assert len(trips) == 1


def test_a_job_on_the_login_node_is_found_and_cancelled_on_a_full_disk(scheduler, tmp_path, monkeypatch):
    def full(*args):
        raise Mistake("full", "disk_full")

    folder, name, elements = f"{tmp_path}/a b|é", f"pf-{tmp_path.parent.name}-login", tuple(range(6))
    command = '[ "$PF_ELEMENT" = 0 ] && exit 3; echo $$ >>up; exec sleep 600'
    spec = shell_job(command, name=name, folder=folder, needs_internet=True, elements=elements)
    job = JobRef(id=scheduler.submit(spec), name=name, folder=folder, elements=elements)
    scheduler.release(job)
    try:
        wait_for(lambda: len((LocalFiles().read(f"{folder}/up") or b"").split()) == 4)
        states = [status.state for status in scheduler.poll([job])[job.id].values()]
        assert states == [State.EXITED, *[State.RUNNING] * 4, State.WAITING]
        (found,) = scheduler.live_jobs(name)
        assert found == job.model_copy(update={"elements": ()})
        with monkeypatch.context() as disk:
            disk.setattr(LocalFiles, "write", full)
            scheduler.cancel(found)
        wait_for(lambda: not scheduler.live_jobs(name))
        states = [status.state for status in scheduler.poll([job])[job.id].values()]
        assert states == [State.EXITED, *[State.CANCELLED] * 5]
        started = Path(folder, "up").read_text().split()
        assert [Path("/proc", pid).exists() for pid in started] == [False] * 4
    finally:
        scheduler.cancel(job)
