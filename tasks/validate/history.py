"""What earlier validations knew, and what is new. It follows GPUs, since clouds reuse a node's name."""

from statistics import median

from pydantic import BaseModel

from jobs.contract.validation import Check, Health, NodeHealth, ValidationSettings, Verdict

_KEPT_BANDWIDTHS = 30
_BASELINE_NEEDS = 3
_SLOWED = 0.9


class _Track(BaseModel):
    """One set of GPUs, as of the last validation that tested it."""

    verdict: Verdict = "healthy"
    check: Check | None = None
    method: str = ""
    bandwidths: list[float] = []
    slowed: bool = False
    gave_wrong_values: bool = False
    warnings: list[str] = []


class History(BaseModel):
    tracks: dict[str, _Track] = {}
    """By hardware, or by name for nodes without GPUs."""
    hardware: dict[str, str] = {}
    """What each name last stood for."""
    untested: dict[str, int] = {}
    """In how many validations in a row, by name."""
    failed: bool = False
    """The last validation ended in an error."""
    bad_switches: list[str] = []
    unsent: list[str] = []
    """Changes whose notification didn't get through."""

    def enter(self, health: Health, settings: ValidationSettings) -> None:
        """Take in a validation, and add its `changes` and its nodes' warnings to it."""
        corrupt = {node for pair in health.pairs if pair.result == "wrong" for node in pair.nodes}
        for name, node in health.nodes.items():
            news = self._follow_hardware(name, node) + self._count_untested(
                name, node, settings.untested_nights
            )
            if node.verdict == "untested":
                self._recall_fault(name, node)
            else:
                track = self.tracks.setdefault(self.hardware.get(name, name), _Track())
                news += _new_verdict(track, node, settings) + _new_warnings(track, node)
                news += _slowing(track, node, health.method)
                if track.gave_wrong_values and not node.bad:
                    node.warnings.append("its GPUs gave wrong values in an earlier validation")
                track.gave_wrong_values |= node.bad and name in corrupt
            health.changes += [f"{name} {item}" for item in news]
        health.changes += [f"{name} was drained" for name in health.drained]
        health.changes += [f"{name} was returned to service" for name in health.resumed]
        self._follow_switches(health, settings)
        if self.failed and health.status != "error":
            health.changes.append("Validation works again")
        self.failed = health.status == "error"

    def _follow_switches(self, health: Health, settings: ValidationSettings) -> None:
        if settings.nccl and health.status != "error":
            known, self.bad_switches = self.bad_switches, list(health.switches)
            health.changes += [
                f"Switch {n} is at fault: {s.reason}" for n, s in health.switches.items() if n not in known
            ]
            health.changes += [
                f"Switch {name} no longer fails" for name in known if name not in health.switches
            ]

    def _follow_hardware(self, name: str, node: NodeHealth) -> list[str]:
        if not node.hardware:
            return []
        before, self.hardware[name] = self.hardware.get(name), node.hardware
        return ["has other GPUs than before"] if before not in (None, node.hardware) else []

    def _recall_fault(self, name: str, node: NodeHealth) -> None:
        """Being busy doesn't clear a node."""
        track = self.tracks.get(self.hardware.get(name, name))
        if track and track.verdict != "healthy" and not node.suspect:
            node.suspect, node.reason = True, f"{node.reason}, and it was {track.verdict} when last tested"

    def _count_untested(self, name: str, node: NodeHealth, nights: int) -> list[str]:
        count = self.untested.pop(name, 0) + 1
        if node.verdict != "untested":
            return []
        self.untested[name] = count
        return [f"has gone untested {count} times in a row: {node.reason}"] if count % nights == 0 else []


def _new_verdict(track: _Track, node: NodeHealth, settings: ValidationSettings) -> list[str]:
    if node.verdict == "healthy" and not settings.runs(track.check):
        node.warnings.append(f"it was {track.verdict} in the {track.check} check, which didn't run this time")
        return []
    changed = (node.verdict, node.check) != (track.verdict, track.check)
    track.verdict, track.check = node.verdict, node.check
    if not changed:
        return []
    return [f"is {node.verdict}: {node.reason}" if node.bad else "is healthy again"]


def _new_warnings(track: _Track, node: NodeHealth) -> list[str]:
    new, track.warnings = (
        [warning for warning in node.warnings if warning not in track.warnings],
        list(node.warnings),
    )
    return [f"has a warning: {warning}" for warning in new]


def _slowing(track: _Track, node: NodeHealth, method: str) -> list[str]:
    if not method or node.bandwidth is None or node.bad:
        return []
    if method != track.method:
        track.method, track.bandwidths = method, []
    usual = median(track.bandwidths) if len(track.bandwidths) >= _BASELINE_NEEDS else 0
    known, track.slowed = track.slowed, node.bandwidth < _SLOWED * usual
    if not track.slowed:
        # Slow nights stay out of the baseline, or they would become the norm.
        track.bandwidths = [*track.bandwidths, node.bandwidth][-_KEPT_BANDWIDTHS:]
        return []
    warning = f"has slowed to {node.bandwidth:.4g} GB/s, from its usual {usual:.4g}"
    node.warnings.append(f"it {warning}")
    return [] if known else [warning]
