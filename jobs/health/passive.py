"""The faults that show in what nodes say of themselves, and in their compute tests.

A link or a port is judged against those of the other nodes with the same GPUs, since many machines have
some that are narrow or unplugged by design.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from statistics import median, median_high
from typing import Literal, NamedTuple

from jobs.contract.symptoms import symptom_of
from jobs.health.inventory import Inventory

_THROTTLES = {0x08: "hardware slowdown", 0x40: "thermal slowdown", 0x80: "power brake"}
_SOFT_THERMAL = 0x20
_LEAST_FREE_KIB = 256 * 1024
_SLOW_SHARE = 0.8
_Peers = dict[str, Inventory]


class Flaw(NamedTuple):
    node: str
    severity: Literal["faulty", "misconfigured", "warning"]
    text: str
    check: Literal["inventory", "compute"] = "inventory"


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
    for node, (port, state, rate, *_) in _rows(peers, "port", 3):
        rates[port][node] = _number(rate) if state.endswith("ACTIVE") else -1
    for port, by_node in rates.items():
        usual = median_high(by_node.values())
        for node, own in by_node.items():
            if own < 0 <= usual:
                yield Flaw(node, "faulty", f"its port {port} is down, and is up on other nodes")
            elif 0 < own < usual:
                yield Flaw(node, "faulty", f"its port {port} runs at {own:g} Gb/s, and others at {usual:g}")


def _pcie(peers: _Peers) -> Iterator[Flaw]:
    rows = [(node, row) for node, row in _rows(peers, "link", 4) if _number(row[1])]
    widths: defaultdict[str, list[float]] = defaultdict(list)
    for _, (gpu, width, *_) in rows:
        widths[gpu].append(_number(width))
    # A node alone has only its other GPUs to go by.
    everywhere = [_number(row[1]) for _, row in rows]
    usual = {gpu: median_high(own if len(own) > 1 else everywhere) for gpu, own in widths.items()}
    for node, (gpu, width, most, *_) in rows:
        if _number(width) < min(_number(most), usual[gpu]):
            yield Flaw(node, "faulty", f"GPU {gpu}'s PCIe link is x{width}, and should be x{usual[gpu]:g}")


def _nvlinks(peers: _Peers) -> Iterator[Flaw]:
    rows = _rows(peers, "nvlinks", 2)
    usual = median_high([_number(row[1]) for _, row in rows] or [0])
    for node, (gpu, active, *_) in rows:
        if _number(active) < usual:
            yield Flaw(node, "faulty", f"GPU {gpu} has {active} of {usual:g} NVLinks up")


def _throttling(peers: _Peers) -> Iterator[Flaw]:
    for node, (gpu, _, _, reasons, *_) in _rows(peers, "link", 4):
        bits = int(reasons, 16) if re.fullmatch(r"0x[0-9a-fA-F]+", reasons) else 0
        if causes := [name for bit, name in _THROTTLES.items() if bits & bit]:
            yield Flaw(node, "faulty", f"GPU {gpu} is throttled: {', '.join(causes)}")
        elif bits & _SOFT_THERMAL:
            yield Flaw(node, "warning", f"GPU {gpu} is hot enough for the driver to slow it")


def _mounts(peers: _Peers) -> Iterator[Flaw]:
    rows = [(node, state, ",".join(path)) for node, (state, *path) in _rows(peers, "mount", 2)]
    fine = {path for _, state, path in rows if state == "fine"}
    for node, state, path in rows:
        if state == "stale":
            # One that no node reaches is its server's fault, and may be none that the run uses.
            yield Flaw(node, "faulty" if path in fine else "warning", f"its mount {path} is stale")


def _disks(peers: _Peers) -> Iterator[Flaw]:
    for node, (free, used, *path) in _rows(peers, "disk", 3):
        if _number(free) < _LEAST_FREE_KIB and _number(used) >= 99:
            yield Flaw(node, "misconfigured", f"its local disk {','.join(path)} is full. Free some space")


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
            yield Flaw(node, "faulty", f"GPU {gpu} is slow: {speed} TFLOP/s, against {usual:g}", "compute")


def _crashes(peers: _Peers) -> Iterator[Flaw]:
    works_somewhere = bool(_rows(peers, "compute", 4))
    for node, row in _rows(peers, "compute_error", 1):
        symptom = symptom_of(words := ", ".join(row)[:240])
        is_own = works_somewhere and symptom and symptom.cause == "gpu_error" and "busy" not in words
        yield Flaw(node, "faulty" if is_own else "warning", f"the compute test failed: {words}", "compute")
