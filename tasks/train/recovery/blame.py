"""Whose failure it is: a node's or the job's. Pure, and read from the ledger alone, so that all flows agree.

A node that the evidence names is a suspect. Where none is named, the spares stand in for other nodes each
time, and the nodes that were in every failed job remain.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from jobs.contract.failures import Cause, Failure
from tasks.runtime.work import Outcome
from tasks.validate.plan import fold

_SUSPECTED_SECONDS = 24 * 3600
"""Twice as long each time that the same node is named again."""
_ALIKE_TO_BE_THE_JOBS = 3
_ALLOW_SKIPS = "With train.max_skips, a run skips such batches by itself."


class Suspect(NamedTuple):
    reason: str
    strikes: int
    until: float


def verdict(failure: Failure, progressed: bool, earlier: Sequence[Outcome]) -> Failure:
    """The failure as a transient one if another try can tell more, and else as the job's own."""
    if not failure.cause.may_be_the_jobs or (failure.kind == "mistake" and not failure.unexplained):
        return failure
    fruitless = [] if progressed else _fruitless(earlier)
    alike = [
        each
        for each in _since_the_last_stop(earlier)
        if _signature(each) == _signature(failure)
        and (each.step == failure.step or (failure.unexplained and each in fruitless))
    ]
    named = {each.culprit for each in [*alike, failure]} - {""}
    if failure.unexplained:
        # A bug may word each failure differently.
        unknown = [each for each in fruitless if each.unexplained]
        if alike or len(unknown) + 1 >= _ALIKE_TO_BE_THE_JOBS:
            return _as_the_jobs(failure, alike + [each for each in unknown if each not in alike])
    elif len(alike) + 1 >= _ALIKE_TO_BE_THE_JOBS and len(named) > 1:
        return _as_the_jobs(failure, alike)
    return replace(failure, kind="fault", findings=_ruled_out([*fruitless, failure]))


def _as_the_jobs(failure: Failure, before: Sequence[Failure]) -> Failure:
    """`before` are the failures that it repeats."""
    named = sorted({each.culprit for each in [*before, failure]} - {""})
    moved = len(named) > 1 or any(set(each.nodes) != set(failure.nodes) for each in before)
    findings = (
        f"It failed {len(before) + 1} times, on other nodes too, so no node is to blame."
        if moved
        else "It failed again on the same nodes, as there was no spare to try."
    )
    return replace(failure, kind="mistake", culprit="", cleared=tuple(named), findings=findings)


def suspects(outcomes: Sequence[Outcome], now: float) -> dict[str, Suspect]:
    """The nodes to keep off while there are spares, the likeliest first."""
    found: dict[str, Suspect] = {}
    for outcome in outcomes:
        failure = outcome.failure
        if outcome.progressed and (failure is None or failure.cause.is_blameless):
            trained = {node for ending in outcome.endings.values() for node in ending.nodes}
            found = {node: suspect for node, suspect in found.items() if node not in trained}
        # An unknown error that came again without its node is no fault of that node's.
        recurred = bool(failure and failure.unexplained)
        restarts = [each for each in outcome.restarts if not (each.unexplained and recurred)]
        for each in [*restarts, *filter(None, [failure])]:
            found = {node: suspect for node, suspect in found.items() if node not in each.cleared}
            if each.kind == "fault" and each.culprit and not each.cause.is_blameless:
                strikes = 1 + (found[each.culprit].strikes if each.culprit in found else 0)
                reason = each.message.partition("\n")[0].removeprefix("failed: ")
                until = outcome.ended + _SUSPECTED_SECONDS * 2 ** min(strikes - 1, 5)
                found[each.culprit] = Suspect(reason, strikes, until)
    current = sorted(found.items(), key=lambda each: -each[1].until)
    return {node: suspect for node, suspect in current if suspect.until > now}


def in_every_failure(
    outcomes: Sequence[Outcome], explained: Collection[str], now: float
) -> tuple[list[str], int]:
    """The nodes that the last failures with no culprit have in common, and how many failures those are.

    `explained` are nodes that have been found bad, which accounts for any failure that they were in.
    """
    common: list[str] = []
    count, last = 0, 0.0
    for outcome in outcomes:
        if (failure := outcome.failure) is None or failure.kind == "cancelled":
            continue
        if failure.kind == "mistake" or failure.skips_under:
            common, count = [], 0
        elif _is_blind(failure) and not any(node in explained for node in failure.nodes):
            present = set(failure.nodes)
            remaining = [node for node in common if node in present]
            common, count = (remaining, count + 1) if remaining else (list(failure.nodes), 1)
            last = outcome.ended
    return (common, count) if now < last + _SUSPECTED_SECONDS else ([], 0)


