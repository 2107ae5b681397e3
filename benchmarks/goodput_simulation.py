"""A simulation of 54 days at Llama 3's failure rate: python -m benchmarks.goodput_simulation [SEED].

No job runs. Who trains after a failure, from which snapshot, and how often a checkpoint is saved are decided
by the product's own code. The time that a hang takes is measured, and the other times below are assumptions.
"""

import random
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from jobs.contract.failures import Failure
from jobs.contract.pace import FIXED_HANG_SECONDS, checkpoint_interval
from jobs.contract.rounds import InPlace, Part, Participant, Report, Round
from jobs.train.recovery import policy
from jobs.train.recovery.heartbeat import SILENT_PINGS

DAY = 86400.0
LENGTH, FAILURES, NODES, GPUS_A_NODE, SPARES = 54 * DAY, 419, 2048, 8, 16
STEP, RESTART, SNAPSHOT_EVERY, REPAIR = 10.0, 120.0, 30.0, DAY
NODE_CHECKS, FIXED_SAVE_EVERY = 240.0, 1800.0
"""Before a new job, which is given no wait in the queue."""
SAVE_PAUSE, SAVE_WRITE, SNAPSHOT_PAUSE = 5.0, 60.0, 0.1
HANG_NAMED = 67.6
"""From the last step until the rank is named, as `benchmarks.hang_detection` measured it on 256 nodes."""


class Fault(NamedTuple):
    time: float
    rank: int
    is_hang: bool


@dataclass
class Tally:
    lost: float = 0
    saves: int = 0
    new_jobs: int = 0
    from_disk: int = 0

    @property
    def goodput(self) -> float:
        return 1 - self.lost / LENGTH


def draw_faults(seed: int, nodes: int) -> list[Fault]:
    chance = random.Random(seed)
    times = sorted(chance.uniform(0, LENGTH) for _ in range(FAILURES))
    hangs = set(chance.sample(times, round(FAILURES / 3)))
    return [Fault(time, chance.randrange(nodes), time in hangs) for time in times]


def since_last(trained: float, every: float, lag: float) -> float:
    """The training that is undone, where a copy begins `every` so often and is whole after `lag`."""
    return trained if trained < every + lag else (trained - lag) % every + lag


def with_new_jobs(faults: list[Fault]) -> Tally:
    tally, running_from = Tally(), 0.0
    for fault in faults:
        trained = max(0.0, fault.time - running_from)
        back = min(LENGTH, fault.time + FIXED_HANG_SECONDS * fault.is_hang + NODE_CHECKS + RESTART)
        tally.lost += since_last(trained, FIXED_SAVE_EVERY, SAVE_WRITE)
        tally.lost += max(0.0, back - max(fault.time, running_from))
        tally.saves += int(trained // FIXED_SAVE_EVERY)
        tally.new_jobs += 1
        running_from = max(back, running_from)
    return tally


@dataclass
class Allocation:
    """Every failure takes its node out until it is repaired, and what its memory held."""

    nodes: int
    spares: int
    made: int = 0
    repairs: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._settings = InPlace(files={self.nodes: ""}, outlives_nodes=True)
        self.start_job()

    def start_job(self) -> None:
        self.participants, self.repairs = [self._participant() for _ in range(self.nodes + self.spares)], []
        self.round = policy.first_round(self._settings, self.participants, 0, 0)
        self._holders: set[str] = set()

    def fail(self, fault: Fault, has_copied: bool) -> Round:
        """Until a restart has copied its snapshot again, the spare that has just come in holds nothing."""
        self.participants += [self._participant() for done in self.repairs if done <= fault.time]
        self.repairs = [*(done for done in self.repairs if done > fault.time), fault.time + REPAIR]
        victim, reports = (
            self.round.members[fault.rank],
            {participant.id: Report() for participant in self.participants},
        )
        parts = [
            Part(round=self.round.number, step=int(fault.time // STEP), rank=rank)
            for rank in range(self.nodes)
        ]
        for rank, participant in enumerate(self.round.members):
            reports[participant.id].parts = [parts[rank], parts[rank - 1]] * (
                has_copied or participant.id in self._holders
            )
        reports[self.round.members[fault.rank - 1].id].failures = [
            Failure(kind="fault", cause="peer_lost", message="")
        ]
        self._holders = {name for name, report in reports.items() if report.parts}
        self.participants = [participant for participant in self.participants if participant.id != victim.id]
        lost = {victim.id: "hang" if fault.is_hang else "node_failed"}
        self.round = policy.next_round(
            self._settings, self.round, policy.Findings(0, self.participants, reports, lost), 0
        )
        return self.round

    def _participant(self) -> Participant:
        self.made += 1
        return Participant(id=f"{self.made:06d}", node=f"node-{self.made}", address="", port=0)


def in_place(faults: list[Fault], nodes: int, spares: int) -> Tally:
    tally, allocation, running_from, unsaved = Tally(), Allocation(nodes, spares), 0.0, 0.0
    for fault in faults:
        trained = max(0.0, fault.time - running_from)
        every = checkpoint_interval(SAVE_PAUSE, SAVE_WRITE, NODES * GPUS_A_NODE, tally.from_disk, fault.time)
        tally.saves += int((unsaved + trained) // every)
        undone, on_disk = (
            since_last(trained, SNAPSHOT_EVERY, STEP),
            since_last(unsaved + trained, every, SAVE_WRITE),
        )
        following = allocation.fail(fault, has_copied=trained > STEP)
        back = fault.time + (HANG_NAMED if fault.is_hang else SILENT_PINGS) + RESTART
        if not following.members:
            back, tally.new_jobs = back + NODE_CHECKS, tally.new_jobs + 1
            allocation.start_job()
        if not following.snapshot:
            undone, tally.from_disk = on_disk, tally.from_disk + 1
        unsaved = max(0.0, (unsaved + trained) % every - undone) if following.snapshot else 0.0
        tally.lost += undone + max(0.0, min(back, LENGTH) - max(fault.time, running_from))
        running_from = max(back, running_from)
    return tally


def main(seed: int) -> None:
    faults = draw_faults(seed, NODES)
    ours, theirs = in_place(faults, NODES, SPARES), with_new_jobs(faults)
    print(
        f"A simulation of {len(faults)} failures, {sum(f.is_hang for f in faults)} of them hangs, in 54 days."
    )
    print(f"In place, failures alone: {ours.goodput:.2%} goodput (target: 98%)")
    print(f"  {ours.new_jobs} new jobs, and {ours.from_disk} restarts from the disk")
    standing = (
        f"snapshots {SNAPSHOT_PAUSE / SNAPSHOT_EVERY:.2%}, {SPARES} spares {SPARES / (NODES + SPARES):.2%}"
    )
    print(f"  standing costs: saves {ours.saves * SAVE_PAUSE / LENGTH:.2%}, {standing}")
    print(f"With a new job each time: {theirs.goodput:.2%}")
    print(f"  standing costs: saves {theirs.saves * SAVE_PAUSE / LENGTH:.2%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1)
