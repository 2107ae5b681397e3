"""Runs `light_worker` as the nodes of one job, with no cluster and no flow."""

import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

from jobs.contract.atomic import write_atomically
from jobs.contract.rounds import CHECK_SCRIPT
from jobs.train.recovery.rendezvous_store import RendezvousStore
from tests.conftest import wait_for
from tests.train.samples import events_in

ROOT = Path(__file__).parents[3]


class LightJob:
    """A context manager. Its nodes are n0, n1 and so on, and each has one rank."""

    def __init__(self, home):
        self.home, self.attempt, self.nodes = home, home / "attempt", []
        self.attempt.mkdir()
        (home / "dumps").mkdir()
        (self.attempt / CHECK_SCRIPT).write_text("")
        self.store = RendezvousStore(str(self.attempt))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for node in self.nodes:
            node.kill()
            node.wait()

    def start(self, nodes, spares=0, argument=None, only_on=None, **variables):
        """Returns once every rank has taken some steps. `only_on` has more variables for some nodes."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {"PF_ATTEMPT": self.attempt, "PF_RECORDS": self.attempt, "PYTHONPATH": ROOT}
        shared |= {"PF_NODES": nodes + spares, "PF_MASTER_PORT": port, **variables}
        for number in range(nodes + spares):
            own = shared | {"PF_NODE": f"n{number}", "PF_NODE_RANK": number} | (only_on or {}).get(number, {})
            with (self.attempt / f"{number}.log").open("w") as log:
                node = subprocess.Popen(
                    [sys.executable, "-m", "tests.train.recovery.light_worker", argument or str(nodes)],
                    cwd=self.attempt,
                    env=os.environ | {name: str(value) for name, value in own.items()},
                    stdout=log,
                    stderr=log,
                )
            resource.prlimit(node.pid, resource.RLIMIT_CORE, (0, 0))
            self.nodes.append(node)
        wait_for(lambda: all(len(self.events(number, "step")) > 3 for number in range(nodes)), 300)

    def order(self, rank, action, number=0):
        write_atomically(self.home / f"order-{number}-{rank}", action.encode())

    def await_dumps(self, *names):
        """Waits for these files among the nodes' own hang dumps."""
        wait_for(lambda: all(any((self.home / "dumps").glob(f"*/{name}")) for name in names), 120)

    def events(self, node, kind):
        return events_in((self.attempt / f"{node}.log").read_text(), kind)

    def round(self, number):
        wait_for(lambda: self.store.newest() >= number, 120)
        return self.store.round(number)

    def finish(self, number):
        """Lets that round's training reach its end, and returns the nodes' exit codes."""
        (self.home / f"finish-{number}").touch()
        return self.exit_codes()

    def exit_codes(self):
        return [node.wait(120) for node in self.nodes]


def nodes_of(found):
    return [participant.node for participant in found.members]
