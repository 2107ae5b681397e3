"""The mock's scheduler and nodes. Each released job gets a supervisor process that outlives the flow."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from blocks.cluster import Connection, Node
from blocks.job import JobRef, JobSpec, State, Status
from blocks.local_files import LocalFiles
from blocks.mock.fields import TRAINING_FAULTS, MockFields
from blocks.mock.hardware import install_tools
from blocks.mock.processes import kill_survivors
from blocks.mock.spool import NodeMark, Order, Snapshot, Spool, Strike, is_locked, try_lock
from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.records import fingerprint

_SIMULATED_GPUS = 8


def connect(settings: MockFields) -> Connection:
    spool = Spool(Path(settings.locate(settings.workdir), ".mock"))
    return Connection(MockScheduler(settings, spool), LocalFiles(), MockNodes(settings, spool))


def _strikes(settings: MockFields) -> list[Strike]:
    faults = (fault for fault in settings.faults if fault.kind in TRAINING_FAULTS)
    return [Strike(key=fingerprint(fault), **fault.model_dump()) for fault in faults]


class MockNodes:
    def __init__(self, settings: MockFields, spool: Spool) -> None:
        self._names, self._spool = settings.node_names(), spool
        self._fault_keys = [strike.key for strike in _strikes(settings)]

    def list(self, partition: str = "") -> list[Node]:
        with self._spool.queue_lock():
            return [self._node(name) for name in self._names]

    def drain(self, name: str, reason: str) -> None:
        self._spool.mark(name, NodeMark(state="drained", reason=reason))

    def resume(self, name: str) -> None:
        self._spool.return_to_service(name)

    def _node(self, name: str) -> Node:
        if mark := self._spool.out_of_service(name, self._fault_keys):
            return Node(name, "down" if mark.state == "down" else "drained", _SIMULATED_GPUS, mark.reason)
        return Node(name, "busy" if is_locked(self._spool.node_lock(name)) else "idle", _SIMULATED_GPUS)


class MockScheduler:
    def __init__(self, settings: MockFields, spool: Spool) -> None:
        self._settings, self._spool = settings, spool
        self._supervisors: list[subprocess.Popen[bytes]] = []

    def room(self, job: JobSpec) -> int:
        return len(job.elements)

    def submit(self, job: JobSpec) -> str:
        with self._spool.queue_lock():
            order = self._order(job)
            job_id = str(1 + max((int(path.name) for path in self._spool.jobs.glob("[0-9]*")), default=0))
            (folder := self._spool.jobs / job_id).mkdir()
        if job.secrets:
            secrets = {name: secret.get_secret_value() for name, secret in job.secrets.items()}
            LocalFiles().write(str(folder / "secrets.json"), json.dumps(secrets).encode(), private=True)
        write_atomically(folder / "order.json", order.model_dump_json().encode())
        (folder / f"{job.name}.name").touch()
        return job_id

    def release(self, job: JobRef) -> None:
        if (folder := self._folder(job)) is None:
            return
        with self._spool.queue_lock():
            if (folder / "started").exists() or (folder / "cancel").exists():
                return
            if (alive := try_lock(folder / "alive")) is None:
                return
        supervisor = self._start_supervisor(folder, alive)
        # Once this returns nobody releases the job again, so it must be sure to have started.
        while not (folder / "started").exists():
            if supervisor.poll() is not None and not (folder / "started").exists():
                raise Mistake(f"The mock's supervisor didn't start. See {folder / 'supervisor.log'}.")
            time.sleep(0.01)

    def cancel_namesakes(self, job: JobRef) -> None:
        for path in self._spool.jobs.glob(f"*/{job.name}.name"):
            if path.parent.name != job.id:
                (path.parent / "cancel").touch()
                (path.parent / "secrets.json").unlink(missing_ok=True)

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        self._supervisors = [process for process in self._supervisors if process.poll() is None]
        return {job.id: self._statuses(job) for job in jobs}

    def cancel(self, job: JobRef) -> None:
        if folder := self._folder(job):
            (folder / "cancel").touch()

    def clean_up(self, job: JobRef) -> None:
        if folder := self._folder(job):
            (folder / "secrets.json").unlink(missing_ok=True)

    def _folder(self, job: JobRef) -> Path | None:
        """Ids start again if the spool is removed, so the name must match too."""
        folder = self._spool.jobs / job.id
        return folder if (folder / f"{job.name}.name").exists() else None

    def _statuses(self, job: JobRef) -> dict[int, Status]:
        if (folder := self._folder(job)) is None:
            return dict.fromkeys(job.elements, Status(State.GONE))
        with self._spool.queue_lock():
            alive, started = is_locked(folder / "alive"), (folder / "started").exists()
        progress = Snapshot(
            statuses=dict.fromkeys(job.elements, Status(State.WAITING, "" if alive else "held"))
        )
        with suppress(FileNotFoundError):
            progress = Snapshot.model_validate_json((folder / "status.json").read_bytes())
        if alive or not (started or (folder / "cancel").exists()):
            return progress.statuses
        kill_survivors(progress.processes)
        ended = Status(State.GONE if started else State.CANCELLED)
        return {
            element: ended if status.state.live else status for element, status in progress.statuses.items()
        }

    def _start_supervisor(self, folder: Path, alive: int) -> "subprocess.Popen[bytes]":
        with (folder / "supervisor.log").open("wb") as log:
            supervisor = subprocess.Popen(
                [sys.executable, "-m", "blocks.mock.supervisor", str(folder)],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[alive],
                start_new_session=True,
            )
        os.close(alive)
        self._supervisors.append(supervisor)
        return supervisor

    def _order(self, job: JobSpec) -> Order:
        settings, strikes = self._settings, _strikes(self._settings)
        fault_keys = [strike.key for strike in strikes]
        python_path = os.pathsep.join(filter(None, [*job.python_path, os.environ.get("PYTHONPATH")]))
        simulation = install_tools(self._spool.root / "bin") | {"PF_MOCK_FAULTS": self._defects(fault_keys)}
        return Order(
            name=job.name,
            folder=job.folder,
            argv=job.argv(settings.interpreter()),
            env=simulation | {"PYTHONPATH": python_path} | settings.job_env(job),
            elements=list(job.elements),
            nodes=job.nodes,
            pinned={element: list(nodes) for element, nodes in job.pinned.items()},
            candidates=[name for name in settings.node_names() if name not in job.excluded],
            tasks_per_node=job.tasks_per_node,
            mpi=job.mpi,
            max_parallel=job.resources.max_parallel,
            time_limit=job.resources.time_limit,
            strikes=strikes if job.training else [],
            fault_keys=fault_keys,
            gpus=job.gpus,
        )

    def _defects(self, fault_keys: list[str]) -> str:
        faults = [f"{f.node}={f.kind}" for f in self._settings.faults if f.kind not in TRAINING_FAULTS]
        for node in self._settings.node_names() if fault_keys else []:
            if any(mark.state == "degraded" for mark in self._spool.marks(node, fault_keys)):
                faults.append(f"{node}=gpu_memory")
        return ",".join(faults)
