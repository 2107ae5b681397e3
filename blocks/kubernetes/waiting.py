"""Why a pod hasn't started, and whether it ever will."""

import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kubernetes.utils import parse_quantity

from blocks.job import State, Status
from blocks.kubernetes.api import Api, Refused
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.manifests import ELEMENT_LABEL
from blocks.kubernetes.nodes import obstacle
from blocks.kubernetes.objects import Pod, Workload
from blocks.kubernetes.pod_spec import Object

PATIENCE_SECONDS = 20.0
"""How long an obstacle must last. An autoscaler or a second pull gets this long to remove it."""
_CACHE_SECONDS = 3.0
_HOPELESS_IMAGE = ("ErrImageNeverPull", "InvalidImageName")
_FAILED_PULL = ("ErrImagePull", "ImagePullBackOff")
_BAD_CONTAINER = ("CreateContainerConfigError", "CreateContainerError")
_NODE_ON_ITS_WAY = ("TriggeredScaleUp", "Nominated")
"""The events of the Cluster Autoscaler and of Karpenter."""
_BUSY_REGISTRY = re.compile(
    r"toomanyrequests|429 Too|50[0234] [A-Z]|QPS exceeded|connection reset|TLS handshake timeout"
)
_BAD_MOUNT = re.compile(r"not found|no such file|access denied|bad option|resolve server", re.IGNORECASE)
_BAD_CLAIM = re.compile(r"persistentvolumeclaim \S+ (not found|is being deleted)|unbound immediate")
_NEVER_ADMITTED = re.compile(r"Queue \S+ doesn't exist|> maximum capacity|unavailable in ClusterQueue")
_IMAGE_ADVICE = "Check `container.image`, and `container.pull_secret` or `ngc_key`."


