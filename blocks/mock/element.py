"""One running element of a mock job: a process or more on each of its nodes."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from blocks.job import State, Status
from blocks.mock.processes import family, send
from blocks.mock.spool import Order
from jobs.contract.atomic import write_atomically
from jobs.contract.rounds import OVER

CANCEL_GRACE = 5.0
WARNING_GRACE = 60.0
"""After a preemption or at the time limit, when training saves a checkpoint."""


@dataclass
class _Task:
    node: str
    rank: int
    child: "subprocess.Popen[bytes]"
    process: psutil.Process


class Element:
    def __init__(self, order: Order, number: int, nodes: list[str], env: dict[str, str], cores: int) -> None:
        self.nodes = nodes
        self.logs: list[Path] = []
        self._order, self._number = order, number
        self._deadline = time.time() + order.time_limit if order.time_limit else 0.0
        self._tasks: list[_Task] = []
        self._doomed: set[psutil.Process] = set()
        self._kill_at = float("inf")
        self._verdict: Status | None = None
        self._first_failure: int | None = None
        self._first_failed = ""
        self._started, self._ended, self._lost = time.time(), 0.0, ""
        self._env: dict[str, str] = {}
        self.vacant: list[int] = []
        """The node ranks that a job which outlives its nodes has lost."""
        try:
            self._launch(env, cores)
        except OSError as error:
            self._first_failure = 127
            with suppress(OSError), self.logs[-1].open("a") as log:
                print(f"{order.argv[0]}: {error.strerror}", file=log)
            self._terminate(0)

    @property
    def ending(self) -> bool:
        return self._kill_at != float("inf")

    def start_times(self) -> dict[int, float]:
        return {task.child.pid: task.process.create_time() for task in self._tasks}

    def end(self, state: State, grace: float, reason: str = "") -> None:
        """End it as a scheduler would, which leaves no exit code."""
        self._verdict = self._verdict or Status(state, reason, tuple(self.nodes))
        self._terminate(grace)

    def signal_node(self, node: str, number: signal.Signals) -> None:
        send((member for task in self._tasks if task.node == node for member in family(task.process)), number)

    def lose(self, node: str) -> None:
        self.signal_node(node, signal.SIGKILL)
        if not self._order.outlives_nodes:
            return self.end(State.NODE_FAILED, CANCEL_GRACE, f"{node} stopped responding.")
        self.nodes, self._lost = [each for each in self.nodes if each != node], node
        self.vacant += [task.rank for task in self._tasks if task.node == node]
        return None

    def fill_vacancy(self, node: str) -> None:
        self.nodes = [*self.nodes, node]
        self._start(node, self.vacant.pop(0), 0)

    def poll(self) -> Status:
        codes = [task.child.poll() for task in self._tasks]
        failed = {task.node: code for task, code in zip(self._tasks, codes, strict=True) if code}
        if self._order.outlives_nodes:
            self._follow_its_own_word(failed, has_ended=None not in codes)
        elif self._first_failure is None and failed:
            # Of those that ended within one tick, a transient failure is the likeliest to be an echo.
            self._first_failed, code = min(failed.items(), key=lambda each: each[1] == os.EX_TEMPFAIL)
            self._first_failure = code if code > 0 else 128 - code
            self._terminate(CANCEL_GRACE)
        if None not in codes:
            send(self._doomed, signal.SIGKILL)
            self._ended = self._ended or time.time()
            return replace(self._verdict or self._exited(), started=self._started, ended=self._ended)
        if self._deadline and time.time() > self._deadline:
            self.end(State.TIMED_OUT, WARNING_GRACE)
        if time.monotonic() > self._kill_at:
            send(self._doomed | self._members(), signal.SIGKILL)
        return Status(State.RUNNING, nodes=tuple(self.nodes), started=self._started)

    def _follow_its_own_word(self, failed: dict[str, int], has_ended: bool) -> None:
        with suppress(OSError, ValueError):
            self._first_failure = int(Path(self._order.folder, OVER).read_text())
            self._kill_at = min(self._kill_at, time.monotonic() + CANCEL_GRACE)
        if has_ended and self._first_failure is None and failed:
            self._first_failure = next(code if code > 0 else 128 - code for code in failed.values())
            if not self.nodes:
                self.end(State.NODE_FAILED, 0, f"{self._lost} stopped responding.")

    def _exited(self) -> Status:
        code = self._first_failure or 0
        with suppress(OSError):  # The status has the code too.
            write_atomically(Path(self._order.folder, f"{self._number}.exit"), f"{code}\n".encode())
        return Status(State.EXITED, nodes=tuple(self.nodes), exit_code=code, first_failed=self._first_failed)

    def _members(self) -> set[psutil.Process]:
        return {member for task in self._tasks for member in family(task.process)}

    def _terminate(self, grace: float) -> None:
        if not self.ending:
            # Remembered now, since a process whose parent has exited can't be found again.
            self._doomed = self._members()
            send(self._doomed, signal.SIGTERM)
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _launch(self, env: dict[str, str], cores: int) -> None:
        order = self._order
        # The simulated all_reduce_perf speaks for all of its ranks.
        nodes, tasks = (self.nodes[:1], 1) if order.mpi else (self.nodes, order.tasks_per_node)
        threads = str(max(1, cores // (len(nodes) * tasks)))
        shared = {
            "PF_ELEMENT": str(self._number),
            "PF_NODES": str(len(self.nodes)),
            "PF_NODELIST": ",".join(self.nodes),
            "PF_MASTER_ADDR": "127.0.0.1",
            "PF_MASTER_PORT": str(_free_port()),
            "PF_GPUS": str(order.gpus),
            "PF_CPUS": threads,
            "PF_STARTED": str(round(time.time())),
            "PF_DEADLINE": str(round(self._deadline)),
        }
        # The jobs that a service submits would inherit it.
        defaults = {} if order.service else {"OMP_NUM_THREADS": threads}
        self._env = defaults | env | shared
        for rank, node in enumerate(nodes):
            name = f"{self._number}.{rank}.log" if len(nodes) > 1 else f"{self._number}.log"
            self.logs.append(Path(order.folder, name))
            for local_rank in range(tasks):
                self._start(node, rank, local_rank)

    def _start(self, node: str, rank: int, local_rank: int) -> None:
        env = self._env | {"PF_NODE": node, "PF_NODE_RANK": str(rank), "PF_LOCAL_RANK": str(local_rank)}
        with self.logs[rank].open("ab") as log:
            child = subprocess.Popen(
                self._order.argv,
                cwd=self._order.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._tasks.append(_Task(node, rank, child, psutil.Process(child.pid)))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
