"""The cluster's nodes, by sinfo and scontrol."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from blocks.cluster import RESERVED, Node
from blocks.slurm.commands import Commands, words_of
from blocks.slurm.parse import expand, fold
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.suggest import did_you_mean

_RESERVATION = "pretrain-flows-"
_DELETE_TRIES = 30
_SYMBOLS = "*~#!%$@^-+"
_UNDER_REPAIR = re.compile(
    # HyperPod's reasons, and then those of ParallelCluster's clustermgtd.
    r"Action: ?(Replace|Reboot)|Static node maintenance|Scheduler health check failed"
    r"|Node failing \w+_check|\(Code:\w+\)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class NodeRow:
    """A node in one of its partitions."""

    name: str
    partition: str
    is_default: bool
    slurm_state: str
    gpus: int
    most_nodes: str
    longest: str
    reason: str

    @property
    def state(self) -> Literal["idle", "busy", "drained", "down"]:
        plain = self.slurm_state.rstrip(_SYMBOLS)
        if plain.startswith(("drain", "fail", "maint")):
            return "drained"
        if plain in ("down", "unknown", "inval", "future", "error") or "*" in self.slurm_state:
            return "down"
        return "idle" if plain in ("idle", "planned", "powered_down") else "busy"

    @property
    def is_out(self) -> bool:
        return self.state in ("drained", "down")

    @property
    def is_out_for_good(self) -> bool:
        """Someone took it out. One that is rebooting, silent or under repair may come back by itself."""
        coming_back = set(self.slurm_state) & set("*~#!%$@^") or self.slurm_state.startswith("maint")
        return self.is_out and not (coming_back or _UNDER_REPAIR.search(self.reason))


def node_rows(commands: Commands) -> list[NodeRow]:
    lines = commands.rows("sinfo", "--all", "--Node", "--noheader", "--format=%N|%P|%T|%G|%s|%l|%E")
    return [
        NodeRow(
            name,
            partition.rstrip("*"),
            partition.endswith("*"),
            state,
            count_gpus(gres),
            size.rpartition("-")[2],
            longest,
            "" if reason == ["none"] else "|".join(reason),
        )
        for name, partition, state, gres, size, longest, *reason in lines
    ]


def count_gpus(gres: str) -> int:
    """Count the GPUs in a list such as `gpu:a100:4(S:0),gpu:v100:2,shard:8`."""
    entries = re.sub(r"\(.*?\)", "", gres).split(",")
    return sum(int(match[1]) for entry in entries if (match := re.fullmatch(r"gpu(?::.+)?:(\d+)", entry)))


def in_partition(rows: list[NodeRow], partition: str) -> list[NodeRow]:
    """Each node once. `partition` may be a list with commas, or empty for the default."""
    wanted = partition.split(",")
    return list({r.name: r for r in rows if (r.partition in wanted if partition else r.is_default)}.values())


def reservation_name(nodes: Sequence[str]) -> str:
    return _RESERVATION + fingerprint(sorted(nodes))


class SlurmNodes:
    def __init__(self, commands: Commands, partition: str) -> None:
        self._commands, self._partition = commands, partition

    def list(self, partition: str = "") -> list[Node]:
        partition, rows = partition or self._partition, node_rows(self._commands)
        if found := in_partition(rows, partition):
            reserved = {node for nodes in self._reservations().values() for node in nodes}
            return [
                Node(row.name, "drained", row.gpus, RESERVED)
                if row.name in reserved and not row.is_out
                else Node(row.name, row.state, row.gpus, row.reason)
                for row in found
            ]
        names = sorted({row.partition for row in rows})
        what = (
            f'Slurm has no nodes in a partition "{partition}".'
            if partition
            else "Slurm has no default partition."
        )
        hint = did_you_mean(partition, names)
        raise Mistake(f"{what}{hint} Set `partition` to one of: {', '.join(names)}.", Cause.PARTITION)

    def drain(self, name: str, reason: str) -> None:
        # Slurm refuses to drain without a reason.
        self._update("drain", name, f"Reason={' '.join(reason.split()) or 'pretrain-flows'}")

    def resume(self, name: str) -> None:
        self._update("resume", name)

    def reserve(self, names: Sequence[str]) -> None:
        """It lasts until it is removed, so a flow that dies leaves no sick node open."""
        user = self._commands.shell.run("id", "-un").output.strip()
        keys = (f"ReservationName={reservation_name(names)}", f"Nodes={fold(names)}", f"Users={user}")
        # FLEX and OVERLAP let its jobs take partners from outside, also from the user's own reservation.
        lasting = ("StartTime=now", "Duration=infinite", "Flags=FLEX,OVERLAP,IGNORE_JOBS")
        result = self._commands.attempt("scontrol", "create", "reservation", *keys, *lasting)
        if result.code and reservation_name(names) not in self._reservations():
            raise Mistake(
                f"Slurm wouldn't reserve {fold(names)}: {words_of(result)}. That takes an operator's rights."
            )
        for name in names:
            self.resume(name)

    def unreserve(self, names: Sequence[str]) -> None:
        for reservation, nodes in self._reservations().items():
            if not set(nodes).isdisjoint(names):
                # An earlier flow's may hold more, which mustn't be let in untested.
                for other in set(nodes) - set(names):
                    self.drain(other, RESERVED)
                self._delete(reservation)

    def switches(self) -> dict[str, str]:
        return self._topology("SwitchName", "BlockName")

    def domains(self) -> dict[str, str]:
        return self._topology("BlockName")

    def _topology(self, *keys: str) -> dict[str, str]:
        """The lowest switch or block of each node, under the first of these keys that its line has."""
        lines = self._commands.attempt("scontrol", "show", "topology").output.splitlines()
        entries = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
        return {
            node: name
            for entry in entries
            if (name := next(filter(None, map(entry.get, keys)), "")) and entry.get("Level", "0") == "0"
            for node in expand(entry.get("Nodes", ""))
        }

    def _reservations(self) -> dict[str, tuple[str, ...]]:
        """The nodes of each one of ours."""
        text = self._commands.attempt("scontrol", "--oneliner", "show", "reservation").output
        found = re.findall(rf"^ReservationName=({_RESERVATION}\w+) .*? Nodes=(\S*)", text, re.MULTILINE)
        return {name: expand(nodes) for name, nodes in found}

    def _delete(self, reservation: str) -> None:
        """Slurm refuses while a job in it is still winding up."""
        for _ in range(_DELETE_TRIES):
            result = self._commands.attempt("scontrol", "delete", f"ReservationName={reservation}")
            if not result.code or reservation not in self._reservations():
                return
            time.sleep(1)
        raise Mistake(f"Slurm wouldn't delete the reservation {reservation}: {words_of(result)}.")

    def _update(self, action: str, name: str, *more: str) -> None:
        result = self._commands.attempt("scontrol", "update", f"NodeName={name}", f"State={action}", *more)
        in_service = action == "resume" and "Invalid node state" in result.errors
        if result.code and not in_service:
            raise Mistake(
                f"Slurm wouldn't {action} {name}: {words_of(result)}. That takes an operator's rights."
            )
