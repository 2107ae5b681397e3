"""A cluster with a real disk, whose jobs only leave their outputs. It shows what the flow itself does."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blocks.cluster import Connection, Node
from blocks.job import SETTINGS_FILE, JobRef, JobSpec, State, Status
from blocks.local_files import LocalFiles
from blocks.mock.settings import MockSettings
from jobs.contract import shards
from jobs.contract.fingerprints import fingerprint
from jobs.contract.placement import RECORDS
from jobs.contract.records import Record
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob
from jobs.train.checkpoints import store

LARGEST_ARRAY = 1000
_SHARD_BYTES = 300_000_000
"""Large enough for a shard of its own. The files are sparse."""


def make_source(folder: Path, count: int) -> str:
    folder.mkdir(parents=True)
    for number in range(count):
        with (folder / f"part-{number:05d}.jsonl").open("wb") as file:
            file.truncate(_SHARD_BYTES)
    return str(folder)


@dataclass
class InstantScheduler:
    """A released job runs for `polls` polls. Training saves a step and is preempted, `preemptions` times."""

    preemptions: int = 0
    polls: int = 1
    jobs: dict[str, JobSpec] = field(default_factory=dict)
    states: dict[str, State] = field(default_factory=dict)
    ran: dict[str, int] = field(default_factory=dict)
    """For how many polls each released job has run."""
    most_at_once: int = 0
    """Of the jobs of one ledger that were running."""
    busy_seconds: float = 0

    def room(self, job: JobSpec) -> int:
        return min(len(job.elements), LARGEST_ARRAY)

    def submit(self, job: JobSpec) -> str:
        self.jobs[job_id := str(len(self.jobs) + 1)] = job
        self.states[job_id] = State.WAITING
        return job_id

    def release(self, job: JobRef) -> None:
        if self.states[job.id] is State.WAITING:
            self.states[job.id] = State.RUNNING
            self.ran[job.id] = 0
        running = [self.jobs[each].folder for each, state in self.states.items() if state is State.RUNNING]
        same = [folder for folder in running if Path(folder).parent == Path(job.folder).parent]
        self.most_at_once = max(self.most_at_once, len(same))

    def cancel_namesakes(self, job: JobRef) -> None:
        for other in self.live_jobs(job.name):
            if other.name == job.name and other.id != job.id:
                self.cancel(other)

    def live_jobs(self, prefix: str) -> list[JobRef]:
        return [
            JobRef(id=each, name=job.name, folder=job.folder, elements=job.elements)
            for each, job in self.jobs.items()
            if self.states[each].live and job.name.startswith(prefix)
        ]

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        began = time.process_time()
        for job in jobs:
            if self.states[job.id] is State.RUNNING:
                self.ran[job.id] += 1
                if self.ran[job.id] >= self.polls:
                    self.states[job.id] = self._finish(self.jobs[job.id])
        self.busy_seconds += time.process_time() - began
        return {job.id: dict.fromkeys(job.elements, Status(self.states[job.id])) for job in jobs}

    def cancel(self, job: JobRef) -> None:
        if self.states[job.id].live:
            self.states[job.id] = State.CANCELLED

    def clean_up(self, job: JobRef) -> None:
        """Nothing is left behind."""

    def _finish(self, job: JobSpec) -> State:
        if job.training:
            task = TrainJob.model_validate_json(job.inputs[SETTINGS_FILE])
            if self.preemptions:
                self.preemptions -= 1
                _save(task, 1 + max((each.step for each in store.kept(task.checkpoints)), default=0))
                return State.PREEMPTED
            records = {0: TrainedModel.at(_save(task, task.recipe.max_steps), task.recipe)}
        else:
            requests = map(json.loads, job.inputs.values())
            records = {number: record for each in requests for number, record in _prepare(each).items()}
        for element, record in records.items():
            _write(f"{job.env[RECORDS]}/{element}.json", record.encode())
        return State.EXITED


def _write(path: str, content: bytes) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def _save(task: TrainJob, step: int) -> Checkpoint:
    (folder := store.unfinished_folder(task.checkpoints)).mkdir(parents=True)
    saved = store.commit(folder, Checkpoint(path="", id="", step=step, recent_losses=[1 / step]))
    store.prune(task.checkpoints, task.settings.keep_checkpoints)
    return saved


def _prepare(request: dict[str, Any]) -> dict[int, Any]:
    if "shards" not in request:
        tokenizer = shards.StoredTokenizer(folder=request["folder"], digest="d", vocab_size=300, eod_id=0)
        for path in tokenizer.paths():
            _write(path, b"{}")
        return {0: tokenizer}
    return {int(number): _tokenize(shard) for number, shard in request["shards"].items()}


def _tokenize(shard: dict[str, Any]) -> Record:
    counts = shards.Counts(documents=10, tokens=10_000)
    record = shards.TokenizedShard(
        key=shard["key"], prefix=shard["prefix"], counts=counts, digest=fingerprint(shard["key"])
    )
    for path in record.paths():
        _write(path, b"tokens")
    return record.measured()


class _Disk(LocalFiles):
    def free_bytes(self, path: str) -> int:
        return 1 << 60


class _Nodes:
    def list(self, partition: str = "") -> list[Node]:
        return [Node(f"node-{number:02d}", "idle") for number in range(8)]


Hook = Callable[[str, Callable[[], Any], tuple[Any, ...]], Any]
"""Is given an operation's name, a function that carries it out, and its arguments."""


class _Hooked:
    def __init__(self, target: object, hook: Hook) -> None:
        self._target, self._hook = target, hook

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._target, name)
        return lambda *args, **options: self._hook(name, lambda: method(*args, **options), args)


def instant_cluster(workdir: Path, scheduler: InstantScheduler, hook: Hook) -> MockSettings:
    """Every operation of the flow's on the disk, the scheduler and the nodes goes through `hook`."""
    parts: list[Any] = [_Hooked(part, hook) for part in (scheduler, _Disk(), _Nodes())]
    parts[1].workdir = str(workdir)

    class Instant(MockSettings):
        poll_seconds = (0.001, 0.001)

        def connect(self) -> Connection:
            return Connection(*parts)

    return Instant(workdir=str(workdir))
