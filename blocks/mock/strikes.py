"""The faults that strike a training job once it reports a given step."""

import signal
from pathlib import Path

from blocks.job import State
from blocks.mock.element import WARNING_GRACE, Element
from blocks.mock.spool import NodeMark, Order, Spool, Strike, load
from jobs.contract.events import parse_event
from jobs.contract.rounds import Round, round_path


class Striker:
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
