"""How soon a large job notices a hang and names its rank: python -m benchmarks.hang_detection [NODES].

Each node is a process with the real agent, and each of its 8 ranks a process with the real watchdog, under
`hang_timeout: auto` and the GPUs' allowance. Their folder takes 1,000 changes a second. Training, NCCL's
flight recorder and the node checks are simulated. The peer is a job of 4 nodes.

It needs Linux, and for 256 nodes 5 GB of memory and an idle core.
"""

import gc
import json
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from benchmarks.metered_folder import MeteredFolder
from jobs.contract.pace import FIXED_HANG_SECONDS, hang_allowance
from jobs.contract.placement import ATTEMPT
from jobs.contract.rounds import CHECK_SCRIPT, InPlace
from jobs.contract.train_settings import TrainSettings
from jobs.train.recovery import forks
from jobs.train.recovery.agent import Agent
from jobs.train.recovery.rendezvous_store import RendezvousStore
from jobs.train.recovery.watchdog import Watchdog
from jobs.train.recovery.workers import Workers

NODES, PEER_NODES, RANKS_A_NODE, CHANGES_A_SECOND, TARGET_SECONDS = 256, 4, 8, 1000, 90
_STEP_SECONDS, _LAST_COLLECTIVE = 10.0, 1000
_STACK_DEPTH = 40
"""About that of a rank in a model's block, so that the dumps have their real size."""
_SETTINGS = TrainSettings(hang_timeout="auto")


class Result(NamedTuple):
    noticed: float
    """The seconds from the last step to the alarm."""
    named: float
    """The seconds from the last step until the next round's file names the culprit."""
    changes: int
    """How many the folder took in that time."""
    account: str
    is_right: bool


