"""Getting a piece of work done: use its records, attach to its job, or run what is unfinished."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Generic

from blocks.job import JobSpec
from blocks.job_logs import last_lines
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause, Failure
from jobs.contract.records import R
from tasks.runtime.context import Context, NotDone
from tasks.runtime.failures import JobFault, error_of
from tasks.runtime.handover import Successor
from tasks.runtime.ledger import Head
from tasks.runtime.packages import prepare
from tasks.runtime.run import Producer
from tasks.runtime.submission import NAME_PREFIX, place
from tasks.runtime.survey import take_survey
from tasks.runtime.work import Attempt, Observer, Outcome, Survey, Work


class ClusterExecutor:
    def submit(self, ctx: Context, work: Work[R]) -> "Handle[R]":
        """Start what is unfinished, or attach to its job, without waiting for the end."""
        return Handle(ctx, work)

    def execute(self, ctx: Context, work: Work[R]) -> list[R]:
        return self.submit(ctx, work).result()

    def survey(self, ctx: Context, job: JobSpec, folder: str, deadline: float, wait: float) -> Survey:
        return take_survey(ctx, job, folder, deadline, wait)


class LookUpExecutor:
    """For a stage that wasn't asked for: it has its records, or raises `NotDone`."""

    def execute(self, ctx: Context, work: Work[R]) -> list[R]:
        if len(found := lookup(ctx, work)) < len(work.job.elements):
            raise NotDone
        return _delivered(ctx, work, found)

    def survey(self, ctx: Context, job: JobSpec, folder: str, deadline: float, wait: float) -> Survey:
        raise NotDone


class DryExecutor:
    """Shows each job instead of submitting it, and never reaches the cluster."""

    def execute(self, ctx: Context, work: Work[R]) -> list[R]:
        job = work.job_for(work.job.elements)
        ctx.run.once(("shown", work.folder), lambda: _show(ctx, job, work.ledger_folder, work.records_folder))
        return [work.preview(element) for element in job.elements]

    def survey(self, ctx: Context, job: JobSpec, folder: str, deadline: float, wait: float) -> Survey:
        _show(ctx, job, f"{folder}/ledger", records="")
        ending = Failure.of(Cause.NOT_STARTED, "wasn't submitted in a dry run.")
        return Survey(dict.fromkeys(job.elements, ending), dict.fromkeys(job.elements, ""))


def _show(ctx: Context, job: JobSpec, ledger_folder: str, records: str) -> None:
    if not ctx.run.selected(ctx.stage):
        return
    ledger = ctx.run.ledger(ledger_folder)
    job = place(prepare(ctx, job, ledger), ledger, 1, records, token="dryrun")
    ctx.report.show(f"{ctx.stage}: job {job.name}", ctx.run.cluster.render(job))
    for name, text in job.inputs.items():
        ctx.report.show(f"{ctx.stage}: {name}", text if isinstance(text, str) else f"({len(text):,} bytes)")


def lookup(ctx: Context, work: Work[R]) -> dict[int, R]:
    """The records that can be used, by element. An intermediate's files matter only to what reads them."""
    records = ctx.run.recorded(work)
    return records if work.intermediate and ctx.stage != ctx.settings.last_stage else ctx.run.intact(records)


def _delivered(ctx: Context, work: Work[R], records: dict[int, R]) -> list[R]:
    for element, record in records.items():
        sizes = record.sizes().items()
        ctx.run.producers |= {path: Producer(ctx.stage, work, element, size) for path, size in sizes}
    return [records[element] for element in work.job.elements]


