"""The Toolkit's blueprint of a GKE cluster: a GPU pool with RDMA, and a Filestore that outlives it."""

import jinja2

from blocks.platforms import load_platform
from blocks.provision import local
from blocks.provision.fields import GKE_CLAIM, GKE_GIB, GKE_MACHINES, GKE_MOUNT, GkeFields, narrow_network
from blocks.provision.gcp_blueprint import LABEL, Blueprint, completed, module, modules_from
from jobs.contract.errors import Mistake

NETWORKS = "master_authorized_networks"
_GIB_IMAGE = "us-docker.pkg.dev/gce-ai-infra/gpudirect-gib/nccl-plugin-gib{}:v1.1.0"


def render(settings: GkeFields) -> Blueprint:
    groups = [
        {"group": "storage", "modules": _storage(settings)},
        {"group": "cluster", "modules": [*_control_plane(settings), *_pool(settings), *_add_ons(settings)]},
    ]
    blueprint = completed({"blueprint_name": LABEL, "deployment_groups": groups}, settings)
    authorized_networks(blueprint)
    return blueprint


def cluster_settings(blueprint: Blueprint) -> Blueprint:
    clusters = modules_from(blueprint, "scheduler/gke-cluster")
    if len(clusters) != 1:
        raise Mistake("provision.overrides must leave the blueprint one gke-cluster module.")
    settings: Blueprint = clusters[0].setdefault("settings", {})
    return settings


def authorized_networks(blueprint: Blueprint) -> list[str]:
    """Who may reach the control plane. Refuses overrides that would open it to strangers."""
    cluster = cluster_settings(blueprint)
    try:
        if cluster.get("gcp_public_cidrs_access_enabled"):
            raise ValueError("gcp_public_cidrs_access_enabled would open the control plane to anyone's VM")
        return sorted(narrow_network(each["cidr_block"]) for each in cluster.get(NETWORKS, []))
    except (KeyError, TypeError, ValueError) as error:
        raise Mistake(f"provision.overrides: {error}. Use provision.authorized_networks.") from error


def _storage(settings: GkeFields) -> list[Blueprint]:
    name = f"{settings.name}-gke"
    # All lie in 10.0.0.0/9, within which the module's firewall lets everything through.
    ranges = {"pods": "10.4.0.0/14", "services": "10.0.64.0/20"}
    secondary = [{"range_name": use, "ip_cidr_range": cidr} for use, cidr in ranges.items()]
    return [
        module(
            "network",
            "modules/network/vpc",
            network_name=name,
            subnetworks=[{"subnet_name": name, "subnet_region": settings.region, "subnet_ip": "10.0.0.0/18"}],
            secondary_ranges_list=[{"subnetwork_name": name, "ranges": secondary}],
            enable_iap_ssh_ingress=False,
        ),
        module("private_access", "modules/network/private-service-access", "network"),
        module(
            "files",
            "modules/file-system/filestore",
            *("network", "private_access"),
            local_mount=GKE_MOUNT,
            size_gb=settings.storage_gib,
        ),
    ]


def _control_plane(settings: GkeFields) -> list[Blueprint]:
    roles = ["logging.logWriter", "monitoring.metricWriter", "monitoring.viewer"]
    roles += ["stackdriver.resourceMetadata.writer", "artifactregistry.reader"]
    # An upgrade of the nodes would end the training on them.
    no_upgrades = {
        "name": "no-node-upgrades",
        "start_time": "2026-01-01T00:00:00Z",
        "exclusion_scope": "NO_MINOR_OR_NODE_UPGRADES",
        "exclusion_end_time_behavior": "UNTIL_END_OF_SUPPORT",
    }
    return [
        module("account", "modules/project/service-account", name="nodes", project_roles=roles),
        module(
            "cluster",
            "modules/scheduler/gke-cluster",
            *("network", "account"),
            version_prefix=f"{settings.version}.",
            release_channel="REGULAR",
            maintenance_exclusions=[no_upgrades],
            enable_private_endpoint=False,
            master_authorized_networks=[
                {"cidr_block": cidr, "display_name": LABEL} for cidr in settings.authorized_networks
            ],
            enable_dataplane_v2=True,
            enable_filestore_csi=True,
            system_node_pool_zones=[settings.zone],
            # The operators' own pods run there.
            system_node_pool_taints=[],
        ),
    ]


def _pool(settings: GkeFields) -> list[Blueprint]:
    machine = GKE_MACHINES[settings.machine_type]
    one_domain = {"type": "HIGH_THROUGHPUT", "accelerator_topology": "1x72"}
    placement = module(
        "placement",
        "modules/compute/resource-policy",
        name=f"{settings.name}-nvlink",
        workload_policy=one_domain,
    )
    reserved = {
        "consume_reservation_type": "SPECIFIC_RESERVATION",
        "specific_reservations": [{"name": settings.reservation}],
    }
    pool = module(
        "gpus",
        "modules/compute/gke-node-pool",
        *("cluster", "account", *["placement"] * settings.is_gb200),
        machine_type=settings.machine_type,
        guest_accelerator=[
            {"type": machine.accelerator, "count": load_platform(machine.platform).gpus_per_node}
        ],
        zones=[settings.zone],
        num_node_pools=settings.pools,
        static_node_count=settings.nodes // settings.pools,
        disk_type="hyperdisk-balanced",
        disk_size_gb=200,
        # A release channel demands it.
        auto_upgrade=True,
        # GKE then makes the RDMA network, and the Toolkit the ResourceClaimTemplate `default-rdma`.
        enable_dranet=True,
        **({"spot": True} if settings.spot else {"reservation_affinity": reserved}),
    )
    return [placement, pool] if settings.is_gb200 else [pool]


def _add_ons(settings: GkeFields) -> list[Blueprint]:
    installer = jinja2.Template(local.template("gib-installer.yaml.jinja")).render(
        accelerator=GKE_MACHINES[settings.machine_type].accelerator,
        image=_GIB_IMAGE.format("-arm64" * settings.is_gb200),
        folder=GKE_GIB,
    )
    return [
        module("volume", "modules/file-system/gke-persistent-volume", "cluster", "files", pvc_name=GKE_CLAIM),
        module(
            "nccl_plugin",
            "modules/management/kubectl-apply",
            "cluster",
            apply_manifests=[
                {"name": "pretrain-flows-gib", "namespace": "kube-system", "content": installer}
            ],
        ),
    ]