class SimulatedJob:
    """A job with one spare, in which one rank stops after a step and all others wait in a collective."""

    def __init__(self, nodes: int, folder: MeteredFolder) -> None:
        self._nodes, self._folder = nodes, folder
        self._stopped_rank = nodes * RANKS_A_NODE * 2 // 3
        self._arrivals, self._start = os.pipe(), os.pipe()
        (folder.path / CHECK_SCRIPT).write_text("")

    def run(self) -> Result:
        gc.freeze()
        agents = [_in_child(self._be_agent, node) for node in range(self._nodes + 1)]
        try:
            return self._measure(RendezvousStore(str(self._folder.path)))
        finally:
            # Their other processes die with them.
            for agent in agents:
                os.kill(agent, signal.SIGKILL)
            for agent in agents:
                os.waitpid(agent, 0)

    def _measure(self, store: RendezvousStore) -> Result:
        ranks = self._nodes * RANKS_A_NODE
        for _ in range(ranks):
            os.read(self._arrivals[0], 1)
        last_step, changes = time.time(), self._folder.changes
        os.write(self._start[1], bytes(ranks))
        while store.newest() < 1:
            if time.time() - last_step > 2 * FIXED_HANG_SECONDS:
                sys.exit("The hang was never noticed.")
            time.sleep(0.1)
        named, after = time.time() - last_step, store.round(1).after
        assert after
        node, failure = f"node-{self._stopped_rank // RANKS_A_NODE}", after.failure
        is_right = failure.culprit == node and failure.message.startswith(f"Rank {self._stopped_rank} ")
        changes = self._folder.changes - changes
        return Result(after.noticed - last_step, named, changes, failure.message, is_right)

    def _be_agent(self, node: int) -> None:
        # Linux shares the cores by session. In a single one, any other program would slow all nodes at once.
        os.setsid()
        os.chdir(self._folder.path)
        place = {"PF_NODE": f"node-{node}", "PF_NODE_RANK": str(node), "PF_NODES": str(self._nodes + 1)}
        os.environ.update(place | {ATTEMPT: str(self._folder.path), "PF_MASTER_ADDR": "127.0.0.1"})
        os.dup2(os.open(f"{node}.log", os.O_WRONLY | os.O_CREAT), 1)
        self._folder.meter_this_process()
        (ours, theirs), (output, into) = Pipe(), os.pipe()
        _in_child(self._start_ranks, theirs, into)
        settings = InPlace(files={self._nodes: ""}, workers=RANKS_A_NODE, outlives_nodes=True)
        Agent(settings, Workers(ours, output)).run()

    def _start_ranks(self, agent: Connection, output: int) -> None:
        """Stands in for `forks.serve`, whose polling and search of /proc assume a machine for each node."""
        for stream in (1, 2):
            os.dup2(output, stream)
        agent.send(forks.READY)
        ranks = [_in_child(self._be_rank, variables) for variables in agent.recv().variables]
        killed = threading.Event()

        def kill_when_told() -> None:
            agent.recv()
            killed.set()
            for rank in filter(None, list(ranks)):
                os.kill(rank, signal.SIGKILL)

        threading.Thread(target=kill_when_told, daemon=True).start()
        while any(ranks):
            rank, status = os.wait()
            ranks[worker := ranks.index(rank)] = 0
            agent.send(forks.Exit(worker, None if killed.is_set() else os.waitstatus_to_exitcode(status)))
        signal.pause()

    def _be_rank(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        rank = int(variables["RANK"])
        stops = rank == self._stopped_rank
        _simulate_flight_recorder(enqueued=_LAST_COLLECTIVE + (not stops))
        with Watchdog(_SETTINGS, rank == 0, rank) as watchdog:
            os.write(self._arrivals[1], b".")
            os.read(self._start[0], 1)
            watchdog.beat()
            for _ in range(10):
                watchdog.step_took(_STEP_SECONDS, gpus=True)
            _block(_STACK_DEPTH)


def _block(depth: int) -> None:
    """Every rank has the same stack, so only the flight recorder can tell which one stopped."""
    if depth:
        _block(depth - 1)
    signal.pause()


def _simulate_flight_recorder(enqueued: int) -> None:
    """As NCCL's without timing, which doesn't say what has started."""
    numbers = {"started": -1, "enqueued": enqueued, "completed": _LAST_COLLECTIVE}
    entry = {"pg_id": 0, "process_group": ["0", "default_pg"], "is_p2p": False, "collective_seq_id": enqueued}
    status = {f"last_{state}_collective": str(number) for state, number in numbers.items()}
    trace = json.dumps({"entries": [entry], "pg_status": {"0": status}})
    recorder: Any = SimpleNamespace(_dump_nccl_trace_json=lambda: trace)
    sys.modules["torch._C._distributed_c10d"] = recorder


def _in_child(work: Callable[..., None], *arguments: object) -> int:
    sys.stdout.flush()
    if child := os.fork():
        return child
    try:
        forks.die_with_parent()
        work(*arguments)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def measure(nodes: int) -> Result:
    with tempfile.TemporaryDirectory() as home:
        return SimulatedJob(nodes, MeteredFolder(Path(home, "attempt").resolve(), CHANGES_A_SECOND)).run()


def main(nodes: int) -> None:
    print(f"The allowance is {hang_allowance([_STEP_SECONDS] * 10, gpus=True):.0f} s.")
    results = {}
    for size in (PEER_NODES, nodes):
        results[size] = result = measure(size)
        print(f"{size} nodes, {size * RANKS_A_NODE:,} ranks: {result.account}")
        print(f"  noticed after {result.noticed:.1f} s, and named after {result.named:.1f} s")
        verdict = "right" if result.is_right else "WRONG"
        print(f"  the rank is {verdict}, and the folder took {result.changes:,} changes")
    large, small = results[nodes], results[PEER_NODES]
    print(f"The large job takes {large.named / small.named:.2f} times as long (target: {TARGET_SECONDS} s).")
    if not (large.is_right and small.is_right and large.named <= TARGET_SECONDS):
        sys.exit("The target is missed.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else NODES)
