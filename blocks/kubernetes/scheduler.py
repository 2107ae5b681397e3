"""Jobs on Kubernetes. A held job is its manifests on the volume, and its objects' names are its claim."""

import json
from collections.abc import Sequence

from blocks.cluster import Files
from blocks.job import JobRef, JobSpec, Status
from blocks.kubernetes.api import Api, Refused
from blocks.kubernetes.check import TRAINING_OPERATOR
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.job_folder import CANCELLED, CLEANED, MANIFESTS, RELEASED, JobFolder
from blocks.kubernetes.manifests import STATE_FOLDER, Manifests, is_array, job_resource, name_label
from blocks.kubernetes.objects import Pod, Workload
from blocks.kubernetes.pod_spec import ID_LABEL, NAME_LABEL, Object, script
from blocks.kubernetes.status import Submission
from blocks.kubernetes.waiting import PendingPods
from blocks.secrets import resolve_secret
from jobs.contract.errors import Mistake

_LARGEST_ARRAY = 10_000
"""The elements travel in one variable, which Linux limits to 128 KiB."""


class KubernetesScheduler:
    def __init__(self, settings: KubernetesFields, api: Api, files: Files) -> None:
        self._settings, self._api, self._files = settings, api, files
        self._waiting = PendingPods(settings, api)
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
        for manifest in {manifest["kind"]: manifest for manifest in workload}.values():
            self._rehearse(manifest)
        folder = JobFolder(self._files, job.folder)
        folder.write("wrapper.sh", script("wrapper.sh"))
        folder.write(MANIFESTS, json.dumps(workload))
        self._files.write(f"{self._register}/{name_label(job.name)}.{manifests.id}", job.folder.encode())
        ngc_key = self._settings.ngc_key and resolve_secret(self._settings.ngc_key).get_secret_value()
        variables = {name: value.get_secret_value() for name, value in job.secrets.items()}
        for secret in manifests.secrets(variables, ngc_key):
            self._api.create(secret)
        return manifests.id

    def release(self, job: JobRef) -> None:
        folder = self._folder(job)
        if folder.has(RELEASED, CANCELLED, CLEANED) or not folder.has(MANIFESTS):
            return
        for manifest in json.loads(folder.read(MANIFESTS)):
            self._api.create(manifest)
        folder.write(RELEASED)
        # The job may have ended under a rival meanwhile. Its wrapper runs nothing twice, so only tidy up.
        if self._folder(job).has(CANCELLED, CLEANED):
            self._delete(job, f"{ID_LABEL}={job.id}")

    def cancel_namesakes(self, job: JobRef) -> None:
        name = name_label(job.name)
        for entry in self._files.list(self._register):
            if entry.startswith(f"{name}.") and entry != f"{name}.{job.id}":
                if folder := self._files.read(f"{self._register}/{entry}"):
                    JobFolder(self._files, folder.decode()).mark(CANCELLED)
                self._files.remove(f"{self._register}/{entry}")
        self._delete(job, f"{NAME_LABEL}={name},{ID_LABEL}!={job.id}")

    def poll(self, jobs: Sequence[JobRef]) -> dict[str, dict[int, Status]]:
        if not jobs:
            return {}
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
        try:
            self._folder(job).mark(CANCELLED)
        finally:  # A full or unreachable disk mustn't keep the GPUs busy.
            self._api.delete(job_resource(job.id), f"{ID_LABEL}={job.id}")

    def clean_up(self, job: JobRef) -> None:
        self._folder(job).mark(CLEANED)
        self._delete(job, f"{ID_LABEL}={job.id}")
        # A pod whose node is gone would never finish being deleted.
        self._api.delete("pods", f"{ID_LABEL}={job.id}", at_once=True)
        self._files.remove(f"{self._register}/{name_label(job.name)}.{job.id}")

    def _folder(self, job: JobRef) -> JobFolder:
        return JobFolder(self._files, job.folder)

    def _rehearse(self, manifest: Object) -> None:
        try:
            self._api.create(manifest, dry=True)
        except Refused as error:
            if error.status == 404 and manifest["kind"] == "PyTorchJob":
                advice = f"Remove `train_as`, or install it: {TRAINING_OPERATOR}"
                raise Mistake(f"This cluster lacks Kubeflow's training operator. {advice}") from error
            raise

    def _workloads(self, jobs: Sequence[JobRef], selector: str) -> list[Workload]:
        resources = {job_resource(job.id) for job in jobs}
        return [Workload(found) for resource in resources for found in self._api.find(resource, selector)]

    def _delete(self, job: JobRef, selector: str) -> None:
        self._api.delete(job_resource(job.id), selector)
        for resource in ("services", "secrets"):
            self._api.delete_if_allowed(resource, selector)


def _all_there(job: JobRef, workloads: list[Workload]) -> bool:
    held = {e for workload in workloads if workload.owner == job.id for e in workload.elements(job.elements)}
    return held == set(job.elements)
