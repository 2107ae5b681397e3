"""What Slurm prints, as values. Pure functions, on named columns that Slurm 22 to 25 all have."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from ClusterShell.RangeSet import RangeSet

from blocks.job import State, Status

SQUEUE_COLUMNS = (
    "ArrayJobID ArrayTaskID Name State exit_code NodeList Partition NumNodes TimeLimit ReqNodes "
    "StartTime EndTime Reason BatchHost"
)
SACCT_COLUMNS = "JobID,JobName,State,ExitCode,NodeList,Start,End"
UNIX_TIMES = "SLURM_TIME_FORMAT=%s"
"""Otherwise Slurm prints times in the login node's zone, which it doesn't name."""

_ENDED = {
    "COMPLETED": State.EXITED,
    "FAILED": State.EXITED,
    "TIMEOUT": State.TIMED_OUT,
    "NODE_FAIL": State.NODE_FAILED,
    "BOOT_FAIL": State.NODE_FAILED,
    "PREEMPTED": State.PREEMPTED,
    "OUT_OF_MEMORY": State.OUT_OF_MEMORY,
    "CANCELLED": State.CANCELLED,
    "DEADLINE": State.CANNOT_START,
    "REVOKED": State.CANNOT_START,
}
_NOT_AT_WORK = ("PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "REQUEUE", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_NO_NODES = ("", "(null)", "None assigned", "n/a")
_LAUNCH_FAILED_SIGNAL = 53
_LAUNCH_FAILED = (
    "Slurm couldn't launch it, most often because a node can't write to its folder. "
    "Put `workdir` on a disk that all nodes share; `pretrain-flows check` tests that."
)
_WHY_NOT = {
    "DEADLINE": "it can't end before the --deadline in sbatch_args.",
    "REVOKED": "another cluster of the federation took it. Name this one with --clusters in sbatch_args.",
}
_SAID = r"\*\*\* {} \S+ ON \S+ (?:CANCELLED|FAILED) AT \S+ "
_LAST_WORDS = {
    _SAID.format("(?:JOB|STEP)") + "DUE TO TIME LIMIT": State.TIMED_OUT,
    _SAID.format("(?:JOB|STEP)") + "DUE TO (?:PREEMPTION|JOB REQUEUE)": State.PREEMPTED,
    _SAID.format("(?:JOB|STEP)") + "DUE TO NODE FAILURE|srun: error: Node failure on": State.NODE_FAILED,
    r"^Error running slurm prolog|error: (Prolog failure on|.*: Job prolog failed)": State.NODE_FAILED,
    r"error: (?:Detected \d+ oom.kill event|Exceeded (?:job|step) memory limit)": State.OUT_OF_MEMORY,
    r"^srun: error: .*: Out Of Memory$": State.OUT_OF_MEMORY,
    # Only the job's own line will do: a step is also "cancelled" when one of its tasks fails.
    _SAID.format("JOB") + r"(?:DUE to SIGNAL \w+ )?\*\*\*": State.CANCELLED,
}
_ADVICE = {
    r"unrecognized option '--container": "This Slurm has no Pyxis. Set container.runtime to apptainer, "
    "or leave out `container`.",
    r"execve\(\): apptainer: No such": "The node has no apptainer on its PATH. Name its module in `modules`.",
    r"pyxis: (failed to import|couldn't start)|FATAL: .*(image|container)": "The container didn't start. "
    "Check container.image and container.mounts, and `ngc_key` for an image from NGC.",
    r"srun: error: Invalid MPI type": "This Slurm can't load that MPI plugin. Name another in srun_args, "
    "such as --mpi=pmi2.",
    r"^sh: .*exec: .*not found": "Its program isn't there. Check `python`, and the container's mounts.",
}


@dataclass(frozen=True)
class Row:
    """A job, or one element of an array."""

    job_id: str
    index: int | None
    name: str
    state: str
    exit_code: int = 0
    signal: int = 0
    nodes: str = ""
    partition: str = ""
    node_count: int = 1
    time_limit: str = ""
    required_nodes: str = ""
    reason: str = ""
    start: str = ""
    end: str = ""
    batch_host: str = ""

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


def expand(hostlist: str) -> tuple[str, ...]:
    if hostlist in _NO_NODES:
        return ()
    return (
        tuple(NodeSet(hostlist, resolver=RESOLVER_NOGROUP)) if "[" in hostlist else tuple(hostlist.split(","))
    )


def fold(nodes: Iterable[str]) -> str:
    return str(NodeSet.fromlist(list(nodes), resolver=RESOLVER_NOGROUP))


def _indices(text: str) -> list[int | None]:
    """`7`, a folded `[1-9%2]`, or nothing for a job that is no array."""
    ranges = text.strip("[]").partition("%")[0].replace(":", "/")
    return [int(index) for index in RangeSet(ranges)] if ranges[:1].isdigit() else [None]


def _exit_status(text: str) -> tuple[int, int]:
    """The code and the signal, from `CODE:SIGNAL` or from the raw status of wait(2) that squeue may give."""
    if pair := re.fullmatch(r"(\d+):(\d+)", text):
        return int(pair[1]), int(pair[2])
    raw = int(text) if text.isdigit() else 0
    return raw >> 8 & 0xFF, raw & 0x7F


def queue_rows(lines: list[list[str]]) -> Iterator[Row]:
    for job_id, task, name, state, status, nodes, partition, count, limit, required, *rest in lines:
        start, end, reason, batch_host, *_ = *rest, ""
        code, signal = _exit_status(status)
        least = int(re.sub(r"\D.*", "", count) or 1)
        for index in _indices(task):
            yield Row(
                job_id,
                index,
                name,
                state,
                code,
                signal,
                nodes,
                partition,
                least,
                limit,
                required,
                reason,
                start,
                end,
                batch_host,
            )


def accounting_rows(lines: list[list[str]]) -> Iterator[Row]:
    for full_id, name, state, status, nodes, start, end in (line for line in lines if len(line) == 7):
        job_id, _, task = full_id.partition("_")
        code, signal = _exit_status(status)
        # The state may read `CANCELLED by 0`.
        for index in _indices(task):
            yield Row(job_id, index, name, state.split()[0], code, signal, nodes, start=start, end=end)


def times_of(row: Row) -> tuple[float, float]:
    """Its start and end, or 0. Slurm also prints those that it only expects, and a start for a job that
    was cancelled in the queue."""
    has_started = row.state != "PENDING" and row.nodes not in _NO_NODES
    return (
        float(row.start) if has_started and row.start.isdecimal() else 0.0,
        float(row.end) if row.ended and row.end.isdecimal() else 0.0,
    )


def status_of(row: Row) -> Status:
    nodes = expand(row.nodes)
    if row.state.startswith(_NOT_AT_WORK):
        return Status(State.WAITING, row.reason if row.state == "PENDING" else row.state.lower(), nodes)
    # COMPLETING too: its processes may still be writing. So is any state that a newer Slurm adds.
    if not row.ended:
        return Status(State.RUNNING, nodes=nodes, limited=row.time_limit[:1].isdigit())
    if row.reason == "JobLaunchFailure" or row.signal == _LAUNCH_FAILED_SIGNAL:
        return Status(State.CANNOT_START, _LAUNCH_FAILED, nodes, first_failed="".join(nodes[:1]))
    state = _ENDED[row.state]
    if state is not State.EXITED:
        return Status(state, _WHY_NOT.get(row.state, ""), nodes)
    code = 128 + row.signal if row.signal else row.exit_code
    return Status(state, nodes=nodes, exit_code=code or int(row.state == "FAILED"))


def state_in_log(text: str) -> State | None:
    """How Slurm ended a job, from what slurmstepd and srun wrote as it did."""
    return next((state for words, state in _LAST_WORDS.items() if re.search(words, text, re.MULTILINE)), None)


def first_failed_in_log(text: str, nodes: tuple[str, ...]) -> str:
    """srun tells of exits as they come, and a Prolog or a launch that fails ends the job before any."""
    found = re.search(
        r"srun: error: (?:(\S+): tasks? [\d,-]+: |.*(?:failed on node|Node failure on) ([^\s:]+))", text
    )
    named = found and (found[1] or found[2])
    return named if named and named in nodes else "".join(nodes) if len(nodes) == 1 else ""


def advice_in_log(text: str) -> str:
    return next((advice for words, advice in _ADVICE.items() if re.search(words, text, re.MULTILINE)), "")
