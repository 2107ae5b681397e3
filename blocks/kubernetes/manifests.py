"""From a job to the objects that run it. Nothing here needs a connection."""

import hashlib
import json
import math
import re
from dataclasses import dataclass

import yaml

from blocks.job import JobSpec
from blocks.kubernetes.fields import KubernetesFields, as_quantity
from blocks.kubernetes.pod_spec import (
    ID_LABEL,
    NAME_LABEL,
    NO_SIDECAR,
    Object,
    given,
    literal,
    own_labels,
    pod_spec,
    pull_secret,
    secret,
)
from blocks.platforms import job_environment, load_platform
from jobs.contract.errors import Mistake

ELEMENT_LABEL = "pretrain-flows/element"
"""On a Job that runs a single element, and on its pods. An array's pods are told apart by index."""
STATE_FOLDER = ".kubernetes"
"""In the job's folder: the wrapper, the manifests, and what the wrapper notes."""
SUBMISSION_ANNOTATION = "pretrain-flows/submission"
"""On each Job, and not on its pods: its submission's name and folder, and its own elements, as JSON."""
_PORT = 29500
_PYTORCHJOB_PREFIX = "pt-"


def job_id(settings: KubernetesFields, job: JobSpec) -> str:
    """Unique to the job's folder, and short enough for a host name such as `<id>-<element>-worker-<n>`."""
    prefix = _PYTORCHJOB_PREFIX if job.training and settings.train_as == "pytorchjob" else "pf-"
    readable = re.sub(r"[^a-z0-9]+", "-", job.name.lower().removeprefix("pf-"))[:28].strip("-") or "job"
    return f"{prefix}{readable}-{_digest(job.folder)[:12]}"


def job_resource(identifier: str) -> str:
    """The id tells, so that a job is found again after the cluster file has changed."""
    return "pytorchjobs" if identifier.startswith(_PYTORCHJOB_PREFIX) else "jobs"


def name_label(name: str) -> str:
    return _digest(name)[:32]


def is_array(settings: KubernetesFields, job: JobSpec) -> bool:
    """Whether one Indexed Job holds all the elements. Otherwise each gets an object of its own."""
    return job.nodes == 1 and not job.pinned and job_resource(job_id(settings, job)) == "jobs"


def render(settings: KubernetesFields, job: JobSpec) -> str:
    manifests = Manifests(settings, job)
    hidden = "not shown in a dry run"
    secrets = manifests.secrets(dict.fromkeys(job.secrets, hidden), hidden if settings.ngc_key else "")
    objects = [*secrets, *manifests.workload()]
    for manifest in objects:
        manifest["metadata"] |= given(namespace=settings.namespace)
    return yaml.dump_all(objects, Dumper=_PlainDumper, sort_keys=False, explicit_start=True, width=math.inf)


