"""Who trains in the next round, and from which snapshot. Pure, so that any agent decides the same."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from jobs.contract.failures import Cause, Failure, find_echoes
from jobs.contract.hangs import Stopped
from jobs.contract.rounds import InPlace, Part, Participant, Report, Restart, Round
from jobs.contract.symptoms import DISK_IS_FULL

_MOST_FRUITLESS = 2


@dataclass(frozen=True)
class Findings:
    """All that is known once a round has ended."""

    noticed: float
    participants: Sequence[Participant]
    """Those that aren't lost, in order."""
    reports: Mapping[str, Report]
    lost: Mapping[str, Cause] = field(default_factory=dict)
    """By participant, the cause."""
    flaws: Mapping[str, str] = field(default_factory=dict)
    """By participant, what its checks found."""
    stopped: Stopped | None = None
    """In a hang, the node that the others wait for."""


def first_round(settings: InPlace, participants: Sequence[Participant], port: int, now: float) -> Round:
    size = max(each for each in settings.files if each <= len(participants))
    members = _even_in_domains(participants, size, settings.domains)
    return Round(began=now, members=members, port=port, spares=len(participants) - size)


def _even_in_domains(
    participants: Sequence[Participant], size: int, domains: Mapping[str, str]
) -> list[Participant]:
    """Leave the spares in the fullest NVLink domains, and give each domain's members ranks in a row."""
    by_domain: defaultdict[str, list[Participant]] = defaultdict(list)
    for participant in participants:
        by_domain[domains.get(participant.node, "")].append(participant)
    for _ in participants[size:]:
        max(by_domain.values(), key=lambda members: (len(members), members[-1].id if members else "")).pop()
    return [participant for members in by_domain.values() for participant in members]


def next_round(settings: InPlace, last: Round, found: Findings, now: float) -> Round:
    """Decide the next round. A round with no members ends the job."""
    following = Round(number=last.number + 1, began=now)
    if found.reports.get(last.members[0].id, Report()).finished:
        return following
    failure = _first_cause(last, found)
    following.barred, following.suspects = _blame(last, found, failure)
    following.after = Restart(failure=failure, noticed=found.noticed, excluded=_excluded(last, found))
    usable = [participant for participant in found.participants if participant.id not in following.barred]
    members = _choose_members(settings, last.members, usable, following.suspects)
    snapshot, holders = _newest_whole(found, len(last.members) * settings.workers)
    _count_progress(last, following, found, snapshot)
    if members and _is_worth_a_restart(last, following, found, len(members)):
        following.members, following.spares = members, len(usable) - len(members)
        following.port = found.reports[members[0].id].free_port
        training = {participant.id for participant in members}
        following.after.replaced = [
            participant.node for participant in last.members if participant.id not in training
        ]
        if len(members) == len(last.members):
            following.snapshot, following.holders = snapshot, holders
        following.stragglers = last.stragglers + [now] * (failure.cause == Cause.STRAGGLER)
        following.from_disk = last.from_disk + (not following.snapshot and failure.cause != Cause.GROWN)
    return following


def _count_progress(last: Round, following: Round, found: Findings, snapshot: Part | None) -> None:
    saved = max((report.saved for report in found.reports.values()), default=0)
    following.kept = max(last.kept, saved, snapshot.step if snapshot else 0)
    following.fruitless = 0 if following.kept > last.kept else last.fruitless + 1
    # Snapshots alone would let a job whose saves all fail go on until its time limit took everything.
    began_save = any(report.began_save for report in found.reports.values())
    following.failed_saves = 0 if saved else last.failed_saves + began_save


def _first_cause(last: Round, found: Findings) -> Failure:
    for participant in last.members:
        if found.reports.get(participant.id, Report()).leaving:
            return Failure.of(Cause.PREEMPTED, f"{participant.node} was told to stop.")
        if (cause := found.lost.get(participant.id)) == Cause.DISK_FULL:
            # It has taken the reports since, so the disk may have room for another try.
            return Failure(kind="fault", cause=Cause.DISK_FULL, message=DISK_IS_FULL)
        if cause:
            is_named = found.stopped and found.stopped.node == participant.node
            account = (
                found.stopped.account if found.stopped and is_named else f"{participant.node} doesn't answer."
            )
            return Failure(kind="fault", cause=cause, message=account, culprit=participant.node)
    failures = [failure for report in found.reports.values() for failure in report.failures]
    first = _first_reported(failures)
    if first.cause == Cause.HANG and found.stopped:
        return replace(first, culprit=found.stopped.node, message=found.stopped.account, seen_on="")
    return first


