"""From a submission's objects and its folder to the status of each element."""

from collections import defaultdict
from dataclasses import replace

from blocks.job import JobRef, State, Status
from blocks.kubernetes.job_folder import CANCELLED, CLEANED, MANIFESTS, RELEASED, JobFolder
from blocks.kubernetes.objects import Pod, Workload
from blocks.kubernetes.waiting import PendingPods

_NODE_LOST = ("DeletionByTaintManager", "DeletionByPodGC")
_NOTHING_TO_DO = 124


class Submission:
    """One look at a job. The workloads must have been listed before the pods."""

    def __init__(
        self, job: JobRef, workloads: list[Workload], pods: list[Pod], folder: JobFolder, now: float
    ) -> None:
        self._folder, self._now = folder, now
        self._workloads = {e: w for w in workloads if not w.deleted for e in w.elements(job.elements)}
        self._succeeded = {element for w in workloads for element in w.succeeded(job.elements)}
        self._failed = {element for w in workloads for element in w.failed(job.elements)}
        self._pods: defaultdict[int, list[Pod]] = defaultdict(list)
        for pod in sorted(pods, key=lambda pod: pod.index):
            self._pods[pod.element(job.elements)].append(pod)

    def status(self, element: int, waiting: PendingPods) -> Status:
        status, times = self._status(element, waiting), [pod.times for pod in self._pods[element]]
        if status.state is State.WAITING:
            return status
        ends = [ended for _, ended in times]
        started = min((started for started, _ in times if started), default=0.0)
        # Kubernetes cuts its times to whole seconds.
        return replace(status, started=started, ended=max(ends) + 1 if ends and all(ends) else 0.0)

    def _status(self, element: int, waiting: PendingPods) -> Status:
        pods, workload = self._pods[element], self._workloads.get(element)
        alive = [pod for pod in pods if not pod.ended and not pod.abandoned(self._now)]
        if workload and workload.is_service and not workload.ended:
            return _of_service(workload, [pod for pod in alive if not pod.deleted], waiting)
        if workload and workload.outlives_nodes and self._folder.claims(element) >= workload.pods_per_element:
            return self._despite_losses(element, workload, alive, waiting)
        troubled = element in self._failed or any(pod.phase == "Failed" or pod.deleted for pod in pods)
        if alive and (troubled or not workload):
            # It stays live until its last pod has stopped, which may be saving a checkpoint.
            started = any(pod.phase != "Pending" for pod in pods)
            return Status(State.RUNNING if started else State.WAITING, "stopping", _nodes(pods))
        if not workload:
            return self._without_workload(element)
        whole = len(pods) >= workload.pods_per_element
        if not alive and (element in self._succeeded or (whole and not troubled)):
            return Status(State.EXITED, nodes=_nodes(pods), exit_code=0)
        if troubled or (workload.suspended and not alive and self._folder.first_trouble(element)[0]):
            return self._ended(element, self._failure(element))
        if whole and all(pod.phase != "Pending" for pod in pods):
            return Status(State.RUNNING, nodes=_nodes(pods))
        reasons = [waiting.of_pod(pod, workload.pods_per_element) for pod in pods if pod.phase == "Pending"]
        reasons += [] if whole else [waiting.of_workload(workload)]
        return min(reasons, key=lambda status: status.state.live)

    def _despite_losses(
        self, element: int, workload: Workload, alive: list[Pod], waiting: PendingPods
    ) -> Status:
        """Return the status of a job that outlives its nodes, once all of them have come."""
        started = [pod for pod in alive if pod.phase != "Pending"]
        doubtful = [pod for pod in started if pod.condition("Ready", "False")]
        code = self._folder.own_exit_code() if len(doubtful) == len(started) else None
        # A pod on a silent node counts as running for minutes, which a job that is over needn't wait for.
        if started and code is None:
            return Status(State.RUNNING, nodes=_nodes(started))
        what, _ = self._folder.first_trouble(element)
        is_short_of_memory = any(p.terminated.get("reason") == "OOMKilled" for p in self._pods[element])
        if code is not None and what != "timed_out" and not (code and is_short_of_memory):
            return Status(State.EXITED, exit_code=code, nodes=self._folder.nodes(element))
        if what or is_short_of_memory or workload.ended or workload.suspended:
            return self._ended(element, self._failure(element))
        return (
            waiting.of_pod(alive[0]) if alive else Status(State.WAITING, "for pods in place of the lost ones")
        )

    def _without_workload(self, element: int) -> Status:
        folder = self._folder
        if not folder.has(MANIFESTS):
            return Status(State.GONE)
        if not folder.has(RELEASED, CANCELLED, CLEANED):
            return Status(State.WAITING, "held")
        what, _ = folder.first_trouble(element)
        if what not in ("", "stopped", "replaced"):
            return self._ended(element, self._failure(element))
        if folder.has(CANCELLED):
            return self._ended(element, Status(State.CANCELLED))
        if folder.has(CLEANED):
            return self._ended(element, Status(State.GONE))
        return self._ended(element, Status(State.CANCELLED, "Someone deleted its Job."))

    def _ended(self, element: int, otherwise: Status) -> Status:
        """The folder has the last word: the pods may have been deleted after their work was done."""
        folder = self._folder
        done = folder.first_trouble(element)[0] in ("", "replaced") and folder.finished(element)
        status = Status(State.EXITED, exit_code=0) if done else otherwise
        return replace(status, nodes=folder.nodes(element) or _nodes(self._pods[element]))

    def _failure(self, element: int) -> Status:
        """The cause, rather than what it did to the element's other pods."""
        pods = self._pods[element]
        what, node = self._folder.first_trouble(element)
        killed = [pod.node for pod in pods if pod.terminated.get("reason") == "OOMKilled"]
        if what == "out_of_memory" or killed:
            return Status(State.OUT_OF_MEMORY, f"Its pod on {killed[0] if killed else node} was OOMKilled.")
        if what == "timed_out":
            return Status(State.TIMED_OUT)
        if found := next(filter(None, map(self._node_trouble, pods)), None):
            return found
        if what.startswith("exited:"):
            return Status(State.EXITED, exit_code=int(what.removeprefix("exited:")), first_failed=node)
        if any(pod.gave_up_on_master for pod in pods):
            return Status(
                State.START_TIMED_OUT, "its master pod wasn't running when a worker stopped waiting."
            )
        # A pod that fails before its claim can note nothing, and its peers note only that they were stopped.
        claimed = self._folder.nodes(element) if what else ()
        if found := next(
            filter(None, (_wrapper_failure(pod) for pod in pods if pod.node not in claimed)), None
        ):
            return found
        return Status(State.PREEMPTED, f"Its pod{f' on {node}' if node else ''} was evicted or deleted.")

    def _node_trouble(self, pod: Pod) -> Status | None:
        disruption = pod.condition("DisruptionTarget")
        if pod.abandoned(self._now) or disruption.get("reason") in _NODE_LOST:
            return Status(State.NODE_FAILED, f"{pod.node} stopped answering.")
        said = pod.status.get("message") or disruption.get("message", "")
        if disruption or pod.status.get("reason") == "Evicted":
            return Status(State.PREEMPTED, f"Its pod on {pod.node} was evicted: {said}")
        if pod.phase == "Failed" and pod.status.get("reason"):  # The kubelet turned it away, or shut down.
            return Status(State.NODE_FAILED, f"{pod.node}: {said}")
        return None


