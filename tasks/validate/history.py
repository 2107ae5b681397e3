"""A run's numbered validations, and what has changed from one to the next.

    0007/plan.json       created exclusively, and so the same for every flow that joins
    0007/dcgm/ ...       each check's ledger and logs
    0007/result.json     the verdicts, and the history up to them

A finished validation is never reused, but one that is still open is joined. The history follows a node's GPUs
and not its name, since clouds reuse names.
"""

import time
from statistics import median

from pydantic import BaseModel

from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from jobs.contract.validation import Check, Health, NodeHealth, ValidationSettings, Verdict
from tasks.runtime.run import Run
from tasks.validate.checks import resources_of
from tasks.validate.node_checks import dcgm_deadline
from tasks.validate.plan import ValidationPlan, make_plan

_KEPT_BANDWIDTHS = 30
_BASELINE_NEEDS = 3
_SLOWED = 0.9
_RECENT = 5
"""Validations with other settings may have begun since the one that a restarted flow looks for."""


class _HardwareHistory(BaseModel):
    """One set of GPUs, as of the last validation that tested it."""

    verdict: Verdict = "healthy"
    check: Check | None = None
    method: str = ""
    bandwidths: list[float] = []
    slowed: bool = False
    gave_wrong_values: bool = False
    warnings: list[str] = []


class History(BaseModel):
    tracks: dict[str, _HardwareHistory] = {}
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
                track = self.tracks.setdefault(self.hardware.get(name, name), _HardwareHistory())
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
                f"{s.title(n)} is at fault: {s.reason}" for n, s in health.switches.items() if n not in known
            ]
            health.changes += [f"{name} no longer fails" for name in known if name not in health.switches]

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


def _new_verdict(track: _HardwareHistory, node: NodeHealth, settings: ValidationSettings) -> list[str]:
    if node.verdict == "healthy" and not settings.runs(track.check):
        node.warnings.append(f"it was {track.verdict} in the {track.check} check, which didn't run this time")
        return []
    changed = (node.verdict, node.check) != (track.verdict, track.check)
    track.verdict, track.check = node.verdict, node.check
    if not changed:
        return []
    return [f"is {node.verdict}: {node.reason}" if node.bad else "is healthy again"]


def _new_warnings(track: _HardwareHistory, node: NodeHealth) -> list[str]:
    new, track.warnings = (
        [warning for warning in node.warnings if warning not in track.warnings],
        list(node.warnings),
    )
    return [f"has a warning: {warning}" for warning in new]


def _slowing(track: _HardwareHistory, node: NodeHealth, method: str) -> list[str]:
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


class Conclusion(Record):
    health: Health
    history: History = History()
    cluster: str = ""
    """The name of its cluster, where that was known. Several may share a workdir."""


def open_validation(run: Run, settings: ValidationSettings) -> tuple[str, ValidationPlan]:
    """The folder and plan of the validation to carry on with: an open one that is fresh, or a new one."""
    cluster = {name: getattr(run.cluster, name) for name in type(run.cluster).model_fields}
    request = fingerprint(settings, resources_of(run), cluster)
    while True:
        folders = _folders(run)
        # A rival's folder appears a moment before its plan does, and is then still to be won.
        if folders and not any(not name.startswith(".") for name in run.files.list(folders[0])):
            del folders[0]
        forgotten: dict[str, str] = {}
        settled = False
        for folder in folders[:_RECENT]:
            if run.files.stat(f"{folder}/result.json"):
                settled = True
            elif plan := run.read(f"{folder}/plan.json", ValidationPlan):
                if plan.request == request and time.time() < plan.fresh_until:
                    return folder, plan
                forgotten |= {} if settled else plan.reopened | plan.escaped
        plan = make_plan(run, settings, forgotten)
        plan.request, plan.fresh_until = request, time.time() + _longest(settings)
        folder = next_folder(run, folders)
        if (plan := run.create(f"{folder}/plan.json", plan)).request == request:
            return folder, plan


def latest_conclusion(run: Run) -> Conclusion:
    """Return the conclusion of the cluster's newest finished validation, or an empty one."""
    found = (run.read(f"{folder}/result.json", Conclusion) for folder in _folders(run))
    own = (
        each for each in found if each and (not run.cluster_name or each.cluster in ("", run.cluster_name))
    )
    return next(own, Conclusion(health=Health()))


def _folders(run: Run) -> list[str]:
    """Return the validations' folders, newest first."""
    names = sorted(filter(str.isdecimal, run.files.list(f"{run.dir}/validate")), key=int, reverse=True)
    return [f"{run.dir}/validate/{name}" for name in names]


def next_folder(run: Run, folders: list[str]) -> str:
    return f"{run.dir}/validate/{1 + (int(folders[0].rpartition('/')[2]) if folders else 0):04d}"


def _longest(settings: ValidationSettings) -> float:
    """About the longest that a validation takes."""
    diagnosis = settings.start_within + dcgm_deadline(settings) * settings.dcgm
    return diagnosis + 3 * (settings.start_within + settings.nccl_timeout) * settings.nccl
