"""A run, as its stages see it: settings, a cluster, and a way to get work done there."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from pydantic import SecretStr

from blocks.cluster import Connection
from blocks.job import JobSpec, Resources
from blocks.secrets import resolve_secret
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake
from jobs.contract.records import R, Record, fingerprint
from tasks.reporting.notify import send_notification
from tasks.reporting.report import Report
from tasks.runtime.attempts import Attempts
from tasks.runtime.code import send_code
from tasks.runtime.environment import with_environment
from tasks.runtime.execution import Execution
from tasks.runtime.ledger import Ledger
from tasks.runtime.stage import NotDone, acting_as
from tasks.runtime.store import create_record, read_record
from tasks.runtime.survey import take_survey
from tasks.runtime.work import Attempt, Survey, Work
from tasks.settings import RunSettings


class Run:
    dry = False

    def __init__(
        self, settings: RunSettings, cluster: ClusterSettings, connection: Connection, report: Report
    ) -> None:
        self.settings, self.cluster, self.report = settings, cluster, report
        self.files, self.nodes, self.scheduler = connection.files, connection.nodes, connection.scheduler
        self.dir = report.state.run_dir = f"{cluster.workdir}/{settings.name}"
        self.data_dir = f"{cluster.workdir}/data"
        self.attempts = Attempts(cluster, connection, report, settings.retries)
        self.extras: set[str] = set()
        self._secrets: dict[str, SecretStr] | None = None
        self._producers: dict[str, tuple[str, Work[Any], int]] = {}

    def selected(self, stage: str) -> bool:
        return stage in self.settings.stages

    def resources(self, stage: str, wanted: Resources | None = None) -> Resources:
        """The cluster's, under what the stage `wanted`, under the run file's."""
        resources = self.cluster.overridden_by(wanted or Resources())
        return resources.overridden_by(self.settings.resources.get(stage, Resources()))  # type: ignore[call-overload]

    def execute(self, work: Work[R]) -> list[R]:
        """The work's records, in the order of its elements. Runs only those that are unfinished."""
        is_goal = self.report.stage == self.settings.stages[-1]
        execution = Execution(self, work, verify=is_goal or not work.intermediate)
        if self.report.muted:
            found = execution.finished()
            if len(found) < len(work.job.elements):
                raise NotDone
            records = [found[element] for element in work.job.elements]
        else:
            records = execution.complete()
        for element, record in zip(work.job.elements, records, strict=True):
            self._producers |= dict.fromkeys(record.paths(), (self.report.stage, work, element))
        return records

    def recorded(self, work: Work[R]) -> dict[int, R]:
        names = self.files.list(work.records_folder)
        present = (element for element in work.job.elements if f"{element}.json" in names)
        return {e: record for e in present if (record := self.read(work.record_path(e), work.returns))}

    def survey(self, job: JobSpec, folder: str, deadline: float, start_within: float) -> Survey:
        """Run the job once for this folder, and give each element's ending and log, whatever they are."""
        return take_survey(self, job, folder, deadline, start_within)

    def restore(self, paths: Sequence[str]) -> None:
        """Make earlier stages' missing outputs again."""
        elements: defaultdict[int, set[int]] = defaultdict(set)
        works = {}
        for path in paths:
            if path not in self._producers:
                raise Mistake(f"{path} is missing.", "missing_input")
            stage, work, element = self._producers[path]
            if not self.selected(stage):
                raise Mistake(
                    f"{path} is missing. Add {stage} to the stages, to make it again.", "missing_input"
                )
            works[id(work)] = stage, work
            elements[id(work)].add(element)
        for key, (stage, work) in works.items():
            part = replace(work, job=replace(work.job, elements=tuple(sorted(elements[key]))))
            with acting_as(self.report, stage):
                Execution(self, part, verify=True).complete()

    def prepare(self, job: JobSpec, ledger: Ledger) -> JobSpec:
        """Complete a stage's job with its name, resources, code, environment and secrets."""
        stage = self.report.stage
        label = re.sub(r"[^a-z0-9]+", "-", self.settings.name.lower())[:20].strip("-")
        name = "-".join(filter(None, ["pf", label, stage, fingerprint(ledger.folder)[:8]]))
        job = with_environment(self, replace(job, name=name, resources=self.resources(stage, job.resources)))
        code = send_code(self.files, self.cluster.workdir)
        return replace(job, python_path=(code, *job.python_path), secrets=self.secrets() | job.secrets)

    def secrets(self) -> dict[str, SecretStr]:
        if self._secrets is None:
            self._secrets = {
                name: resolve_secret(place) for name, place in self.settings.secrets.items() if place
            }
            for secret in self._secrets.values():
                self.report.hide(secret.get_secret_value())
        return self._secrets

    def remember(self, ledger: Ledger) -> None:
        """Note that the current stage's work is entered in this ledger."""
        if ledger.folder not in (ledgers := self.report.stage_state.ledgers):
            ledgers.append(ledger.folder)

    def count(self, ledger: Ledger, attempt: Attempt) -> None:
        """Note that the current stage follows this attempt, and those that went wrong before it."""
        self.remember(ledger)
        tries = [attempt]
        while before := ledger.attempt(tries[0].number - 1):
            outcome = ledger.outcome(before)
            if before.records != attempt.records or not (outcome and outcome.failure):
                break
            tries.insert(0, before)
        state = self.report.stage_state
        state.attempts = max(state.attempts, len(tries))
        state.jobs += [each.job.id for each in tries if each.job.id not in state.jobs]
        self.report.changed()

    def ledger(self, folder: str) -> Ledger:
        return Ledger(self.files, folder)

    def read(self, path: str, record_type: type[R]) -> R | None:
        return read_record(self.files, path, record_type)

    def write(self, path: str, record: Record) -> None:
        self.files.write(path, record.encode())

    def create(self, path: str, record: R) -> R:
        """Store the record unless a rival was first, and return the one that counts."""
        return create_record(self.files, path, record)

    def require(self, extra: str, *modules: str) -> None:
        """The jobs need an extra. On a real cluster it goes into their environment."""
        self.extras.add(extra)
        missing = [module for module in modules if find_spec(module) is None]
        if missing and self.cluster.simulated and not self.cluster.python:
            raise Mistake(
                f'{missing[0]} is not installed. In the project\'s folder, run: pip install ".[{extra}]"'
            )

    def outputs(self, **values: Any) -> None:
        self.report.stage_state.outputs.update(values)

    def notify(self, subject: str, body: str) -> bool:
        """Returns whether a notification was sent."""
        wanted = bool(self.settings.notify) and not self.dry
        return wanted and send_notification(self.settings.notify, subject, body, self.report)

    def pause(self, seconds: float) -> None:
        self.attempts.pause(seconds)
