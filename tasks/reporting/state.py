"""`run.json`: the latest flow's account of a run, for `status` and the report. No decision rests on it."""

import os
import socket
import time
from contextlib import suppress
from typing import Any, Literal

import psutil
from pydantic import BaseModel, Field, computed_field, model_validator

from jobs.contract.paths import MayHoldPaths, RunFolder, StoredPath
from jobs.contract.records import Record
from tasks.reporting.facts import Facts, from_labels

RUN_FILE = "run.json"
HEARTBEAT_SECONDS = 30

RunStatus = Literal["running", "done", "failed", "cancelled"]
StageStatus = Literal["running", "done", "failed", "cancelled", "pending", "cached", "skipped"]


class StageState(BaseModel):
    status: StageStatus = "pending"
    attempts: int = 0
    jobs: list[str] = []
    seconds: float = 0
    outputs: dict[str, MayHoldPaths] = {}
    facts: Facts = {}
    step: int | None = None
    """The step of training that its results belong to."""
    interrupted: bool = False
    """Its job met a transient failure, and no flow is there to try again."""
    ledgers: list[StoredPath] = []
    """Where the stage's jobs have been entered, oldest first."""
    earlier_jobs: list[str] = []
    """Those that the run's earlier flows followed. A ledger of prepared data has other runs' jobs too."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headlines(self) -> dict[str, str]:
        """The facts' texts by label, as `--json` prints them and as earlier releases read them."""
        return {fact.label: fact.text for fact in self.facts.values()}

    @model_validator(mode="before")
    @classmethod
    def _with_facts(cls, values: Any) -> Any:
        if isinstance(values, dict) and "facts" not in values and isinstance(values.get("headlines"), dict):
            return values | {"facts": from_labels(values["headlines"])}
        return values


class Follower(BaseModel):
    """The flow that drives the run."""

    host: str = Field(default_factory=socket.gethostname)
    pid: int = Field(default_factory=os.getpid)
    seen: float = Field(default_factory=time.time)

    controller: bool = False
    """Only the scheduler can tell whether a controller lives."""

    @property
    def alive(self) -> bool:
        if self.controller:
            return False
        if self.host != socket.gethostname():
            return time.time() - self.seen < 5 * HEARTBEAT_SECONDS
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            # One that began since has only been given the same id.
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.seen + 2
        return False


class RunState(Record):
    name: str
    run_dir: RunFolder = ""
    status: RunStatus = "running"
    error: str = ""
    stages: dict[str, StageState] = {}
    report: StoredPath = ""
    settings: dict[str, MayHoldPaths] = {}
    request: StoredPath = ""
    """The path of what it was asked for."""
    follower: Follower | None = None
    runs: list[dict[str, Any]] = []
    """Of a sweep, as `compare` gives them."""
    node_hour_price: float = 0
    node_hours: float = 0
    gpu_hours: float = 0
    """What its jobs had used when its report was last written. A sweep's include its runs'."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cost(self) -> float | None:
        return round(self.node_hours * self.node_hour_price, 2) if self.node_hour_price else None

    def mark_cancelled(self) -> None:
        self.status = "cancelled"
        for stage in self.stages.values():
            if stage.status == "running":
                stage.status = "cancelled"

    def summary(self) -> dict[str, Any]:
        """What `--json` prints, and the flows return."""
        hidden = dict.fromkeys(("format", "settings", "request", "follower", "node_hour_price"), True)
        hidden |= {} if self.runs else {"runs": True}
        return self.model_dump(
            mode="json", exclude=hidden | {"stages": {"__all__": {"ledgers", "earlier_jobs", "facts"}}}
        )
