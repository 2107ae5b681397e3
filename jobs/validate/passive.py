"""The faults that show in what nodes say of themselves, and in their compute tests.

A link or a port is judged against those of the other nodes with the same GPUs, since many machines have
some that are narrow or unplugged by design. A node repeats a reading that looks wrong, and a fault counts
only if every sample shows it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from statistics import median, median_high
from typing import Literal, NamedTuple

from jobs.contract.failures import Cause
from jobs.contract.symptoms import symptom_of
from jobs.validate.inventory import Inventory

_THROTTLES = {0x08: "hardware slowdown", 0x40: "thermal slowdown", 0x80: "power brake"}
_HEAT_OR_POWER = 0x40 | 0x80
_SOFT_THERMAL = 0x20
_AWAKE = ("P0", "P1", "P2")
"""The performance states in which a GPU computes, and so keeps its PCIe link at full width."""
_LEAST_FREE_KIB = 256 * 1024
_SLOW_SHARE = 0.8
_Peers = dict[str, Inventory]


class Flaw(NamedTuple):
    node: str
    severity: Literal["faulty", "misconfigured", "warning"]
    text: str
    check: Literal["inventory", "compute"] = "inventory"
    may_pass: bool = False
    """It shows only beside other nodes, so the node couldn't know to repeat the reading."""


def flaws(inventories: _Peers) -> list[Flaw]:
    by_model: defaultdict[str, _Peers] = defaultdict(dict)
    for node, inventory in inventories.items():
        by_model[inventory.facts.get("gpu", "")][node] = inventory
    checks: list[Callable[[_Peers], Iterator[Flaw]]] = [
        _remaps, _ports, _pcie, _nvlinks, _throttling, _mounts, _disks, _answers, _speeds, _crashes,
    ]  # fmt: skip
    return list(
        dict.fromkeys(flaw for peers in by_model.values() for check in checks for flaw in check(peers))
    )


def _rows(peers: _Peers, key: str, cells: int) -> list[tuple[str, list[str]]]:
    return [
        (node, row) for node, each in peers.items() for row in each.rows.get(key, []) if len(row) >= cells
    ]


def _samples(peers: _Peers, key: str, cells: int) -> dict[tuple[str, str], list[list[str]]]:
    """Group the samples by node and by their first cell, which names a GPU or a port."""
    found = defaultdict(list)
    for node, (name, *reading) in _rows(peers, key, cells):
        found[node, name].append(reading)
    return found


def _number(text: str) -> float:
    """0 for the likes of [N/A]."""
    found = re.match(r"\d+(\.\d+)?(e[-+]?\d+)?", text)
    return float(found[0]) if found else 0


def _remaps(peers: _Peers) -> Iterator[Flaw]:
    for node, (pending, failed, *_) in _rows(peers, "remap", 2):
        if failed in ("1", "Yes"):
            yield Flaw(node, "faulty", "a GPU failed to remap a row of its memory, and must be replaced")
        elif pending in ("1", "Yes"):
            yield Flaw(node, "faulty", "a GPU has a pending row remap, and needs a reset")


def _ports(peers: _Peers) -> Iterator[Flaw]:
    rates: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for (node, port), samples in _samples(peers, "port", 3).items():
        rates[port][node] = max(
            _number(rate) if state.endswith("ACTIVE") else -1 for state, rate, *_ in samples
        )
    for port, by_node in rates.items():
        usual = median_high(by_node.values())
        for node, own in by_node.items():
            if own < 0 <= usual:
                yield Flaw(
                    node, "faulty", f"its port {port} is down, and is up on other nodes", may_pass=True
                )
            elif 0 < own < usual:
                text = f"its port {port} runs at {own:g} Gb/s, and others at {usual:g}"
                yield Flaw(node, "faulty", text, may_pass=True)


def _pcie(peers: _Peers) -> Iterator[Flaw]:
    samples, states = _samples(peers, "link", 4), _samples(peers, "pstate", 2)
    widths = {link: width for link, rows in samples.items() if (width := max(_number(r[0]) for r in rows))}
    by_slot: defaultdict[str, list[float]] = defaultdict(list)
    for (_, gpu), width in widths.items():
        by_slot[gpu].append(width)
    # A node alone has only its other GPUs to go by.
    usual = {gpu: median_high(own if len(own) > 1 else widths.values()) for gpu, own in by_slot.items()}
    for (node, gpu), width in widths.items():
        if width < min(_number(samples[node, gpu][0][1]), usual[gpu]):
            text = f"GPU {gpu}'s PCIe link is x{width:g}, and should be x{usual[gpu]:g}"
            if _saves_power([state for state, *_ in states.get((node, gpu), [])]):
                yield Flaw(node, "warning", f"{text}, though it may only be saving power")
            else:
                yield Flaw(node, "faulty", text, may_pass=True)


