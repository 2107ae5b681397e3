"""Getting a piece of work done: use its records, attach to its job, or run what is unfinished."""

from dataclasses import replace
from typing import TYPE_CHECKING, Generic

from jobs.contract.errors import Mistake
from jobs.contract.records import R
from tasks.runtime.failures import error_of
from tasks.runtime.logs import last_lines
from tasks.runtime.work import Attempt, Observer, Outcome, Work

if TYPE_CHECKING:
    from tasks.runtime.run import Run

OTHER_REQUEST = "other_request"


class Execution(Generic[R]):
    def __init__(self, run: "Run", work: Work[R], verify: bool) -> None:
        self._run, self._work, self._verify = run, work, verify
        self._ledger = run.ledger(work.ledger_folder)
        self._just_finished: set[int] = set()

    def finished(self) -> dict[int, R]:
        """The records that can be used, which with `verify` are those whose outputs are still there."""
        return {
            element: record
            for element, record in self._run.recorded(self._work).items()
            if not self._verify
            or element in self._just_finished
            or all(self._run.files.stat(path) for path in record.paths())
        }

    def complete(self) -> list[R]:
        while True:
            # The ledger is read before the records. Otherwise a rival could finish the work in between,
            # and it would be submitted again.
            latest = self._ledger.latest()
            outcome = self._ledger.outcome(latest) if latest else None
            if latest and not outcome:
                self._attach(latest)
                continue
            records = self.finished()
            missing = [element for element in self._work.job.elements if element not in records]
            if not missing:
                self._run.remember(self._ledger)
                return [records[element] for element in self._work.job.elements]
            self._start(missing, latest.number + 1 if latest else 1, outcome)

    def _attach(self, attempt: Attempt) -> None:
        attempts = self._run.attempts
        if attempt.records != self._work.records_folder:
            self._refuse_if_live(attempt)
            attempts.follow(self._ledger, attempt, Observer())
            return
        if not attempts.witnessed(attempt):
            self._run.report.note(f"Attaching to job {attempt.job.id}.")
        self._run.count(self._ledger, attempt)
        outcome = attempts.follow(self._ledger, attempt, self._work.observer)
        self._just_finished |= {e for e, ending in outcome.endings.items() if ending.kind == "done"}
        self._raise_failure(attempt, outcome)

    def _raise_failure(self, attempt: Attempt, outcome: Outcome) -> None:
        if (failure := outcome.failure) is None:
            return
        if failure.kind != "fault" and not self._run.attempts.witnessed(attempt):
            # The user has started the run again since, perhaps with the mistake mended.
            self._run.report.note(f"With no flow watching, job {attempt.job.id} {failure.message}")
            return
        lines = last_lines(self._run.files, failure.log) if failure.log else []
        raise error_of(attempt, outcome, failure, [self._run.report.redact(line) for line in lines])

    def _start(self, elements: list[int], number: int, last: Outcome | None) -> None:
        run, work = self._run, self._work
        if last:
            run.attempts.back_off(self._ledger.fruitless_faults(number - 1), last.ended)
        others = [
            attempt
            for stage, ledger, attempt in run.attempts.markers.announced()
            if stage == run.report.stage and attempt.records and ledger.folder != self._ledger.folder
        ]
        lacking = [
            p for p in dict.fromkeys(p for e in elements for p in work.inputs(e)) if not run.files.stat(p)
        ]
        if self._ledger.attempt(number):
            return  # A rival is ahead, and what was seen above may be its doing.
        for other in others:
            self._refuse_if_live(other)
        run.restore(lacking)
        job = run.prepare(replace(work.job, elements=tuple(elements)), self._ledger)
        job = replace(job, elements=job.elements[: run.scheduler.room(job)])
        self._drop_stale_records(job.elements, number)
        attempt = run.attempts.start(self._ledger, job, number, work.records_folder)
        # Attaching here, not on the loop's next turn, keeps a rival from closing it unseen by this flow.
        self._attach(attempt)

    def _drop_stale_records(self, elements: tuple[int, ...], number: int) -> None:
        """A record whose outputs are gone would otherwise pass for the new attempt's."""
        stale = self._run.recorded(self._work).keys() & set(elements)
        if stale and not self._ledger.attempt(number):
            for element in stale:
                self._run.files.remove(self._work.record_path(element))

    def _refuse_if_live(self, attempt: Attempt) -> None:
        if self._run.attempts.is_live(attempt):
            raise Mistake(
                f"job {attempt.job.id} is still at work on this stage with other settings. "
                "Wait for it, or stop it with `pretrain-flows cancel`.",
                OTHER_REQUEST,
            )
