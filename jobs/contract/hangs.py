"""Where each rank of a hung job stands, and from that which one stopped and which only wait for it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jobs.contract.records import Record

HANG_FOLDER = "hang"
"""In the attempt's folder. In a job without agents, each rank that has stalled writes its hang dump there."""


class Collectives(NamedTuple):
    """The number of a process group's last collective in each state. -1 where that isn't recorded."""

    started: int
    enqueued: int
    completed: int


class HangDump(Record):
    rank: int
    node: str
    stack: list[str] = []
    """The main thread's, innermost last."""
    groups: dict[str, Collectives] = {}
    """From the flight recorder, by the group's name."""
    awaits_neighbour: bool = False
    """In a pipeline's send or receive, which isn't numbered alike on all ranks."""
    blocked_in: str = ""
    """The group of its oldest collective that hasn't completed."""

    @property
    def waits(self) -> bool:
        pending = any(group.enqueued > group.completed for group in self.groups.values())
        return pending or self.awaits_neighbour or "torch/distributed" in "".join(self.stack[-1:])


class Stopped(NamedTuple):
    node: str
    account: str


def find_stopped(reports: Sequence[HangDump], nodes: Sequence[str], ranks_a_node: int) -> Stopped | None:
    """None unless the evidence points to one node."""
    if not any(report.waits for report in reports):
        return None
    counts = Counter(report.node for report in reports)
    if silent := [node for node in nodes if counts[node] < ranks_a_node]:
        return _frozen(silent[0], reports, nodes, ranks_a_node) if len(silent) == 1 else None
    # A rank whose GPU hangs still enqueues as its peers do, so what has started says more.
    behind = [_behind(reports, progress) for progress in (_started, _enqueued, _reached)]
    for stopped in (*behind, _not_waiting(reports)):
        if len({report.node for report in stopped}) == 1:
            first = stopped[0]
            where = f" at {first.stack[-1]}" if first.stack else ""
            return Stopped(
                first.node, f"Rank {first.rank} on {first.node} stopped{where}, and the rest wait."
            )
    return None


def _frozen(node: str, reports: Sequence[HangDump], nodes: Sequence[str], ranks_a_node: int) -> Stopped:
    first = list(nodes).index(node) * ranks_a_node
    absent = set(range(first, first + ranks_a_node)) - {report.rank for report in reports}
    return Stopped(node, f"Rank {min(absent, default=first)} on {node} doesn't answer, and the rest wait.")


def _started(report: HangDump, name: str) -> int:
    return report.groups[name].started


def _enqueued(report: HangDump, name: str) -> int:
    return report.groups[name].enqueued


def _reached(report: HangDump, name: str) -> int:
    """Stands in for `_started` without NCCL's timing: a rank has got as far as its oldest open collective."""
    return max(0, report.groups[name].completed) + (name == report.blocked_in)


def _behind(reports: Sequence[HangDump], progress: Callable[[HangDump, str], int]) -> list[HangDump]:
    """Return the ranks that a group waits for, and that wait in no group themselves."""
    reached: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for report in reports:
        for name in report.groups:
            reached[name][report.rank] = progress(report, name)
    behind, ahead = set(), set()
    for numbers in reached.values():
        least = min(numbers.values())
        if further := {rank for rank, number in numbers.items() if number > least}:
            ahead |= further
            behind |= numbers.keys() - further
    awaited = behind - ahead
    return [report for report in reports if report.rank in awaited and not report.awaits_neighbour]


def _not_waiting(reports: Sequence[HangDump]) -> list[HangDump]:
    return [report for report in reports if not report.waits]
