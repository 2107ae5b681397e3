"""The mock's scheduler and nodes. Each released job gets a supervisor process that outlives the flow."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from blocks.cluster import RESERVED, Connection, Node
from blocks.disk_errors import explained, unless_absent
from blocks.job import JobRef, JobSpec, State, Status
from blocks.local_files import LocalFiles
from blocks.mock.fields import GPU_DEFECTS, TRAINING_FAULTS, MockFields
from blocks.mock.hardware import install_tools
from blocks.mock.processes import CANCEL_SIGNAL, SUPERVISOR, kill_survivors, send, supervisors
from blocks.mock.spool import NodeMark, Order, Snapshot, Spool, Strike, exists, is_locked, load, try_lock
from blocks.mock.warm import warmed
from jobs.contract.atomic import PRIVATE, write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.placement import MOCK_DEFECTS

_on_the_spool = explained("use", "the mock's queue, in .mock in its workdir")


def connect(settings: MockFields) -> Connection:
    workdir = settings.locate(settings.workdir)
    spool = Spool(Path(workdir, ".mock"))
    return Connection(MockScheduler(settings, spool), LocalFiles(workdir), MockNodes(settings, spool))


def _strikes(settings: MockFields) -> list[Strike]:
    faults = (fault for fault in settings.faults if fault.kind in TRAINING_FAULTS)
    return [Strike(key=fingerprint(fault), **fault.model_dump()) for fault in faults]


class MockNodes:
    def __init__(self, settings: MockFields, spool: Spool) -> None:
        self._names, self._spool = settings.node_names(), spool
        self.switches, self.domains = settings.switches, settings.domains
        self._fault_keys = [strike.key for strike in _strikes(settings)]

    @_on_the_spool
    def list(self, partition: str = "") -> list[Node]:
        with self._spool.queue_lock():
            return [self._node(name) for name in self._names]

    @_on_the_spool
    def drain(self, name: str, reason: str) -> None:
        self._spool.mark(name, NodeMark(state="drained", reason=reason))

    @_on_the_spool
    def resume(self, name: str) -> None:
        self._spool.return_to_service(name)

    @_on_the_spool
    def reserve(self, names: Sequence[str]) -> None:
        for name in names:
            if not self._spool.out_of_service(name, self._fault_keys):
                self.drain(name, RESERVED)

    @_on_the_spool
    def unreserve(self, names: Sequence[str]) -> None:
        for name in names:
            if self._node(name).reason == RESERVED:
                self.resume(name)

    def _node(self, name: str) -> Node:
        if mark := self._spool.out_of_service(name, self._fault_keys):
            return Node(
                name, "down" if mark.state == "down" else "drained", MockFields.simulated_gpus, mark.reason
            )
        return Node(
            name, "busy" if is_locked(self._spool.node_lock(name)) else "idle", MockFields.simulated_gpus
        )


class MockScheduler:
    def __init__(self, settings: MockFields, spool: Spool) -> None:
        self._settings, self._spool = settings, spool

    def room(self, job: JobSpec) -> int:
        return len(job.elements)

    @_on_the_spool
    def submit(self, job: JobSpec) -> str:
        with self._spool.queue_lock():
            order = self._order(job)
            job_id = str(1 + max((int(folder.name) for folder in self._job_folders()), default=0))
            (folder := self._spool.jobs / job_id).mkdir()
        write_atomically(folder / "order.json", order.model_dump_json().encode())
        (folder / f"{job.name}.name").touch()
        if job.secrets:
            secrets = {name: secret.get_secret_value() for name, secret in job.secrets.items()}
            write_atomically(folder / "secrets.json", json.dumps(secrets).encode(), PRIVATE)
        return job_id

    @_on_the_spool
    def release(self, job: JobRef) -> None:
        if (folder := self._folder(job)) is None:
            return
        with self._spool.queue_lock():
            if not _is_held(folder) or (alive := try_lock(folder / "alive")) is None:
                return
        try:
            supervisor = _start_supervisor(job, folder, alive)
        finally:
            os.close(alive)
        # Once this returns nobody releases the job again, so it must be sure to have started.
        while not _has_started(folder):
            if supervisor.poll() is not None and not _has_started(folder):
                raise Mistake(f"The mock's supervisor didn't start. See {folder / 'supervisor.log'}.")
            time.sleep(0.01)

    @_on_the_spool
    def cancel_namesakes(self, job: JobRef) -> None:
        try:
            for folder in self._job_folders():
                if folder.name != job.id and exists(folder / f"{job.name}.name"):
                    (folder / "cancel").touch()
                    (folder / "secrets.json").unlink(missing_ok=True)
        except OSError:
            self._signal(lambda other: other.name == job.name and other.id != job.id)
            raise

    def live_jobs(self, prefix: str) -> list[JobRef]:
        jobs = {job.id: job for job in supervisors(self._spool.jobs).values()}
        # While the disk fails, nobody can release a held job either.
        with suppress(OSError):
            for folder in self._job_folders():
                live = folder.name in jobs or _is_held(folder) or self._is_locked(folder)
                if live and (order := load(Order, folder / "order.json")):
                    jobs[folder.name] = job = JobRef(
                        id=folder.name, name=order.name, folder=order.folder, elements=tuple(order.elements)
                    )
                    # Its supervisor outlives the ending that a poll reports by a moment.
                    if not any(status.state.live for status in _snapshot(job, folder).statuses.values()):
                        del jobs[folder.name]
        return [job for job in jobs.values() if job.name.startswith(prefix)]

    @_on_the_spool
    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        return {job.id: self._statuses(job) for job in jobs}

    @_on_the_spool
    def cancel(self, job: JobRef) -> None:
        try:
            if folder := self._folder(job):
                (folder / "cancel").touch()
        except OSError:
            if not self._signal(lambda other: (other.id, other.name) == (job.id, job.name)):
                raise

    @_on_the_spool
    def clean_up(self, job: JobRef) -> None:
        if folder := self._folder(job):
            (folder / "secrets.json").unlink(missing_ok=True)

    def _job_folders(self) -> list[Path]:
        with unless_absent():
            return [folder for folder in self._spool.jobs.iterdir() if folder.name.isdigit()]
        return []

    def _folder(self, job: JobRef) -> Path | None:
        """Ids start again if the spool is removed, so the name must match too."""
        folder = self._spool.jobs / job.id
        if exists(folder / f"{job.name}.name"):
            return folder
        return folder if (order := load(Order, folder / "order.json")) and order.name == job.name else None

    def _signal(self, chosen: Callable[[JobRef], bool]) -> bool:
        """Cancel running jobs without the disk, and tell whether there were any."""
        processes = [process for process, job in supervisors(self._spool.jobs).items() if chosen(job)]
        send(processes, CANCEL_SIGNAL)
        return bool(processes)

    def _is_locked(self, folder: Path) -> bool:
        with self._spool.queue_lock():
            return is_locked(folder / "alive")

    def _is_supervised(self, job: JobRef) -> bool:
        running = supervisors(self._spool.jobs).values()
        return any((other.id, other.name) == (job.id, job.name) for other in running)

    def _statuses(self, job: JobRef) -> dict[int, Status]:
        if (folder := self._folder(job)) is None:
            state = State.RUNNING if self._is_supervised(job) else State.GONE
            return dict.fromkeys(job.elements, Status(state))
        with self._spool.queue_lock():
            alive, held = is_locked(folder / "alive"), _is_held(folder)
        if held and not alive:
            return dict.fromkeys(job.elements, Status(State.WAITING, "held"))
        snapshot = _snapshot(job, folder)
        # The lock says nothing if its file was removed, so only the process can tell that a job is gone.
        if (
            alive
            or not any(status.state.live for status in snapshot.statuses.values())
            or self._is_supervised(job)
        ):
            return snapshot.statuses
        snapshot = _snapshot(job, folder)  # It may have ended well just now.
        kill_survivors(snapshot.processes)
        ended = Status(State.GONE if _has_started(folder) else State.CANCELLED)
        return {
            element: ended if status.state.live else status for element, status in snapshot.statuses.items()
        }

    def _order(self, job: JobSpec) -> Order:
        settings, strikes = self._settings, _strikes(self._settings)
        fault_keys = [strike.key for strike in strikes]
        python_path = os.pathsep.join(filter(None, [*job.python_path, os.environ.get("PYTHONPATH")]))
        simulation = install_tools(self._spool.root / "bin") | {"PF_MOCK_FAULTS": self._defects(fault_keys)}
        argv = list(job.argv(settings.interpreter()))
        if job.training:
            simulation[MOCK_DEFECTS] = self._gpu_defects(job)
        return Order(
            name=job.name,
            folder=job.folder,
            argv=argv if job.gpus else warmed(argv, settings.job_env(job) | job.secrets),
            env=simulation | {"PYTHONPATH": python_path} | settings.job_env(job),
            elements=list(job.elements),
            nodes=job.nodes,
            pinned={element: list(nodes) for element, nodes in job.pinned.items()},
            candidates=[name for name in settings.node_names() if name not in job.excluded],
            reserved=list(job.reserved),
            tasks_per_node=job.tasks_per_node,
            mpi=job.mpi,
            max_parallel=job.resources.max_parallel,
            time_limit=job.resources.time_limit,
            strikes=strikes if job.training else [],
            fault_keys=fault_keys,
            gpus=job.gpus,
            outlives_nodes=job.outlives_nodes,
            service=job.service or job.on_login_node,
            after=job.after.id if job.after else "",
        )

    def _defects(self, fault_keys: list[str]) -> str:
        faults = [f"{f.node}={f.kind}" for f in self._settings.faults if f.kind not in TRAINING_FAULTS]
        switches = self._settings.switches()
        bad = {switches[fault.node] for fault in self._settings.faults if fault.kind == "bad_switch"}
        faults += [f"{node}=behind:{switch}" for node, switch in switches.items() if switch in bad]
        domains = self._settings.domains()
        faults += [f"{node}=in:{domain}" for node, domain in domains.items()]
        faults += [f"{domains[f.node]}=to:{domains[f.peer]}" for f in self._settings.faults if f.peer]
        for node in self._settings.node_names() if fault_keys else []:
            if any(mark.state == "degraded" for mark in self._spool.marks(node, fault_keys)):
                faults.append(f"{node}=gpu_memory")
        return ",".join(faults)

    def _gpu_defects(self, job: JobSpec) -> str:
        # The name without its attempt number is the same for all of one run's training.
        struck = self._spool.struck / job.name.rpartition("-")[0]
        faults = (fault for fault in self._settings.faults if fault.kind in GPU_DEFECTS)
        return json.dumps([f.model_dump() | {"marker": f"{struck}-{fingerprint(f)}"} for f in faults])


def _has_started(folder: Path) -> bool:
    return exists(folder / "started") or exists(folder / "status.json")


def _is_held(folder: Path) -> bool:
    return not (_has_started(folder) or exists(folder / "cancel"))


def _snapshot(job: JobRef, folder: Path) -> Snapshot:
    waiting = dict.fromkeys(job.elements, Status(State.WAITING))
    return load(Snapshot, folder / "status.json") or Snapshot(statuses=waiting)


def _start_supervisor(job: JobRef, folder: Path, alive: int) -> "subprocess.Popen[bytes]":
    with (folder / "supervisor.log").open("wb") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", SUPERVISOR, str(folder), job.name, job.folder],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[alive],
            start_new_session=True,
        )
    # So that it leaves no zombie.
    threading.Thread(target=supervisor.wait, daemon=True).start()
    return supervisor