def _saves_power(states: list[str]) -> bool:
    return bool(states) and all(re.fullmatch(r"P\d+", state) and state not in _AWAKE for state in states)


def _nvlinks(peers: _Peers) -> Iterator[Flaw]:
    counts = {link: max(_number(r[0]) for r in rows) for link, rows in _samples(peers, "nvlinks", 2).items()}
    usual = median_high(counts.values() or [0])
    for (node, gpu), active in counts.items():
        if active < usual:
            yield Flaw(node, "faulty", f"GPU {gpu} has {active:g} of {usual:g} NVLinks up", may_pass=True)


def _throttling(peers: _Peers) -> Iterator[Flaw]:
    for (node, gpu), rows in _samples(peers, "link", 4).items():
        samples = [int(row[2], 16) if re.fullmatch(r"0x[0-9a-fA-F]+", row[2]) else 0 for row in rows]
        if all(map(_causes, samples)):
            yield Flaw(node, "faulty", f"GPU {gpu} is throttled: {_causes(samples[-1])}")
        # A hardware slowdown with no such reason also shows while the clocks change, so it means nothing.
        elif brief := [bits for bits in samples if bits & _HEAT_OR_POWER]:
            yield Flaw(node, "warning", f"GPU {gpu} was throttled for a moment: {_causes(brief[0])}")
        elif any(bits & _SOFT_THERMAL for bits in samples):
            yield Flaw(node, "warning", f"GPU {gpu} is hot enough for the driver to slow it")


def _causes(bits: int) -> str:
    return ", ".join(name for bit, name in _THROTTLES.items() if bits & bit)


def _mounts(peers: _Peers) -> Iterator[Flaw]:
    rows = [(node, state, ",".join(path)) for node, (state, *path) in _rows(peers, "mount", 2)]
    fine = {path for _, state, path in rows if state == "fine"}
    answered = {(node, path) for node, state, path in rows if state == "fine"}
    for node, state, path in (row for row in rows if (row[0], row[2]) not in answered):
        if state == "stale":
            # One that no node reaches is its server's fault.
            yield Flaw(node, "faulty" if path in fine else "warning", f"its mount {path} is stale")
        else:
            yield Flaw(node, "warning", f"its mount {path} is stale, though the run doesn't use it")


def _disks(peers: _Peers) -> Iterator[Flaw]:
    is_full: dict[tuple[str, str], bool] = {}
    for node, (free, used, *path) in _rows(peers, "disk", 3):
        disk = node, ",".join(path)
        is_full[disk] = is_full.get(disk, True) and _number(free) < _LEAST_FREE_KIB and _number(used) >= 99
    for node, folder in filter(is_full.get, is_full):
        yield Flaw(node, "misconfigured", f"its local disk {folder} is full. Free some space")


def _answers(peers: _Peers) -> Iterator[Flaw]:
    rows = _rows(peers, "compute", 4)
    [(usual, count)] = Counter(row[2] for _, row in rows).most_common(1) or [("", 0)]
    for node, (gpu, _, answer, differing, *_) in rows:
        if _number(differing):
            yield Flaw(node, "faulty", f"GPU {gpu} gave another answer in {differing} repeats", "compute")
        elif answer != usual and count > len(rows) / 2:
            yield Flaw(
                node, "faulty", f"GPU {gpu} gave a wrong answer: it differs from {count} others'", "compute"
            )


def _speeds(peers: _Peers) -> Iterator[Flaw]:
    rows = _rows(peers, "compute", 4)
    usual = median([_number(row[1]) for _, row in rows] or [0])
    for node, (gpu, speed, *_) in rows:
        if _number(speed) < _SLOW_SHARE * usual:
            text = f"GPU {gpu} is slow: {speed} TFLOP/s, against {usual:g}"
            yield Flaw(node, "faulty", text, "compute", may_pass=True)


def _crashes(peers: _Peers) -> Iterator[Flaw]:
    works_somewhere = bool(_rows(peers, "compute", 4))
    for node, row in _rows(peers, "compute_error", 1):
        symptom = symptom_of(words := ", ".join(row)[:240])
        is_own = works_somewhere and symptom and symptom.cause == Cause.GPU_ERROR and "busy" not in words
        yield Flaw(node, "faulty" if is_own else "warning", f"the compute test failed: {words}", "compute")