def to_avoid(
    named: Sequence[str], switches: Sequence[Sequence[str]], common: Sequence[str], spares: int, idle: int
) -> list[str]:
    """A named node is worth a wait in the queue for any of the `spares`. The others get only `idle` ones."""
    avoided = list(named[: max(0, spares)])
    for behind in switches:
        # One node behind a bad switch slows the job as much as all of them.
        if len(wider := list(dict.fromkeys([*avoided, *behind]))) <= spares:
            avoided = wider
    room = max(0, min(spares, idle) - len(avoided))
    return avoided + [node for node in reversed(common) if node not in avoided][:room]


def _is_blind(failure: Failure) -> bool:
    return not failure.culprit and bool(failure.nodes) and failure.cause.may_be_the_jobs


def _since_the_last_stop(outcomes: Sequence[Outcome]) -> list[Failure]:
    """Whoever starts a run again may have fixed what stopped it."""
    failures: list[Failure] = []
    for outcome in reversed(outcomes):
        if not outcome.failure or outcome.failure.kind != "fault" or outcome.final:
            break
        failures.append(outcome.failure)
    return failures[::-1]


def _fruitless(outcomes: Sequence[Outcome]) -> list[Failure]:
    """The failures since the last new checkpoint."""
    start = max((place for place, outcome in enumerate(outcomes) if outcome.progressed), default=0)
    return [each for each in _since_the_last_stop(outcomes[start:]) if not each.cause.is_blameless]


def _signature(failure: Failure) -> tuple[Cause, str]:
    """What stays the same when a failure recurs on another node."""
    words = failure.message.partition("\n")[0]
    for node in filter(None, (failure.culprit, failure.seen_on)):
        words = words.replace(node, "")
    return failure.cause, re.sub(r"\w*\d\w*", "#", words)


def _ruled_out(failures: Sequence[Failure]) -> str:
    if len(blind := [each for each in failures if _is_blind(each)]) < 2:
        return ""
    counts = Counter(node for failure in blind for node in failure.nodes)
    common = [node for node, count in counts.items() if count == len(blind)]
    if not common:
        return f"Every single node is ruled out, since none was in all {len(blind)} failed jobs."
    absent = fold([node for node, count in counts.items() if count < len(blind)])
    ruled_out = (
        f"Ruled out, as it also failed without them: {absent}." if absent else "There was no spare to try."
    )
    return f"Nothing points to one node. {ruled_out} In all {len(blind)} failed jobs: {fold(common)}."


def bad_step_verdict(failure: Failure, earlier: Sequence[Outcome], identity: str, max_skips: int) -> Failure:
    """Run the step again on other nodes. If it is bad there too, skip its batches or stop."""
    same = [e for e in _since_the_last_stop(earlier) if e.cause.is_bad_step and e.step == failure.step]
    # GPUs round differently each time, so a run that diverges needn't do so at the same step.
    near = [each for each in _fruitless(earlier) if each.cause.is_bad_step and not each.skips_under]
    if not same and len(near) + 1 < _ALIKE_TO_BE_THE_JOBS:
        what, _, advice = failure.message.partition("\n")
        return replace(failure, kind="fault", message=what, findings=advice)
    judged = _as_the_jobs(failure, same or near)
    if not failure.batches:
        return judged
    if sum(bool(each.failure and each.failure.skips_under == identity) for each in earlier) >= max_skips:
        allowed = f"The {max_skips} of train.max_skips are used up." if max_skips else _ALLOW_SKIPS
        return replace(judged, findings=f"{judged.findings} {allowed}")
    what = (
        "its batch is"
        if failure.batches == 1
        else f"{failure.batches} batches from step {failure.step} on are"
    )
    message = f"{failure.message.splitlines()[0]} It recurred, so {what} skipped."
    return replace(judged, kind="fault", message=message, skips_under=identity)


def skips_in(outcomes: Sequence[Outcome], identity: str) -> Counter[int]:
    """Return, by step, the batches that bad steps have led the run to skip."""
    skips: Counter[int] = Counter()
    for failure in (outcome.failure for outcome in outcomes):
        if failure and failure.skips_under == identity:
            skips[failure.step] += failure.batches
    return skips


def failures_in(outcomes: Sequence[Outcome]) -> int:
    """How often a failure has sent training back to a checkpoint."""
    failures = [each for outcome in outcomes for each in outcome.restarts if not each.step]
    failures += filter(None, (outcome.failure for outcome in outcomes))
    return sum(each.kind == "fault" and not each.cause.is_blameless for each in failures)
