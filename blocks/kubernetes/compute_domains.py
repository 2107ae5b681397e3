"""NVLink between pods: a job's ComputeDomain, whose channel lets its GPUs share memory across nodes."""

from blocks.kubernetes.pod_spec import Object

API_VERSION, RESOURCE = "resource.nvidia.com/v1beta1", "computedomains"
DOMAIN_LABELS = ("nvidia.com/gpu.clique", "cloud.google.com/gce-topology-subblock")
"""Those of NVIDIA's GPU Operator and of GKE for a node's NVLink domain."""


def compute_domain(name: str, labels: dict[str, str], nodes: int) -> Object:
    """NVIDIA's DRA driver makes a ResourceClaimTemplate of the same name from it, and removes it again."""
    spec = {"numNodes": nodes, "channel": {"resourceClaimTemplate": {"name": name}}}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": API_VERSION, "kind": "ComputeDomain", "metadata": metadata, "spec": spec}


def claim(pod: Object, templates: list[str]) -> None:
    """Give the pod's container the devices of these ResourceClaimTemplates."""
    names = {f"claim-{number}": template for number, template in enumerate(templates)}
    pod["resourceClaims"] = [{"name": name, "resourceClaimTemplateName": names[name]} for name in names]
    pod["containers"][0]["resources"]["claims"] = [{"name": name} for name in names]


def together(labels: dict[str, str]) -> Object:
    """An affinity that packs the pods with these labels into few domains.

    It isn't required: pods are placed one by one, and the first may take a domain with no room for the rest.
    """
    terms = [{"labelSelector": {"matchLabels": labels}, "topologyKey": key} for key in DOMAIN_LABELS]
    preferred = [{"weight": 100, "podAffinityTerm": term} for term in terms]
    return {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