def _of_service(workload: Workload, pods: list[Pod], waiting: PendingPods) -> Status:
    """A pod that it has lost is replaced, and so ends nothing."""
    if not pods:
        return waiting.of_workload(workload)
    return (
        waiting.of_pod(pods[0]) if pods[0].phase == "Pending" else Status(State.RUNNING, nodes=_nodes(pods))
    )


def _wrapper_failure(pod: Pod) -> Status | None:
    """Return the status of a pod that failed with no note from its wrapper."""
    code = pod.terminated.get("exitCode", 0)
    if code in (0, _NOTHING_TO_DO) or pod.deleted:
        return None
    if code > 128:
        return Status(State.EXITED, exit_code=code, first_failed=pod.node)
    said = pod.terminated.get("message", "").strip()[-500:]
    if pod.terminated.get("reason") == "StartError":
        return Status(
            State.CANNOT_START, f"its container didn't start on {pod.node}: {said}", first_failed=pod.node
        )
    advice = "Every node must see the same volume, and pods must be able to write to it."
    return Status(
        State.CANNOT_START, f"its pod on {pod.node} failed: {said}\n{advice}", first_failed=pod.node
    )


def _nodes(pods: list[Pod]) -> tuple[str, ...]:
    """Return the pods' nodes in rank order. For a pinned job, that is the order that it was given."""
    placed = [pod.node for pod in pods if pod.node]
    variables = pods[0].spec["containers"][0].get("env", []) if pods else []
    pinned = next((entry["value"].split() for entry in variables if entry["name"] == "PF_PINNED"), placed)
    return tuple(node for node in pinned if node in placed)
