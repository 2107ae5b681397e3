"""`run.json`: the latest flow's account of a run, for `status` and the report. No decision rests on it."""

import os
import socket
import time
from typing import Any, Literal

import psutil
from pydantic import BaseModel, Field

from jobs.contract.records import Record

RUN_FILE = "run.json"
HEARTBEAT_SECONDS = 60

RunStatus = Literal["running", "done", "failed", "cancelled"]
StageStatus = Literal["running", "done", "failed", "cancelled", "pending", "cached", "skipped"]


class StageState(BaseModel):
    status: StageStatus = "pending"
    attempts: int = 0
    jobs: list[str] = []
    seconds: float = 0
    outputs: dict[str, Any] = {}
    headlines: dict[str, str] = {}
    ledgers: list[str] = []
    """Where the stage's jobs have been entered, oldest first."""


class Follower(BaseModel):
    """The flow that drives the run."""

    host: str = Field(default_factory=socket.gethostname)
    pid: int = Field(default_factory=os.getpid)
    seen: float = Field(default_factory=time.time)

    @property
    def alive(self) -> bool:
        if self.host == socket.gethostname():
            return psutil.pid_exists(self.pid)
        return time.time() - self.seen < 10 * HEARTBEAT_SECONDS


class RunState(Record):
    name: str
    run_dir: str = ""
    status: RunStatus = "running"
    error: str = ""
    stages: dict[str, StageState] = {}
    report: str = ""
    settings: dict[str, Any] = {}
    follower: Follower | None = None

    def mark_cancelled(self) -> None:
        self.status = "cancelled"
        for stage in self.stages.values():
            if stage.status == "running":
                stage.status = "cancelled"

    def summary(self) -> dict[str, Any]:
        """What `--json` prints, and the flows return."""
        hidden = {"format": True, "settings": True, "follower": True, "stages": {"__all__": {"ledgers"}}}
        return self.model_dump(mode="json", exclude=hidden)  # type: ignore[arg-type]
