"""A run that shows each job instead of submitting it, on a cluster that it never reaches."""

from typing import Any, cast

from pydantic import SecretStr

from blocks.cluster import Connection, FileInfo, Node
from blocks.job import JobSpec
from blocks.settings import ClusterSettings
from jobs.contract.records import R
from tasks.reporting.report import Report
from tasks.runtime.run import Run
from tasks.runtime.submission import place
from tasks.runtime.work import Ending, Survey, Work
from tasks.settings import RunSettings


class _EmptyDisk:
    def stat(self, path: str) -> FileInfo | None:
        return None

    def list(self, folder: str) -> dict[str, FileInfo]:
        return {}

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        return None

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        return None

    def create(self, path: str, content: bytes) -> bool:
        return True

    def remove(self, path: str) -> None:
        return None

    def free_bytes(self, path: str) -> int:
        return 1 << 62


class _NoNodes:
    def list(self, partition: str = "") -> list[Node]:
        return []


class DryRun(Run):
    dry = True

    def __init__(self, settings: RunSettings, cluster: ClusterSettings, report: Report) -> None:
        super().__init__(
            settings, cluster, Connection(cast(Any, None), _EmptyDisk(), cast(Any, _NoNodes())), report
        )
        self._shown: set[str] = set()

    def execute(self, work: Work[R]) -> list[R]:
        self._show(work.job, work.ledger_folder, work.records_folder)
        return [work.preview(element) for element in work.job.elements]

    def survey(self, job: JobSpec, folder: str, deadline: float, start_within: float) -> Survey:
        self._show(job, f"{folder}/ledger", records="")
        ending = Ending(kind="fault", cause="not_started", message="wasn't submitted in a dry run.")
        return Survey(dict.fromkeys(job.elements, ending), dict.fromkeys(job.elements, ""))

    def secrets(self) -> dict[str, SecretStr]:
        return dict.fromkeys(self.settings.secrets, SecretStr("<secret>"))

    def pause(self, seconds: float) -> None:
        return None

    def _show(self, job: JobSpec, ledger_folder: str, records: str) -> None:
        if self.report.muted or (records or ledger_folder) in self._shown:
            return
        self._shown.add(records or ledger_folder)
        ledger = self.ledger(ledger_folder)
        job = place(self.prepare(job, ledger), ledger, 1, records, token="dryrun")
        self.report.show(f"{self.report.stage}: job {job.name}", self.cluster.render(job))
        for name, text in job.inputs.items():
            self.report.show(f"{self.report.stage}: {name}", text)