class Handle(Generic[R]):
    """Work that is under way."""

    def __init__(self, ctx: Context, work: Work[R]) -> None:
        self._ctx, self._run, self._work, self._dispatcher = ctx, ctx.run, work, ctx.run.dispatcher
        self._ledger = ctx.run.ledger(work.ledger_folder)
        self._records: dict[int, R] = {}
        self._remade: set[str] = set()
        self._ahead = len(work.job.elements)
        """How many elements are looked at for a job. Looking at all for each would be quadratic."""
        self._attempt = self._advance()

    def result(self) -> list[R]:
        """Wait for every element's record. Raises `JobFault` where another attempt is due."""
        while self._attempt:
            self._follow(self._attempt)
            self._attempt = self._advance()
        self._ctx.report.ledger(self._ledger.folder)
        return _delivered(self._ctx, self._work, self._records)

    def _advance(self) -> Attempt | None:
        """The attempt to follow, which is started if need be. None once the work is done."""
        while True:
            # The ledger is read before the records. Otherwise a rival could finish the work in between,
            # and it would be submitted again.
            head = self._ledger.head()
            if before := self._handed_over_unseen(head):
                return self._attach(before)
            if head.attempt and not head.outcome:
                return self._attach(head.attempt)
            self._records |= lookup(self._ctx, self._work.of(ahead := self._missing()[: self._ahead]))
            if not self._missing():
                return None
            elements = [element for element in ahead if element not in self._records]
            if elements and (attempt := self._start(elements, head)):
                return self._attach(attempt)

    def _handed_over_unseen(self, head: Head) -> Attempt | None:
        """The attempt before the newest, if that entered itself with no flow there to close this one."""
        if head.attempt and head.attempt.queued_as and not self._ledger.outcome(head.number - 1):
            return self._ledger.attempt(head.number - 1)
        return None

    def _missing(self) -> list[int]:
        return [element for element in self._work.job.elements if element not in self._records]

    def _attach(self, attempt: Attempt) -> Attempt:
        if attempt.records != self._work.records_folder:
            self._refuse_if_live(attempt)
        else:
            if not self._dispatcher.witnessed(attempt):
                self._ctx.report.note(f"Attaching to job {attempt.job.id}.")
            self._ctx.report.ledger(self._ledger.folder, self._tries(attempt))
        self._dispatcher.release(self._ctx.report, self._ledger, attempt)
        return attempt

    def _tries(self, attempt: Attempt) -> list[str]:
        """The ids of its job, and of those that went wrong before it."""
        ids = [attempt.job.id]
        retried = attempt.number > 1 and (last := self._ledger.outcome(attempt.number - 1)) and last.failure
        for before, outcome in reversed(self._ledger.history() if retried else []):
            if before.number < attempt.number:
                if before.records != attempt.records or not (outcome and outcome.failure):
                    break
                ids.insert(0, before.job.id)
        return ids

    def _follow(self, attempt: Attempt) -> None:
        ours = attempt.records == self._work.records_folder
        observer = self._work.observer if ours else Observer()
        successor = self._successor() if ours else None
        outcome = self._dispatcher.follow(self._ctx.report, self._ledger, attempt, observer, successor)
        if ours:
            # Not checked against their files, which a network file system may show late.
            done = [element for element in self._missing() if outcome.is_done(element)]
            self._records |= self._run.recorded(self._work.of(done))
            for element in set(done) - self._records.keys() if self._dispatcher.witnessed(attempt) else ():
                # Raises for a damaged record, which another job would only write again.
                self._run.read(self._work.record_path(element), self._work.returns)
            self._raise_failure(attempt, outcome)

    def _successor(self) -> Successor | None:
        if (job := self._work.successor) is None:
            return None
        sized = replace(job, resources=self._ctx.resources(job.resources))
        return Successor(sized, lambda: prepare(self._ctx, job, self._ledger))

    def _raise_failure(self, attempt: Attempt, outcome: Outcome) -> None:
        if (failure := outcome.failure) is None:
            return
        report = self._ctx.report
        if failure.cause is Cause.WITHDRAWN:
            self._dispatcher.raise_if_stopping()
        elif failure.kind != "fault" and not self._dispatcher.witnessed(attempt):
            # The user has started the run again since, perhaps with the error fixed.
            report.note(f"With no flow watching, job {attempt.job.id} {failure.message}")
        elif failure.kind == "mistake" and (gone := self._lacking_inputs(self._missing()) - self._remade):
            self._remade |= gone
            report.note(f"Job {attempt.job.id} failed, and its input {min(gone)} is gone or damaged.")
        else:
            lines = last_lines(self._run.files, failure.log, report.redact) if failure.log else []
            error = error_of(attempt, outcome, failure, lines)
            if isinstance(error, JobFault):
                error.used, error.pause = self._dispatcher.back_off(
                    self._ledger, attempt.number, outcome.ended
                )
            raise error

    def _start(self, elements: list[int], head: Head) -> Attempt | None:
        """None if a rival was ahead."""
        ctx, number = self._ctx, head.number + 1
        if head.outcome:
            ctx.pause(self._dispatcher.back_off(self._ledger, head.number, head.outcome.ended)[1])
        elif head.number:
            self._refuse_if_unlisted(head.number)
        others = self._others() if ctx.exclusive else []
        lacking = self._lacking_inputs(elements)
        if self._ledger.is_claimed(number):
            return None  # What was seen above may be the rival's doing.
        for other in others:
            self._refuse_if_live(other)
        self._restore(sorted(lacking))
        whole = self._work.of(elements).job
        room = self._run.scheduler.room(replace(whole, resources=ctx.resources(whole.resources)))
        job = self._away_from_culprit(self._work.job_for(elements[:room]), head.outcome)
        job = prepare(ctx, job, self._ledger)
        self._ahead = 2 * len(job.elements)
        self._drop_stale_records(job.elements, number)
        return self._dispatcher.start(ctx.report, self._ledger, job, number, self._work.records_folder)

    def _away_from_culprit(self, job: JobSpec, last: Outcome | None) -> JobSpec:
        """Exclude the last failure's culprit if another node can take its place.

        Training chooses its own nodes.
        """
        culprit = last and last.failure and last.failure.kind == "fault" and last.failure.culprit
        if culprit and not (job.training or job.pinned):
            # Listing nodes may take a permission that the job doesn't.
            with suppress(Mistake):
                fleet = {
                    n.name: n for n in self._run.nodes.list(self._ctx.resources(job.resources).partition)
                }
                gpus = fleet[culprit].gpus if culprit in fleet else math.inf
                usable = [n for n in fleet.values() if n.state in ("idle", "busy") and n.gpus >= gpus]
                if sum(node.name not in (culprit, *job.excluded) for node in usable) >= job.nodes:
                    return replace(job, excluded=(*job.excluded, culprit))
        return job

    def _others(self) -> list[Attempt]:
        """Other flows' attempts at this stage, with other settings."""
        return [
            attempt
            for stage, ledger, attempt in self._dispatcher.markers.announced()
            if stage == self._ctx.stage and attempt.records and ledger.folder != self._ledger.folder
            if not self._dispatcher.witnessed(attempt)
        ]

    def _lacking_inputs(self, elements: list[int]) -> set[str]:
        paths, made = {path for each in elements for path in self._work.inputs(each)}, self._run.producers
        # A user's own file may be empty.
        theirs = list(paths - made.keys())
        gone = set(theirs) - self._run.files.stat_many(theirs).keys() if theirs else set()
        return gone | self._run.lacking({path: made[path].size for path in paths & made.keys()})

    def _restore(self, paths: list[str]) -> None:
        """Make earlier stages' missing outputs again."""
        producers: defaultdict[int, list[Producer]] = defaultdict(list)
        for path in paths:
            if (producer := self._run.producers.get(path)) is None:
                raise Mistake(f"{path} is missing.", Cause.MISSING_INPUT)
            if not self._run.selected(producer.stage):
                advice = f"Add {producer.stage} to the stages, to make it again."
                raise Mistake(f"{path} is missing or damaged. {advice}", Cause.MISSING_INPUT)
            producers[id(producer.work)].append(producer)
        for parts in producers.values():
            work = parts[0].work.of(sorted({part.element for part in parts}))
            with self._ctx.of(parts[0].stage).running() as ctx:
                ctx.execute(replace(work, intermediate=False))

    def _drop_stale_records(self, elements: tuple[int, ...], number: int) -> None:
        """A damaged record, or one whose outputs are gone, would otherwise pass for the new attempt's."""
        stale = self._run.files.stat_many([self._work.record_path(element) for element in elements])
        if stale and not self._ledger.is_claimed(number):
            self._run.files.remove_many(list(stale))

    def _refuse_if_live(self, attempt: Attempt) -> None:
        if self._dispatcher.is_live(attempt):
            raise Mistake(
                f"job {attempt.job.id} is still at work on this stage with other settings. "
                "Wait for it, or stop it with `pretrain-flows cancel`.",
                Cause.OTHER_REQUEST,
            )

    def _refuse_if_unlisted(self, number: int) -> None:
        for job in self._run.scheduler.live_jobs(NAME_PREFIX):
            if job.folder.startswith(f"{self._ledger.folder}/{number:04d}-"):
                raise Mistake(
                    f"{self._ledger.entry_path(number)} is damaged or missing, and its job {job.id} is still "
                    "at work. Wait for it, or stop it with `pretrain-flows cancel`. Then run again.",
                    Cause.OTHER_REQUEST,
                )
