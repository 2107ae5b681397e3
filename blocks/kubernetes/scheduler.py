"""Jobs on Kubernetes. A held job is its manifests on the volume, and its objects' names are its claim."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress

from blocks.cluster import Files, Unreachable
from blocks.job import JobRef, JobSpec, Status
from blocks.kubernetes import compute_domains
from blocks.kubernetes.api import Api, Refused, resource_of
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.job_folder import CANCELLED, CLEANED, MANIFESTS, RELEASED, JobFolder, parse_manifests
from blocks.kubernetes.manifests import STATE_FOLDER, Manifests, is_array, name_label
from blocks.kubernetes.objects import Pod, Workload
from blocks.kubernetes.pod_spec import ID_LABEL, NAME_LABEL, Object, script
from blocks.kubernetes.status import Submission
from blocks.kubernetes.waiting import PendingPods
from blocks.kubernetes.workloads import JOB, KINDS, Kind, kind_of
from blocks.platforms import domain_size
from blocks.secrets import resolve_secret
from jobs.contract.errors import Mistake, PretrainError

_LARGEST_ARRAY = 10_000
"""Each poll lists an array's pods, and its elements go in an annotation, which may hold 256 KiB."""
_WORKLOADS = tuple(kind.resource for kind in KINDS.values())


