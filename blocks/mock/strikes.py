"""The faults that strike a training job once it reports a given step."""

import signal
from pathlib import Path

from blocks.job import State
from blocks.mock.element import WARNING_GRACE, Element
from blocks.mock.spool import NodeMark, Order, Spool, Strike
from jobs.contract.events import parse_event


class Striker:
    def __init__(self, spool: Spool, order: Order) -> None:
        self._spool = spool
        # The name without its attempt number is the same for all of one run's training.
        self._run = order.name.rpartition("-")[0]
        self._pending = sorted(order.strikes, key=lambda strike: strike.at_step)
        self._offsets: dict[Path, int] = {}
        self._step = 0

    def watch(self, element: Element) -> None:
        if not self._pending or element.ending:
            return
        self._read_steps(element)
        for strike in self._pending:
            marker = self._spool.struck / f"{self._run}-{strike.key}"
            victim = strike.node or element.nodes[-1]
            if strike.at_step <= self._step and victim in element.nodes and not marker.exists():
                marker.touch()
                self._strike(strike, element, victim)
                # Any other waits for the next attempt, so that each is seen by itself.
                self._pending = []
                return

    def _read_steps(self, element: Element) -> None:
        for path in element.logs:
            with path.open("rb") as log:
                log.seek(self._offsets.get(path, 0))
                lines, _, unfinished = log.read().rpartition(b"\n")
                self._offsets[path] = log.tell() - len(unfinished)
            events = filter(None, map(parse_event, lines.decode(errors="replace").splitlines()))
            steps = (event.get("step") for event in events if event["kind"] == "step")
            self._step = max([self._step, *(step for step in steps if isinstance(step, int))])

    def _strike(self, strike: Strike, element: Element, victim: str) -> None:
        if strike.kind == "dies":
            self._spool.mark(victim, NodeMark(state="down", reason="Not responding", fault_key=strike.key))
        elif strike.kind == "hangs":
            self._spool.mark(victim, NodeMark(state="degraded", fault_key=strike.key))
            element.signal_node(victim, signal.SIGSTOP)
        else:
            element.end(State.PREEMPTED, WARNING_GRACE)
