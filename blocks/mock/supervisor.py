"""The process that runs one mock job: it waits for nodes, starts the elements and records their states."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from blocks.job import FLOW_LOGINS, State, Status
from blocks.mock.element import CANCEL_GRACE, WARNING_GRACE, Element
from blocks.mock.processes import CANCEL_SIGNAL, kill_survivors
from blocks.mock.spool import NodeMark, Order, Snapshot, Spool, Strike, exists, is_locked, load, try_lock
from jobs.contract.atomic import write_in_folder
from jobs.contract.events import parse_event
from jobs.contract.placement import Placement
from jobs.contract.rounds import Round, round_path

_TICK_SECONDS = 0.02
HOST = "localhost"


class Striker:
    """Inflicts each of the mock's faults on a training job once the job reports that fault's step."""

    def __init__(self, spool: Spool, order: Order) -> None:
        self._spool = spool
        # The name without its attempt number is the same for all of one run's training.
        self._run = order.name.rpartition("-")[0]
        self._pending = sorted(order.strikes, key=lambda strike: strike.at_step)
        self._offsets: dict[Path, int] = {}
        self._folder = order.folder
        self._step = self._round = 0
        self._struck_in = -1

    def watch(self, element: Element) -> None:
        if not self._pending or element.ending:
            return
        self._read_steps(element)
        # Each waits for another round or attempt, so that it is seen by itself.
        for strike in self._pending if self._round > self._struck_in else ():
            marker = self._spool.struck / f"{self._run}-{strike.key}"
            if strike.at_step > self._step or marker.exists():
                continue
            if (victim := strike.node or self._last_that_trains(element)) in element.nodes:
                marker.touch()
                self._strike(strike, element, victim)
                self._struck_in = self._round
                return

    def _last_that_trains(self, element: Element) -> str:
        current = load(Round, Path(round_path(self._folder, self._round)))
        return current.members[-1].node if current and current.members else element.nodes[-1]

    def _read_steps(self, element: Element) -> None:
        for path in element.logs:
            with path.open("rb") as log:
                log.seek(self._offsets.get(path, 0))
                lines, _, unfinished = log.read().rpartition(b"\n")
                self._offsets[path] = log.tell() - len(unfinished)
            events = filter(None, map(parse_event, lines.decode(errors="replace").splitlines()))
            steps = ((event.get("round") or 0, event["step"]) for event in events if event["kind"] == "step")
            self._round, self._step = max([(self._round, self._step), *steps])

    def _strike(self, strike: Strike, element: Element, victim: str) -> None:
        if strike.kind == "dies":
            self._spool.mark(victim, NodeMark(state="down", reason="Not responding", fault_key=strike.key))
        elif strike.kind == "hangs":
            self._spool.mark(victim, NodeMark(state="degraded", fault_key=strike.key))
            element.signal_node(victim, signal.SIGSTOP)
        else:
            element.end(State.PREEMPTED, WARNING_GRACE)


class Supervisor:
    def __init__(self, folder: Path, signalled: threading.Event) -> None:
        self._folder, self._signalled = folder, signalled
        self._spool = Spool(folder.parent.parent)
        self._order = order = Order.model_validate_json((folder / "order.json").read_bytes())
        self._statuses = dict.fromkeys(order.elements, Status(State.WAITING))
        self._running: dict[int, tuple[Element, dict[str, int]]] = {}
        self._striker = Striker(self._spool, order)
        self._saved: tuple[dict[int, Status], int] = {}, 0
        self._behind = self._spool.jobs / order.after if order.after else None
        self._env = self._environment()
        cores = Placement(granted_cpus=0).cpus
        # All nodes share this machine's cores, so more elements at once would only slow each other.
        most = len(order.elements) if order.pinned else max(2, cores)
        self._at_once = min(order.max_parallel or most, most, len(order.elements))
        self._cores = max(1, cores // self._at_once)

    def run(self) -> None:
        while any(status.state.live for status in self._statuses.values()):
            for step in (self._obey_cancel, self._poll_running, self._start_waiting, self._save):
                # A disk that is full or away mustn't end the job. The next tick tries again.
                with suppress(OSError):
                    step()
            time.sleep(_TICK_SECONDS * (10 if self._behind or self._order.service else 1))

    def _environment(self) -> dict[str, str]:
        path = self._folder / "secrets.json"
        secrets = json.loads(path.read_bytes()) if path.exists() else {}
        with suppress(OSError):
            path.unlink()
        env = {
            **os.environ,
            **dict.fromkeys(FLOW_LOGINS),
            "PYTHONUNBUFFERED": "1",
            **self._order.env,
            **secrets,
        }
        return {name: value for name, value in env.items() if value is not None}

    def _waiting(self) -> list[int]:
        return [number for number, status in self._statuses.items() if status.state is State.WAITING]

    def _obey_cancel(self) -> None:
        # Removing the run's folder, spool and all, ends its jobs too.
        if not (self._signalled.is_set() or exists(self._folder / "cancel") or not exists(self._folder)):
            return
        self._statuses |= dict.fromkeys(self._waiting(), Status(State.CANCELLED))
        for element, _ in self._running.values():
            element.end(State.CANCELLED, CANCEL_GRACE)

    def _poll_running(self) -> None:
        for number, (element, locks) in list(self._running.items()):
            with suppress(OSError):
                if exists(self._folder):
                    self._striker.watch(element)
                    self._end_if_down(element, locks)
                    self._replace_lost(element, locks)
            self._statuses[number] = element.poll()
            if not self._statuses[number].state.live:
                del self._running[number]
                for lock in locks.values():
                    os.close(lock)

    def _end_if_down(self, element: Element, locks: dict[str, int]) -> None:
        for node in [] if element.ending else element.nodes:
            if self._spool.is_down(node, self._order.fault_keys):
                element.lose(node)
                if node in locks and not element.ending:
                    os.close(locks.pop(node))

    def _replace_lost(self, element: Element, locks: dict[str, int]) -> None:
        """Give the element a new node for a lost one, as Kubernetes replaces a pod."""
        if element.vacant and element.nodes and not element.ending:
            for node, lock in self._take_nodes(self._order.candidates, 1).items():
                locks[node] = lock
                element.fill_vacancy(node)

    def _must_wait(self) -> bool:
        """Whether the job that this one is queued behind is still alive.

        That job's success cancels this one.
        """
        if self._behind is None:
            return False
        with self._spool.queue_lock():
            if is_locked(self._behind / "alive"):
                self._statuses |= dict.fromkeys(self._waiting(), Status(State.WAITING, "behind another job"))
                return True
        snapshot, self._behind = load(Snapshot, self._behind / "status.json"), None
        if snapshot and all(status.exit_code == 0 for status in snapshot.statuses.values()):
            self._statuses |= dict.fromkeys(self._waiting(), Status(State.CANCELLED))
        elif snapshot:
            kill_survivors(snapshot.processes)
        return False

    def _start_waiting(self) -> None:
        for number in [] if self._must_wait() else self._waiting():
            if len(self._running) >= self._at_once:
                return
            names = self._order.pinned.get(number, self._order.candidates)
            count = len(names) if self._order.pinned else self._order.nodes
            if self._order.service:
                self._running[number] = Element(self._order, number, [HOST], self._env, cores=0), {}
                self._statuses[number] = Status(State.RUNNING, nodes=(HOST,))
            elif problem := self._impossible(names, count):
                self._statuses[number] = Status(State.CANNOT_START, problem)
            elif locks := self._take_nodes(names, count):
                element = Element(self._order, number, list(locks), self._env, self._cores)
                self._running[number] = element, locks
                self._statuses[number] = Status(State.RUNNING, nodes=tuple(locks), started=time.time())
            else:
                self._statuses[number] = Status(State.WAITING, "for free nodes")

    def _impossible(self, names: list[str], count: int) -> str:
        if unknown := [name for name in names if name not in self._order.candidates]:
            return f"the mock has no node {unknown[0]}."
        if count > len(names):
            return f"it asks for {count} nodes, and the mock has {len(names)} that it may use. Ask for fewer."
        return ""

    def _take_nodes(self, names: list[str], count: int) -> dict[str, int]:
        """All that are needed, or none."""
        locks: dict[str, int] = {}
        with self._spool.queue_lock(), ExitStack() as taken:
            for name in names:
                mark = self._spool.out_of_service(name, self._order.fault_keys)
                usable = not mark or (mark.state == "drained" and name in self._order.reserved)
                if usable and (lock := try_lock(self._spool.node_lock(name))) is not None:
                    locks[name] = lock
                    taken.callback(os.close, lock)
                if len(locks) == count:
                    taken.pop_all()
                    return locks
        return {}

    def _save(self) -> None:
        """Write the statuses if they have changed, or if the file has been cut or removed."""
        path = self._folder / "status.json"
        size = path.stat().st_size if exists(path) else 0
        if (self._statuses, size) == self._saved or not exists(self._folder):
            return
        processes = {
            pid: at for element, _ in self._running.values() for pid, at in element.start_times().items()
        }
        content = Snapshot(statuses=self._statuses, processes=processes).model_dump_json().encode()
        # Making the folder again would hide its removal, which ends the job.
        write_in_folder(path, content)
        self._saved = dict(self._statuses), len(content)


def main(folder: Path) -> None:
    signalled = threading.Event()
    signal.signal(CANCEL_SIGNAL, lambda *_: signalled.set())
    (folder / "started").touch(exist_ok=False)
    Supervisor(folder, signalled).run()


if __name__ == "__main__":
    # The other arguments are for `processes.supervisors`.
    main(Path(sys.argv[1]))