class PendingPods:
    """For one thread at a time."""

    def __init__(self, settings: KubernetesFields, api: Api) -> None:
        self._settings, self._api = settings, api
        self._stuck_since: dict[str, float] = {}
        self._cache: dict[str, tuple[float, Any]] = {}

    def of_pod(self, pod: Pod, nodes_needed: int = 1) -> Status:
        if pod.waiting.get("reason") in _HOPELESS_IMAGE:
            return Status(State.CANNOT_START, _cannot_pull(pod))
        reason, stuck = self._on_node(pod) if pod.node else self._unplaced(pod, nodes_needed)
        status = self._judge(pod.name, reason, stuck)
        # A mount or a container that fails, unlike an image or a lack of room, may be this node's doing.
        is_local = pod.node and not status.state.live and pod.waiting.get("reason") not in _FAILED_PULL
        return replace(status, nodes=(pod.node,), first_failed=pod.node) if is_local else status

    def of_workload(self, workload: Workload) -> Status:
        """Explain why an element has no pod yet."""
        if workload.suspended:
            return self._judge(workload.name, *self._in_queue(workload))
        if workload.kind.operator and not workload.status:
            return Status(State.WAITING, f"{workload.kind.operator} hasn't taken it up; is it running?")
        event = self._last_event(workload.name)
        if event.get("reason") not in ("FailedCreate", "FailedCreatePod"):
            return self._judge(workload.name, "its pod isn't made yet", stuck=False)
        return self._judge(workload.name, f"{event['message']}.", stuck=is_lasting_refusal(event["message"]))

    def _in_queue(self, workload: Workload) -> tuple[str, bool]:
        """Kueue says why it admits nothing only on a Workload object of its own."""
        uid = workload.raw["metadata"].get("uid")
        said = next(
            (
                condition.get("message", "")
                for entry in self._remembered("kueue", self._kueue_workloads) or []
                if entry["metadata"].get("labels", {}).get("kueue.x-k8s.io/job-uid") == uid
                for condition in entry.get("status", {}).get("conditions", [])
                if (condition["type"], condition["status"]) == ("QuotaReserved", "False")
            ),
            "",
        )
        # With several flavors, one that is merely in use will do in time.
        if _NEVER_ADMITTED.search(said) and "insufficient unused quota" not in said:
            return f"Kueue can't admit it: {said}.\nCheck `queue`, or ask for no more than its quota.", True
        return f"suspended until its queue admits it{said and f': {said}'}", False

    def _kueue_workloads(self) -> list[Object]:
        for version in ("v1beta2", "v1beta1"):
            path = f"/apis/kueue.x-k8s.io/{version}/namespaces/{self._api.namespace}/workloads"
            if found := self._api.unless(404, "GET", path):
                return list(found["items"])
        return []

    def _judge(self, name: str, reason: str, stuck: bool) -> Status:
        if not stuck:
            self._stuck_since.pop(name, None)
            return Status(State.WAITING, reason)
        waited = time.monotonic() - self._stuck_since.setdefault(name, time.monotonic())
        return Status(State.CANNOT_START if waited >= PATIENCE_SECONDS else State.WAITING, reason)

    def _on_node(self, pod: Pod) -> tuple[str, bool]:
        reason, event = pod.waiting.get("reason"), self._last_event(pod.name)
        if event.get("reason") == "Pulling":
            # A failure stays in the pod's status during the next pull, which may take minutes and succeed.
            hopeless = reason in _FAILED_PULL and re.search("not found|denied|nauthorized", _cannot_pull(pod))
            return (_cannot_pull(pod), True) if hopeless else (f"pulling its image on {pod.node}", False)
        if reason in _FAILED_PULL:
            return _cannot_pull(pod), not _BUSY_REGISTRY.search(_cannot_pull(pod))
        if reason in _BAD_CONTAINER:
            return f"{pod.waiting.get('message')}.", True
        if event.get("reason") == "FailedMount":
            return f"{event['message'].strip()}. Check `volumes`.", bool(_BAD_MOUNT.search(event["message"]))
        if event.get("type") == "Warning":
            return event["message"], False
        return f"starting on {pod.node}", False

    def _unplaced(self, pod: Pod, nodes_needed: int) -> tuple[str, bool]:
        said = pod.condition("PodScheduled", "False").get("message", "").partition(" preemption:")[0]
        if not said:
            return f"waiting for the scheduler {pod.spec.get('schedulerName')}", False
        if _BAD_CLAIM.search(said):
            provisioning = any(
                self._last_event(volume["persistentVolumeClaim"]["claimName"]).get("reason")
                in ("Provisioning", "ExternalProvisioning")
                for volume in pod.spec["volumes"]
                if "persistentVolumeClaim" in volume
            )
            return f"{said} Check the claims in `volumes`.", not provisioning
        nodes = self._remembered("nodes", lambda: self._api.find("nodes"))
        growing = any(event.get("reason") in _NODE_ON_ITS_WAY for event in self._events(pod.name))
        if nodes is None or growing or self._settings.autoscaling:
            return said, False
        # The pods of one Job are alike, and it may have thousands.
        job = f"{pod.owner}/{pod.labels.get(ELEMENT_LABEL)}"
        obstacles = self._remembered(job, lambda: Counter(obstacle(pod.spec, node) for node in nodes)).copy()
        if (fitting := obstacles.pop("", 0)) >= nodes_needed:
            return said, False
        others = "".join(f"; {count} {why}" for why, count in obstacles.most_common(3))
        return (
            f"it is unschedulable: it needs {nodes_needed} of the cluster's {len(nodes)} nodes, "
            f"and {fitting} could hold its pod{others}.\n"
            "Ask for less, check `node_selector` and `tolerations`, "
            "or set `autoscaling: true` if nodes are added on demand."
        ), True

    def _last_event(self, name: str) -> Object:
        return max(self._events(name), key=_event_order, default={})

    def _events(self, name: str) -> list[Object]:
        """Return an object's events. One listing serves all the pods of a poll."""

        def by_object() -> dict[str, list[Object]]:
            found: dict[str, list[Object]] = {}
            for event in self._api.find("events", fields="reason!=Scheduled"):
                found.setdefault(event["involvedObject"].get("name", ""), []).append(event)
            return found

        return list((self._remembered("events", by_object) or {}).get(name, []))

    def _remembered(self, key: str, fetch: Callable[[], Any]) -> Any:
        """None without the permission, which costs a diagnosis but needn't stop the run."""
        if key not in self._cache or time.monotonic() - self._cache[key][0] > _CACHE_SECONDS:
            try:
                value = fetch()
            except Refused:
                value = None
            self._cache[key] = (time.monotonic(), value)
        return self._cache[key][1]


def is_lasting_refusal(message: str) -> bool:
    """Whether a pod that the server refused with these words would be refused however long it waited."""
    if quota := re.search(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)", message):
        asked, allowed = (dict(pair.split("=") for pair in part.split(",")) for part in quota.groups())
        return any(
            parse_quantity(asked.get(name, 0)) > parse_quantity(most) for name, most in allowed.items()
        )
    return "forbidden" in message or "is invalid" in message or "denied the request" in message


def _cannot_pull(pod: Pod) -> str:
    said = pod.waiting.get("message", "").rstrip(".")
    return f"its image can't be pulled ({pod.waiting.get('reason')}): {said}.\n{_IMAGE_ADVICE}"


def _event_order(event: Object) -> tuple[str, int]:
    """Stamps have whole seconds, so the order of writing settles a tie."""
    return event.get("lastTimestamp") or event.get("eventTime") or "", int(
        event["metadata"]["resourceVersion"]
    )