class _PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # kubectl reads y, n, 1e3 and 0o7 as booleans and numbers, which PyYAML would leave bare.
        doubtful = re.fullmatch(r"[yYnN]|[-+.\d].*", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"' if doubtful else None)


_PlainDumper.add_representer(str, _PlainDumper.represent_str)


@dataclass(frozen=True)
class Manifests:
    settings: KubernetesFields
    job: JobSpec

    @property
    def id(self) -> str:
        return job_id(self.settings, self.job)

    def secrets(self, variables: dict[str, str], ngc_key: str) -> list[Object]:
        found = [secret(self.id, self._labels(), variables)] if variables else []
        return found + ([pull_secret(self.id, self._labels(), ngc_key)] if ngc_key else [])

    def workload(self) -> list[Object]:
        """Everything but the secrets, in the order to create it."""
        job = self.job
        if job.mpi and max(map(job.node_count, job.elements)) * job.tasks_per_node > 1:
            raise Mistake(
                "This job needs MPI, which a stock Kubernetes cluster can't start. Run it on Slurm."
            )
        if is_array(self.settings, job):
            return [self._array()]
        if job_resource(self.id) == "pytorchjobs":
            return [self._pytorch_job(element) for element in job.elements]
        spans_nodes = any(job.node_count(element) > 1 for element in job.elements)
        return ([self._service()] if spans_nodes else []) + [self._gang(element) for element in job.elements]

    def _array(self) -> Object:
        count = len(self.job.elements)
        at_once = min(count, self.job.resources.max_parallel or count)
        spec = {"completions": count, "parallelism": at_once, "backoffLimitPerIndex": 0}
        return self._indexed_job(self._metadata(self.id), self._labels(), spec, self._pod(self.job.elements))

    def _gang(self, element: int) -> Object:
        """One element's pods. When one fails, the Job's controller ends the others."""
        name, nodes = self._name(element), self.job.node_count(element)
        pod = self._pod((element,)) | {"subdomain": self.id}
        spec = {"completions": nodes, "parallelism": nodes, "backoffLimit": 0}
        return self._indexed_job(self._metadata(name, element), self._labels(element), spec, pod)

    def _indexed_job(self, metadata: Object, labels: dict[str, str], spec: Object, pod: Object) -> Object:
        spec = {"completionMode": "Indexed", **spec, "template": self._template(labels, pod)}
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}

    def _pytorch_job(self, element: int) -> Object:
        name, labels = self._name(element), self._labels(element)
        pod = self._pod((element,), PF_MASTER_LEAVES_LAST="1")
        pod["containers"][0]["ports"] = [{"name": "pytorchjob-port", "containerPort": _PORT}]
        replicas = {
            role: {"replicas": count, "restartPolicy": "Never", "template": self._template(labels, pod)}
            for role, count in {"Master": 1, "Worker": self.job.node_count(element) - 1}.items()
            if count
        }
        # Left to its default, the operator lets a failed job's other pods run on.
        spec = {"runPolicy": {"cleanPodPolicy": "Running"}, "pytorchReplicaSpecs": replicas}
        metadata = self._metadata(name, element)
        return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": metadata, "spec": spec}

    def _service(self) -> Object:
        """Makes the pods' host names resolve, which torchrun and Gloo rely on."""
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {ID_LABEL: self.id}}
        metadata = {"name": self.id, "labels": self._labels()}
        return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}

    def _name(self, element: int) -> str:
        return self.id if len(self.job.elements) == 1 else f"{self.id}-{element}"

    def _labels(self, element: int | None = None) -> dict[str, str]:
        labels = own_labels(self.settings, self.id) | {NAME_LABEL: name_label(self.job.name)}
        return labels if element is None else labels | {ELEMENT_LABEL: str(element)}

    def _metadata(self, name: str, element: int | None = None) -> Object:
        job = self.job
        # Kueue's own webhook suspends what carries this label, until it is admitted.
        queue = {"kueue.x-k8s.io/queue-name": job.resources.queue}
        elements = job.elements if element is None else (element,)
        submission = {"name": job.name, "folder": job.folder, "elements": elements}
        annotations = {SUBMISSION_ANNOTATION: json.dumps(submission, separators=(",", ":"))}
        return {"name": name, "labels": self._labels(element) | given(**queue), "annotations": annotations}

    def _template(self, labels: dict[str, str], pod: Object) -> Object:
        # An autoscaler would otherwise evict the pod to empty a node that looks underused.
        keep = {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        }
        return {
            "metadata": {"labels": labels, "annotations": keep | NO_SIDECAR | self.settings.annotations},
            "spec": pod,
        }

    def _pod(self, elements: tuple[int, ...], **variables: str) -> Object:
        settings, job = self.settings, self.job
        image = job.container or settings.container
        if not image.image:
            raise Mistake("This job must run on the host, but on Kubernetes every job runs in a container.")
        command = ["sh", f"{job.folder}/{STATE_FOLDER}/wrapper.sh", *job.argv(settings.python or "python3")]
        container = {
            "command": [literal(word) for word in command],
            "env": self._variables(elements, variables),
            "resources": self._resources(),
        }
        on_host_network = settings.host_network and job.node_count(elements[0]) > 1
        return pod_spec(settings, self.id, image, container) | given(
            terminationGracePeriodSeconds=math.ceil(settings.grace_period),
            nodeSelector=job.resources.node_selector,
            affinity=self._affinity(elements[0]),
            schedulerName=settings.scheduler_name,
            priorityClassName=settings.priority_class,
            hostNetwork=on_host_network,
            dnsPolicy=on_host_network and "ClusterFirstWithHostNet",
        )

    def _variables(self, elements: tuple[int, ...], more: dict[str, str]) -> list[Object]:
        job, platform = self.job, load_platform(self.settings.platform)
        # NVIDIA's images would otherwise see every GPU of the node without having asked for one.
        hidden_gpus = {} if job.gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}
        wanted = {"PYTHONUNBUFFERED": "1"} | hidden_gpus | job_environment(self.settings, job)
        wanted = {name: value for name, value in wanted.items() if name not in job.secrets}
        nodes = job.node_count(elements[0])
        placement = given(
            # An array's are in a file, or each of its thousands of pods would carry them all.
            PF_ELEMENTS=len(elements) == 1 and str(elements[0]),
            PF_NODES=str(nodes),
            PF_PINNED=nodes > 1 and " ".join(job.pinned.get(elements[0], ())),
            PF_TASKS=str(job.tasks_per_node),
            PF_MASTER_PORT=str(_PORT),
            PF_GPUS=str(job.gpus),
            PF_CPUS=str(job.resources.cpus),
            PF_TIME_LIMIT=str(math.ceil(job.resources.time_limit)),
            PF_GRACE=str(math.ceil(self.settings.grace_period)),
            PF_PYTHON_PATH=":".join(job.python_path),
            PF_LIBRARY_PATH=":".join(platform.library_path),
            PF_TOPOLOGY_FILES="NCCL_TOPO_FILE" not in wanted and " ".join(platform.topology_files),
            PF_UNSET=" ".join(name for name, value in wanted.items() if value is None),
        )
        plain = {name: value for name, value in (wanted | placement | more).items() if value is not None}
        sources: dict[str, Object] = {
            "PF_NODE": {"fieldRef": {"fieldPath": "spec.nodeName"}},
            "PF_POD_IP": {"fieldRef": {"fieldPath": "status.podIP"}},
            **{name: {"secretKeyRef": {"name": self.id, "key": name}} for name in job.secrets},
        }
        return [
            *({"name": name, "value": literal(value)} for name, value in plain.items()),
            *({"name": name, "valueFrom": source} for name, source in sources.items()),
        ]

    def _resources(self) -> Object:
        job, settings = self.job, self.settings
        try:
            memory = given(memory=as_quantity(job.resources.memory))
        except ValueError as error:
            raise Mistake(f"resources.memory: {error}.") from error
        devices = {settings.gpu_resource: job.gpus, **settings.devices} if job.gpus else {}
        limits = memory | {name: str(count) for name, count in devices.items()}
        # Cores get no limit: throttling one rank stalls all the others.
        cpus = {"cpu": str(job.resources.cpus)} if job.resources.cpus else {}
        return given(requests=cpus | limits, limits=limits)

    def _affinity(self, element: int) -> Object:
        job = self.job
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        # A field's requirement takes a single value. Terms are alternatives, and all within one must hold.
        if job.pinned:
            terms = [{"matchFields": [_node_name("In", node)]} for node in job.pinned[element]]
        else:
            terms = (
                [{"matchFields": [_node_name("NotIn", node) for node in job.excluded]}]
                if job.excluded
                else []
            )
        shunned: Object = {}
        if job.resources.exclusive:
            shunned = {"matchExpressions": [{"key": NAME_LABEL, "operator": "Exists"}]}
        elif job.node_count(element) > 1:
            shunned = {"matchLabels": {ID_LABEL: self.id, ELEMENT_LABEL: str(element)}}
        apart = [{"labelSelector": shunned, "topologyKey": "kubernetes.io/hostname"}]
        return given(
            nodeAffinity=terms and {required: {"nodeSelectorTerms": terms}},
            podAntiAffinity=shunned and {required: apart},
        )


def _node_name(operator: str, node: str) -> Object:
    return {"key": "metadata.name", "operator": operator, "values": [node]}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
