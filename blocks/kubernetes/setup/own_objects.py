"""What `setup` makes for pretrain-flows itself: the namespace, the roles and the pull secret.

These don't go through Helm, which would keep a copy of the key in its release.
"""

import yaml

from blocks.kubernetes.api import ROLE_FILE
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.pod_spec import Object, pull_secret
from blocks.secrets import resolve_secret

OURS = {"pretrain-flows/made-by": "setup"}
_ACCOUNT = "pretrain-flows"
_USUAL_SECRET = "pretrain-flows-ngc"


def own_objects(settings: KubernetesFields, namespace: str) -> list[Object]:
    """In the order in which to create them."""
    space = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}
    objects: list[Object] = [space, *yaml.safe_load_all(ROLE_FILE.read_text()), _node_reader(namespace)]
    if settings.ngc_key:
        login = pull_secret("", {}, resolve_secret(settings.ngc_key).get_secret_value())
        objects.append(login | {"metadata": {"name": settings.container.pull_secret or _USUAL_SECRET}})
    return [each | {"metadata": each["metadata"] | {"labels": OURS}} for each in objects]


def outdated_part(wanted: Object, found: Object) -> Object:
    """What to patch in an object that `setup` made: a role of an earlier release, or a key since replaced."""
    if not OURS.items() <= found["metadata"].get("labels", {}).items():
        return {}
    return {key: wanted[key] for key in ("rules", "data") if key in wanted and wanted[key] != found.get(key)}


def _node_reader(namespace: str) -> Object:
    """The role that drains nodes stays unbound: that is for the cluster's admins to grant."""
    group, role = "rbac.authorization.k8s.io", "pretrain-flows-nodes"
    return {
        "apiVersion": f"{group}/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": f"{role}-{namespace}"},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": _ACCOUNT, "namespace": namespace}],
    }
