"""The few things that we read from pods and workloads."""

import json
from dataclasses import dataclass
from datetime import datetime

from blocks.job import JobRef
from blocks.kubernetes.manifests import ELEMENT_LABEL, SUBMISSION_ANNOTATION
from blocks.kubernetes.pod_spec import CONTAINER, ID_LABEL, Object
from blocks.kubernetes.workloads import Kind, TrainJob, kind_of

_INDEX = "batch.kubernetes.io/job-completion-index"
_SILENCE_SECONDS = 30
_EPOCH = "1970-01-01T00:00:00Z"


@dataclass(frozen=True)
class _View:
    raw: Object

    @property
    def name(self) -> str:
        return str(self.raw["metadata"]["name"])

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.raw["metadata"].get("labels", {}))

    @property
    def owner(self) -> str:
        """The submission's id."""
        return self.labels[ID_LABEL]

    @property
    def spec(self) -> Object:
        return dict(self.raw["spec"])

    @property
    def status(self) -> Object:
        return dict(self.raw.get("status") or {})

    @property
    def deleted(self) -> bool:
        return "deletionTimestamp" in self.raw["metadata"]

    def condition(self, kind: str, value: str = "True") -> Object:
        conditions = self.status.get("conditions") or []
        return next((c for c in conditions if (c["type"], c["status"]) == (kind, value)), {})


class Pod(_View):
    @property
    def phase(self) -> str:
        return str(self.status.get("phase", "Pending"))

    @property
    def node(self) -> str:
        return str(self.spec.get("nodeName", ""))

    @property
    def index(self) -> int:
        if _INDEX in (annotations := self.raw["metadata"].get("annotations", {})):
            return int(annotations[_INDEX])
        is_worker = self.labels.get("training.kubeflow.org/replica-type") == "worker"
        return int(self.labels.get("training.kubeflow.org/replica-index", 0)) + is_worker

    @property
    def waiting(self) -> Object:
        """Why a container waits. One that an operator put in front of ours comes first."""
        containers = self.status.get("initContainerStatuses", []) + self.status.get("containerStatuses", [])
        return next((c["state"]["waiting"] for c in containers if "waiting" in c.get("state", {})), {})

    @property
    def terminated(self) -> Object:
        statuses = self.status.get("containerStatuses", [])
        ours = (c for c in statuses if c["name"] in (CONTAINER, TrainJob.container))
        return next((c.get("state", {}).get("terminated", {}) for c in ours), {})

    @property
    def times(self) -> tuple[float, float]:
        """When its container started and ended, or 0."""
        states = [each.get("state", {}) for each in self.status.get("containerStatuses", [])]
        state = self.terminated or next((each["running"] for each in states if "running" in each), {})
        # A container that never started has the year 1970 there, or nothing.
        started, ended = (
            datetime.fromisoformat(state.get(key) or _EPOCH).timestamp()
            for key in ("startedAt", "finishedAt")
        )
        return max(0.0, started), max(0.0, ended)

    @property
    def gave_up_on_master(self) -> bool:
        """A PyTorchJob's workers start behind a container that waits 200 s for the master's address."""
        waiters = (c for c in self.status.get("initContainerStatuses", []) if c["name"] == "init-pytorch")
        return any(c.get("state", {}).get("terminated", {}).get("exitCode") == 1 for c in waiters)

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def element(self, elements: tuple[int, ...]) -> int:
        return int(self.labels[ELEMENT_LABEL]) if ELEMENT_LABEL in self.labels else elements[self.index]

    def abandoned(self, now: float) -> bool:
        """Whether the pod's time to stop has run out on a silent node, where it would stay for ever."""
        if self.ended or not self.deleted:
            return False
        due = datetime.fromisoformat(self.raw["metadata"]["deletionTimestamp"])
        return now > due.timestamp() + _SILENCE_SECONDS


class Workload(_View):
    @property
    def kind(self) -> Kind:
        return kind_of(self.owner)

    @property
    def is_array(self) -> bool:
        return ELEMENT_LABEL not in self.labels

    @property
    def is_service(self) -> bool:
        return bool(self.spec.get("backoffLimit")) and "backoffLimitPerIndex" not in self.spec

    @property
    def outlives_nodes(self) -> bool:
        return bool(self.spec.get("backoffLimitPerIndex"))

    @property
    def pods_per_element(self) -> int:
        return 1 if self.is_array else self.kind.pod_count(self.spec)

    @property
    def suspended(self) -> bool:
        return self.kind.is_suspended(self.spec)

    def submission(self, prefix: str) -> JobRef | None:
        """The submission that it belongs to, with this object's elements alone.

        None if its name doesn't start with `prefix`, or if no annotation describes it. A job without one is
        still polled and cancelled by the id in its ledger entry.
        """
        if not (noted := self.raw["metadata"].get("annotations", {}).get(SUBMISSION_ANNOTATION)):
            return None
        job = JobRef(id=self.owner, **json.loads(noted))
        return job if job.name.startswith(prefix) else None

    @property
    def ended(self) -> bool:
        return any(map(self.condition, ("Complete", "Succeeded", "Failed")))

    def elements(self, elements: tuple[int, ...]) -> tuple[int, ...]:
        return elements if self.is_array else (int(self.labels[ELEMENT_LABEL]),)

    def succeeded(self, elements: tuple[int, ...]) -> set[int]:
        if self.condition("Complete") or self.condition("Succeeded"):
            return set(self.elements(elements))
        return self._listed("completedIndexes", elements)

    def failed(self, elements: tuple[int, ...]) -> set[int]:
        if self.condition("Failed") or self.condition("FailureTarget"):
            return set(self.elements(elements)) - self.succeeded(elements)
        return self._listed("failedIndexes", elements)

    def _listed(self, field: str, elements: tuple[int, ...]) -> set[int]:
        """The elements at an array's indexes, which are written as `1,3-5`."""
        spans = [span.split("-") for span in self.status.get(field, "").split(",") if span and self.is_array]
        return {element for span in spans for element in elements[int(span[0]) : int(span[-1]) + 1]}