class KubernetesScheduler:
    def __init__(self, settings: KubernetesFields, api: Api, files: Files) -> None:
        self._settings, self._api, self._files = settings, api, files
        self._waiting, self._polling = PendingPods(settings, api), threading.Lock()
        # A held job has no object, so its namesakes find it by an entry here, `<name>.<id>`.
        self._register = f"{settings.workdir}/{STATE_FOLDER}"

    def room(self, job: JobSpec) -> int:
        # Nothing could hold separate Jobs to `max_parallel`, so they go in waves.
        wave = 0 if is_array(self._settings, job) else job.resources.max_parallel
        return min(len(job.elements), wave or _LARGEST_ARRAY)

    def submit(self, job: JobSpec) -> str:
        manifests = Manifests(self._settings, job)
        workload = manifests.workload()
        # What the server would refuse must be refused before the ledger holds it.
        kind = kind_of(manifests.id)
        helpers = [manifest for manifest in workload if resource_of(manifest) in kind.helpers]
        # A TrainJob is refused while its runtime doesn't exist, and that holds all that could be wrong.
        domains = [manifest for manifest in workload if resource_of(manifest) == compute_domains.RESOURCE]
        for manifest in {manifest["kind"]: manifest for manifest in domains + (helpers or workload)}.values():
            self._rehearse(manifest, kind)
        folder = JobFolder(self._files, job.folder)
        folder.write("wrapper.sh", script("wrapper.sh"))
        if len(job.elements) > 1 and is_array(self._settings, job):
            folder.write("elements", " ".join([*map(str, job.elements), "end"]))
        folder.write(MANIFESTS, json.dumps(workload))
        self._files.write(f"{self._register}/{name_label(job.name)}.{manifests.id}", job.folder.encode())
        ngc_key = self._settings.ngc_key and resolve_secret(self._settings.ngc_key).get_secret_value()
        variables = {name: value.get_secret_value() for name, value in job.secrets.items()}
        for manifest in manifests.secrets(variables, ngc_key) + helpers:
            self._api.create(manifest)
        return manifests.id

    def release(self, job: JobRef) -> None:
        folder = self._folder(job)
        if folder.has(RELEASED, CANCELLED, CLEANED) or not folder.has(MANIFESTS):
            return
        if not (manifests := folder.manifests()):
            # Damaged. Without them the job reads as gone and is submitted again, and not as held for ever.
            folder.discard_manifests()
            return
        for manifest in manifests:
            self._create(manifest)
        folder.write(RELEASED)
        # The job may have ended under a rival meanwhile. Its wrapper runs nothing twice, so only tidy up.
        if (since := self._folder(job)).has(CANCELLED, CLEANED) or not since.has(MANIFESTS):
            self._delete(job, f"{ID_LABEL}={job.id}")

    def cancel_namesakes(self, job: JobRef) -> None:
        name = name_label(job.name)
        others = f"{NAME_LABEL}={name},{ID_LABEL}!={job.id}"
        self._delete(job, others)
        registered = self._registered(f"{name}.")
        registered.pop(f"{self._register}/{name}.{job.id}", None)
        if registered:
            for folder in filter(None, registered.values()):
                JobFolder(self._files, folder).mark(CANCELLED)
            self._files.remove_many(list(registered))
            self._delete(job, others)  # One may have been released before its marker was there.

    def live_jobs(self, prefix: str) -> list[JobRef]:
        workloads = [Workload(found) for kind in _WORKLOADS for found in self._ours(kind)]
        live = {workload.owner for workload in workloads if not workload.ended}
        workloads = [workload for workload in workloads if workload.owner in live]
        # While the disk fails, nobody can release a held job either.
        with suppress(PretrainError):
            workloads += [held for held in self._held() if held.owner not in live]
        jobs: dict[str, JobRef] = {}
        for part in filter(None, (workload.submission(prefix) for workload in workloads)):
            if whole := jobs.get(part.id):
                part.elements = tuple(sorted(whole.elements + part.elements))
            jobs[part.id] = part
        return list(jobs.values())

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        with self._polling:
            return self._poll(jobs) if jobs else {}

    def _poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        selector = f"{ID_LABEL} in ({','.join(job.id for job in jobs)})"
        folders = {job.id: self._folder(job) for job in jobs}
        workloads = self._workloads(jobs, selector)
        lacking = [job for job in jobs if not _all_there(job, workloads)]
        # A rival may be releasing it just now. Only a Job that is missing after its marker was deleted.
        if [job for job in lacking if folders[job.id].has(RELEASED)]:
            workloads = self._workloads(jobs, selector)
        pods = [Pod(pod) for pod in self._api.find("pods", selector)]
        statuses = {}
        for job in jobs:
            its_workloads = [workload for workload in workloads if workload.owner == job.id]
            its_pods = [pod for pod in pods if pod.owner == job.id]
            submission = Submission(job, its_workloads, its_pods, folders[job.id], self._api.now())
            statuses[job.id] = {
                element: submission.status(element, self._waiting) for element in job.elements
            }
        return statuses

    def cancel(self, job: JobRef) -> None:
        # The API first: a disk that hangs mustn't keep the GPUs busy.
        resource, selector = kind_of(job.id).resource, f"{ID_LABEL}={job.id}"
        was_released = self._api.delete(resource, selector)
        try:
            self._folder(job).mark(CANCELLED)
        except PretrainError:
            if not was_released:
                raise
        self._api.delete(resource, selector)  # A rival may have released it before the marker was there.

    def clean_up(self, job: JobRef) -> None:
        # The marker first, or a poll in between would take the missing Job for one that someone deleted.
        self._folder(job).mark(CLEANED)
        self._delete(job, f"{ID_LABEL}={job.id}")
        # A pod whose node is gone would never finish being deleted.
        self._api.delete("pods", f"{ID_LABEL}={job.id}", at_once=True)
        self._files.remove(f"{self._register}/{name_label(job.name)}.{job.id}")

    def _registered(self, start: str = "") -> dict[str, str]:
        """The folders of the submissions that aren't cleaned up yet, by their entries' paths."""
        entries = [name for name in self._files.list(self._register) if name.startswith(start)]
        folders = self._files.read_many([f"{self._register}/{name}" for name in entries if name[0] != "."])
        return {entry: folder.decode(errors="replace") for entry, folder in folders.items()}

    def _held(self) -> list[Workload]:
        folders = [JobFolder(self._files, folder) for folder in self._registered().values() if folder]
        marks = (RELEASED, CANCELLED, CLEANED)
        marked = self._files.stat_many([folder.path(mark) for folder in folders for mark in marks])
        held = [folder for folder in folders if not any(folder.path(mark) in marked for mark in marks)]
        stored = self._files.read_many([folder.path(MANIFESTS) for folder in held])
        manifests = (manifest for content in stored.values() for manifest in parse_manifests(content))
        return [Workload(manifest) for manifest in manifests if resource_of(manifest) in _WORKLOADS]

    def _ours(self, resource: str) -> list[Object]:
        try:
            return self._api.find(resource, NAME_LABEL)
        except Refused as error:
            # Most clusters have no Kubeflow, or give no permission for it.
            if resource == "jobs" or error.status not in (403, 404):
                raise
            return []

    def _folder(self, job: JobRef) -> JobFolder:
        return JobFolder(self._files, job.folder)

    def _rehearse(self, manifest: Object, kind: Kind) -> None:
        try:
            self._api.create(manifest, dry=True)
        except Refused as error:
            if error.status == 404 and resource_of(manifest) == compute_domains.RESOURCE:
                raise Mistake(
                    "This cluster lacks NVIDIA's DRA driver, without which pods can't use NVLink between "
                    "nodes. `pretrain-flows setup` installs it."
                ) from error
            if error.status == 404 and kind.operator:
                advice = f"Remove `train_as`, or install it: {kind.install}"
                raise Mistake(f"This cluster lacks {kind.operator}. {advice}") from error
            raise

    def _create(self, manifest: Object) -> None:
        try:
            self._api.create(manifest)
        except Refused as error:
            # Trainer's webhook looks for the runtime in a cache, which may not have it yet.
            if "must be created before the TrainJob" in str(error):
                raise Unreachable(str(error)) from error
            raise

    def _workloads(self, jobs: Sequence[JobRef], selector: str) -> list[Workload]:
        resources = {kind_of(job.id).resource for job in jobs}
        return [Workload(found) for resource in resources for found in self._api.find(resource, selector)]

    def _delete(self, job: JobRef, selector: str) -> None:
        kind = kind_of(job.id)
        self._api.delete(kind.resource, selector)
        # With no id, the kind of its namesakes isn't known.
        others = [] if job.id else [each for each in KINDS.values() if each is not JOB]
        more = [resource for each in others for resource in (each.resource, *each.helpers)]
        more += [compute_domains.RESOURCE] if domain_size(self._settings) else []
        for resource in ("services", "secrets", *kind.helpers, *more):
            self._api.delete_if_allowed(resource, selector)


def _all_there(job: JobRef, workloads: list[Workload]) -> bool:
    held = {e for workload in workloads if workload.owner == job.id for e in workload.elements(job.elements)}
    return held == set(job.elements)
