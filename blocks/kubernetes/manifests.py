"""From a job to the objects that run it. Nothing here needs a connection."""

import hashlib
import json
import math
import re
from dataclasses import dataclass

import yaml

from blocks.job import JobSpec
from blocks.kubernetes.compute_domains import claim, compute_domain, together
from blocks.kubernetes.fields import KubernetesFields, as_quantity
from blocks.kubernetes.pod_spec import (
    ID_LABEL,
    NAME_LABEL,
    NO_SIDECAR,
    Object,
    given,
    literal,
    node_selector,
    own_labels,
    pod_spec,
    pull_secret,
    secret,
)
from blocks.kubernetes.workloads import JOB, KINDS, PORT, Gang, kind_of
from blocks.platforms import domain_size, job_environment, load_platform
from jobs.contract.errors import Mistake

ELEMENT_LABEL = "pretrain-flows/element"
"""On a Job that runs a single element, and on its pods. An array's pods are told apart by index."""
STATE_FOLDER = ".kubernetes"
"""In the job's folder: the wrapper, the manifests, and what the wrapper notes."""
SUBMISSION_ANNOTATION = "pretrain-flows/submission"
"""On each Job, and not on its pods: its submission's name and folder, and its own elements, as JSON."""
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_SERVICE_GRACE_SECONDS = 10
_LOST_NODE_SECONDS = 20
"""Left to its default, a pod stays on a silent node for 5 minutes."""


def job_id(settings: KubernetesFields, job: JobSpec) -> str:
    """Unique to the job's folder, and short enough for a host name such as `<id>-<element>-worker-<n>`."""
    prefix = (KINDS[settings.train_as] if job.training else JOB).prefix
    readable = re.sub(r"[^a-z0-9]+", "-", job.name.lower().removeprefix("pf-"))[:28].strip("-") or "job"
    return f"{prefix}{readable}-{_digest(job.folder)[:12]}"


def name_label(name: str) -> str:
    return _digest(name)[:32]


def is_array(settings: KubernetesFields, job: JobSpec) -> bool:
    """Whether one Indexed Job holds all the elements. Otherwise each gets an object of its own."""
    return job.nodes == 1 and not job.pinned and kind_of(job_id(settings, job)) is JOB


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
        if job.service:
            return [self._kept_running()]
        if is_array(self.settings, job):
            return [self._array()]
        kind = kind_of(self.id)
        # Kubeflow's operators make their own.
        needs_service = kind is JOB and any(job.node_count(element) > 1 for element in job.elements)
        objects = [each for element in job.elements for each in kind.objects(self._gang(element))]
        domains = [
            compute_domain(self._name(element), self._labels(element), job.node_count(element))
            for element in job.elements
            if self._uses_nvlink(element)
        ]
        return ([self._service()] if needs_service else []) + domains + objects

    def _uses_nvlink(self, element: int) -> bool:
        return bool(domain_size(self.settings) and self.job.gpus and self.job.node_count(element) > 1)

    def _claims(self, element: int) -> list[str]:
        spans_nodes = bool(self.job.gpus) and self.job.node_count(element) > 1
        return self.settings.resource_claims * spans_nodes + [self._name(element)] * self._uses_nvlink(
            element
        )

    def _array(self) -> Object:
        count, metadata = len(self.job.elements), self._metadata(self.id)
        at_once = min(count, self.job.resources.max_parallel or count)
        if self.job.resources.queue and at_once > 1:
            # Otherwise Kueue admits an array only whole, and one that is larger than the quota never.
            metadata["annotations"]["kueue.x-k8s.io/job-min-parallelism"] = "1"
        return JOB.array(
            metadata, self._template(self._labels(), self._pod(self.job.elements)), count, at_once
        )

    def _kept_running(self) -> Object:
        """Build a service's workload.

        Its pod lacks the label that marks a node as busy for exclusive jobs.
        """
        pod: Object = self._pod((0,), PF_SERVICE="1") | {
            "restartPolicy": "OnFailure",
            "serviceAccountName": self.settings.controller.service_account,
            "terminationGracePeriodSeconds": _SERVICE_GRACE_SECONDS,
        }
        pod["tolerations"] += [
            {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
            for key in ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
        ]
        template = self._template(own_labels(self.settings, self.id), pod)
        return JOB.service(self._metadata(self.id), template)

    def _gang(self, element: int) -> Gang:
        kind = kind_of(self.id)
        pod = self._pod((element,), **kind.variables) | ({"subdomain": self.id} if kind is JOB else {})
        template = self._template(self._labels(element), pod)
        return Gang(
            self._metadata(self._name(element), element),
            template,
            self.job.node_count(element),
            self.job.outlives_nodes,
        )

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
        queue = {_QUEUE_LABEL: job.resources.queue}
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
        spec = pod_spec(settings, self.id, image, container)
        if job.reserved:
            spec["tolerations"].append({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"})
        if templates := self._claims(elements[0]):
            claim(spec, templates)
        if job.training and settings.local_disk:
            _mount_local_disk(spec, settings.local_disk)
        return spec | given(
            terminationGracePeriodSeconds=math.ceil(settings.grace_period),
            nodeSelector=node_selector(settings, job.resources.node_selector),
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
            PF_OUTLIVES=job.outlives_nodes and "1",
            PF_TASKS=str(job.tasks_per_node),
            PF_MASTER_PORT=str(PORT),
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
        is_packed = self._uses_nvlink(element) and not job.pinned
        return given(
            nodeAffinity=terms and {required: {"nodeSelectorTerms": terms}},
            podAffinity=is_packed and together({ID_LABEL: self.id, ELEMENT_LABEL: str(element)}),
            podAntiAffinity=shunned and {required: apart},
        )


def _mount_local_disk(pod: Object, path: str) -> None:
    mounts = pod["containers"][0]["volumeMounts"]
    if not any(mount["mountPath"] == path for mount in mounts):
        pod["volumes"].append({"name": "local-disk", "hostPath": {"path": path, "type": "DirectoryOrCreate"}})
        mounts.append({"name": "local-disk", "mountPath": path})


def _node_name(operator: str, node: str) -> Object:
    return {"key": "metadata.name", "operator": operator, "values": [node]}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
