"""What the jobs' pods and the helper pod have in common."""

import base64
import json
from importlib.resources import files
from typing import Any

from blocks.job import Container
from blocks.kubernetes.fields import KubernetesFields, Volume
from blocks.platforms import is_arm

Object = dict[str, Any]

ID_LABEL = "pretrain-flows/id"
"""On every object of one submission, or of one helper pod."""
NAME_LABEL = "pretrain-flows/name"
"""Shared by the submissions that are rivals for one attempt."""
_ARCHITECTURE = "kubernetes.io/arch"
CONTAINER = "pytorch"
"""Kubeflow accepts no other name."""
NO_SIDECAR = {"sidecar.istio.io/inject": "false"}
"""Kubeflow's namespaces add Istio's, which would keep a pod and its GPUs after our container has ended."""


def script(name: str) -> str:
    return files("data").joinpath("kubernetes", name).read_text()


def literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")


def given(**fields: Any) -> Object:
    """The fields that aren't empty."""
    return {name: value for name, value in fields.items() if value}


def own_labels(settings: KubernetesFields, identifier: str) -> dict[str, str]:
    return settings.labels | {"app.kubernetes.io/managed-by": "pretrain-flows", ID_LABEL: identifier}


def pod_spec(
    settings: KubernetesFields,
    identifier: str,
    image: Container,
    container: Object,
) -> Object:
    """A pod that is never restarted. `container` holds its one container's own fields."""
    volumes = settings.volumes
    sources = {f"volume-{number}": _source(volume) for number, volume in enumerate(volumes)}
    # A claim that is mounted twice must be declared once, or the pod never starts.
    names = {json.dumps(source): name for name, source in sources.items()}
    mounts = [
        given(
            name=names[json.dumps(_source(volume))],
            mountPath=volume.mount,
            subPath=volume.sub_path,
            readOnly=volume.read_only,
        )
        for volume in volumes
    ]
    shm = {"name": "shm", "emptyDir": given(medium="Memory", sizeLimit=settings.shm_size)}
    logins = [image.pull_secret or settings.container.pull_secret, settings.ngc_key and f"{identifier}-pull"]
    main = given(
        name=CONTAINER,
        image=image.image,
        imagePullPolicy=image.pull_policy,
        **container,
        securityContext=settings.security_context,
        terminationMessagePolicy="FallbackToLogsOnError",
        volumeMounts=[*mounts, {"name": "shm", "mountPath": "/dev/shm"}],
    )
    return {"restartPolicy": "Never", "enableServiceLinks": False} | given(
        containers=[main],
        volumes=[*({"name": name, **sources[name]} for name in names.values()), shm],
        imagePullSecrets=[{"name": name} for name in logins if name],
        serviceAccountName=settings.service_account,
        tolerations=tolerations(settings),
    )


def tolerations(settings: KubernetesFields) -> list[Object]:
    """Tolerate the user's taints and that of GPU nodes, which may be the only ones that reach the volume."""
    own = [given(**toleration.model_dump()) for toleration in settings.tolerations]
    # GKE taints its Arm nodes.
    keys = [settings.gpu_resource, *[_ARCHITECTURE] * is_arm(settings)]
    return [*own, *({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys)]


def node_selector(settings: KubernetesFields, asked: dict[str, str]) -> dict[str, str]:
    """Beside Arm GPU nodes there are mostly x86 ones, on which the jobs' packages wouldn't load."""
    return {_ARCHITECTURE: "arm64"} | asked if is_arm(settings) else asked


def secret(name: str, labels: dict[str, str], values: dict[str, str], kind: str = "Opaque") -> Object:
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "data": data}


def pull_secret(identifier: str, labels: dict[str, str], ngc_key: str) -> Object:
    auth = base64.b64encode(f"$oauthtoken:{ngc_key}".encode()).decode()
    login = {"auths": {"nvcr.io": {"username": "$oauthtoken", "password": ngc_key, "auth": auth}}}
    values = {".dockerconfigjson": json.dumps(login)}
    return secret(f"{identifier}-pull", labels, values, "kubernetes.io/dockerconfigjson")


def _source(volume: Volume) -> Object:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim}}
    if volume.host_path:
        return {"hostPath": {"path": volume.host_path}}
    server, _, path = volume.nfs.partition(":/")
    return {"nfs": {"server": server, "path": f"/{path}"}}
