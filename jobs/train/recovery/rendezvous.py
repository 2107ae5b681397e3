"""How the agents agree on the next round.

Each agent checks its node and hands in a report. The first agent gathers the reports and decides, and the
later ones step in if it doesn't.
"""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from jobs.contract.errors import TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.hangs import Stopped, find_stopped
from jobs.contract.placement import Placement
from jobs.contract.rounds import CHECK_SCRIPT, GROW_MARKER, Alarm, InPlace, Report, Round
from jobs.contract.train import REPLACE_MARKER
from jobs.train.recovery import policy
from jobs.train.recovery.policy import Findings
from jobs.train.recovery.rendezvous_store import RendezvousStore
from jobs.validate import inventory, passive

_TURN_SECONDS = 3.0
_LATE_SPARE_SECONDS, _WARM_UP_SECONDS = 60.0, 3600.0
_REPORT_SECONDS, _LONGEST_LOOK_SECONDS = 170.0, 10.0
"""More than it may take to end the workers and check a node."""
_CHECK_SECONDS = 60


class Rendezvous:
    """The way to one round. Each call looks once, and opens the round if it is this agent's turn.

    A look lists a file for each node, so the later an agent's turn is, the more rarely it looks.
    """

    def __init__(self, store: RendezvousStore, settings: InPlace, own: str) -> None:
        self._store, self._settings, self._own = store, settings, own
        self._present: set[str] = set()
        self._began = self._changed = self._looked = self._listed = time.monotonic()
        self._watched = 0.0

    def towards_first(self, placement: Placement) -> None:
        if not self._is_time_to_look(sorted(self._present - self._store.lost())):
            return
        present, wanted = self._store.present(), max(self._settings.files)
        waited = self._waited(set(present), present)
        if len(present) >= placement.nodes:
            patience = 0.0
        elif len(present) >= wanted:
            patience = _LATE_SPARE_SECONDS
        elif self._settings.outlives_nodes:
            patience = self._settings.start_seconds
        else:
            return
        # A node that still copies its tokens would use up the others' allowance for starting.
        if waited < patience or (waited < _WARM_UP_SECONDS and not self._store.ready().issuperset(present)):
            return
        if len(present) < min(self._settings.files):
            self._store.close(os.EX_TEMPFAIL)
            raise TransientError(
                f"Only {len(present)} of its {placement.nodes} nodes started.", Cause.NODE_FAILED
            )
        participants = [self._store.participant(name) for name in present]
        self._store.open(policy.first_round(self._settings, participants, placement.master_port, time.time()))

    def towards_next(self, last: Round, alarm: Alarm) -> None:
        self._count_watching()
        if not self._is_time_to_look(present := self._store.present()):
            return
        reported = self._store.reported(last.number)
        self._give_up_on(set(present) - reported, self._settings.save_seconds * (not alarm.cause))
        if not reported.issuperset(present) or self._waited(set(present), present) < 0:
            return
        found = gather(self._store, self._settings, last, alarm.time, reported)
        following = policy.next_round(self._settings, last, found, time.time())
        lacks_nodes = sum(name not in following.barred for name in present) < min(self._settings.files)
        may_come = (
            lacks_nodes
            and following.after
            and any(participant.id in found.lost for participant in last.members)
        )
        if may_come and time.monotonic() - self._began < self._settings.replacement_seconds:
            return
        if self._store.open(following):
            self._announce(following)

    def _is_time_to_look(self, order: list[str]) -> bool:
        if time.monotonic() - self._listed < self._delay(order):
            return False
        self._listed = time.monotonic()
        return True

    def _count_watching(self) -> None:
        """Time in which this agent's own disk didn't answer is not held against the others."""
        before, self._looked = self._looked, time.monotonic()
        self._watched += min(self._looked - before, _LONGEST_LOOK_SECONDS)

    def _give_up_on(self, silent: set[str], grace: float) -> None:
        """An agent whose mount hangs still answers the ring."""
        for name in silent if self._watched > grace + _REPORT_SECONDS else ():
            self._store.lose(name, Cause.HANG)

    def _waited(self, present: set[str], order: list[str]) -> float:
        """Return how long it has been this agent's turn with nobody coming or going.

        It is below 0 until then.
        """
        if present != self._present:
            self._present, self._changed = present, time.monotonic()
        return time.monotonic() - self._changed - self._delay(order)

    def _delay(self, order: list[str]) -> float:
        """How long this agent leaves the decision to those before it."""
        return _TURN_SECONDS * (order.index(self._own) if self._own in order else len(order))

    def _announce(self, following: Round) -> None:
        attempt, after = Path(self._store.attempt), following.after
        if following.members:
            for marker in (GROW_MARKER, REPLACE_MARKER):
                with suppress(OSError):
                    (attempt / marker).unlink()
            emit("restart", round=following.number)
            return
        # A node that is lost or has failed its checks has said nothing itself.
        if after and not after.failure.seen_on:
            emit("failure", **after.failure.to_event() | {"time": after.noticed})


def exit_code(end: Round) -> int:
    return 0 if end.after is None else os.EX_TEMPFAIL if end.after.failure.is_transient else 1


def check_node(settings: InPlace, report: Report) -> None:
    command = ["sh", CHECK_SCRIPT, *settings.checks]
    # Not `run`, which after its timeout waits for a process that a dead GPU never lets go.
    script = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, errors="replace")
    try:
        report.inventory = script.communicate(timeout=_CHECK_SECONDS)[0]
    except subprocess.TimeoutExpired:
        script.kill()
        report.flaw = f"its checks didn't end within {_CHECK_SECONDS} s"


def gather(
    store: RendezvousStore, settings: InPlace, last: Round, noticed: float, reported: set[str]
) -> Findings:
    reports = {name: store.report(last.number, name) for name in reported}
    participants = [store.participant(name) for name in store.present() if name in reports]
    lost = {name: store.why_lost(name) for name in store.lost()}
    ranks_a_node = settings.workers if settings.are_ranks else 0
    stopped = _stopped(reports, last, ranks_a_node) if ranks_a_node else None
    return Findings(noticed, participants, reports, lost, _flaws(reports, settings), stopped)


def _flaws(reports: dict[str, Report], settings: InPlace) -> dict[str, str]:
    read = {name: inventory.read(report.inventory) for name, report in reports.items()}
    whole = {name: each for name, each in read.items() if each.complete}
    flaws = {flaw.node: flaw.text for flaw in passive.flaws(whole) if flaw.severity == "faulty"}
    wanted = Placement().gpus if settings.gpus else 0
    for name, each in whole.items():
        if "nvidia-smi" in each.tools and len(each.gpu_ids) < wanted:
            flaws[name] = f"it shows {len(each.gpu_ids)} of its {wanted} GPUs. {each.problem}".strip()
    return flaws | {name: report.flaw for name, report in reports.items() if report.flaw}


def _stopped(reports: dict[str, Report], last: Round, ranks_a_node: int) -> Stopped | None:
    dumps = sorted(
        (dump for each in reports.values() for dump in each.hang_dumps), key=lambda dump: dump.rank
    )
    return find_stopped(dumps, [participant.node for participant in last.members], ranks_a_node)