def _first_reported(failures: Sequence[Failure]) -> Failure:
    """The earliest specific failure comes first, and what another failure set off comes last."""
    causes = [each for each, is_echo in zip(failures, find_echoes(failures), strict=True) if not is_echo]
    if causes:
        return min(causes, key=lambda each: (each.is_transient and not each.culprit, each.seen_at))
    unsaid = Failure(kind="fault", cause=Cause.ERROR, message="Its workers ended before training did.")
    return min(failures, key=lambda each: each.seen_at, default=unsaid)


def _blame(last: Round, found: Findings, failure: Failure) -> tuple[list[str], list[str]]:
    """The participants that are barred, and the suspects. A node that is named twice is barred."""
    leaving = [name for name, report in found.reports.items() if report.leaving]
    barred, suspects = {*last.barred, *found.flaws, *leaving}, set(last.suspects)
    for participant in last.members:
        if participant.node == failure.culprit:
            (barred if failure.cause.blames_node or participant.id in suspects else suspects).add(
                participant.id
            )
    return sorted(barred), sorted(suspects)


def _excluded(last: Round, found: Findings) -> dict[str, str]:
    silent = {name for name, cause in found.lost.items() if cause in (Cause.NODE_FAILED, Cause.HANG)}
    lost = {
        participant.node: "it stopped answering" for participant in last.members if participant.id in silent
    }
    return lost | {
        participant.node: found.flaws[participant.id]
        for participant in found.participants
        if participant.id in found.flaws
    }


def _choose_members(
    settings: InPlace, before: list[Participant], usable: list[Participant], suspects: list[str]
) -> list[Participant]:
    """Choose as many as may train.

    Those that go on keep their ranks, for which their kernels were compiled.
    """
    size = max((each for each in settings.files if each <= len(usable)), default=0)
    ranks = {participant.id: rank for rank, participant in enumerate(before)}
    # The spare that has stood by longest is warm, and a node that has just come may still be starting.
    ranked = sorted(
        usable,
        key=lambda participant: (
            participant.id in suspects,
            participant.id not in ranks,
            participant.first_round,
        ),
    )
    seated = {ranks[each.id]: each for each in ranked[:size] if ranks.get(each.id, size) < size}
    taken = {each.id for each in seated.values()}
    others = [each for each in ranked if each.id not in taken]
    # A spare from the same NVLink domain keeps the rank's neighbours on NVLink.
    for rank, gone in enumerate(before[:size]):
        if rank not in seated and (domain := settings.domains.get(gone.node)):
            near = (each for each in others if settings.domains.get(each.node) == domain)
            if spare := next((each for each in near if each.id not in suspects), None):
                seated[rank] = spare
                others.remove(spare)
    rest = iter(others)
    return [seated.get(rank) or next(rest) for rank in range(size)]


def _newest_whole(found: Findings, ranks: int) -> tuple[Part | None, list[Participant]]:
    holders: defaultdict[tuple[int, int], dict[int, Participant]] = defaultdict(dict)
    for participant in found.participants:
        report = found.reports[participant.id]
        for part in [] if report.leaving or participant.id in found.flaws else report.parts:
            holders[part.round, part.step].setdefault(part.rank, participant)
    whole = [taken for taken, by_rank in holders.items() if by_rank.keys() == set(range(ranks))]
    if not whole:
        return None, []
    number, step = max(whole)
    return Part(round=number, step=step, rank=0), [holders[number, step][rank] for rank in range(ranks)]


def _is_worth_a_restart(last: Round, following: Round, found: Findings, size: int) -> bool:
    """Whether to restart in place. If not, the flow decides, which has other nodes and the run's history."""
    assert following.after
    failure = following.after.failure
    if failure.cause == Cause.GROWN:
        return size > len(last.members)
    has_stepped = bool(last.number) or any(report.step for report in found.reports.values())
    if failure.cause == Cause.DISK_FULL:
        return has_stepped and _may_have_room_again(last, found)
    if failure.cause.needs_new_job or not (failure.is_transient or failure.unexplained):
        return False
    if any(
        participant.id in found.lost or participant.id in following.barred for participant in last.members
    ):
        # Each such restart uses a node up, so they can't go on for ever.
        return not failure.unexplained
    recurs = failure.unexplained and following.fruitless and last.after and last.after.failure.unexplained
    is_slow_start = failure.cause == Cause.HANG and not any(report.step for report in found.reports.values())
    is_hopeless = recurs or is_slow_start or failure.cause == Cause.PREEMPTED
    return bool(
        has_stepped
        and not is_hopeless
        and max(following.fruitless, following.failed_saves) <= _MOST_FRUITLESS
    )


def _may_have_room_again(last: Round, found: Findings) -> bool:
    """The disk has taken the agents' reports. Only a save shows whether it has room for more than those."""
    was_full_before = last.after is not None and last.after.failure.cause == Cause.DISK_FULL
    return not was_full_before or any(report.saved for report in found.reports.values())
