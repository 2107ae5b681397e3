"""The configs that the `pcluster` command reads."""

import math

from blocks.provision.aws.account import Account, Reply
from blocks.provision.aws.lustre import MOUNT
from blocks.provision.aws.prerequisites import Foundation
from blocks.provision.fields import ParallelClusterFields
from blocks.provision.provisioner import PARTITION
from blocks.provision.shapes import merged
from jobs.contract.fingerprints import fingerprint
from jobs.contract.remote import split_s3

NODE_SCRIPT = "parallelcluster-node.sh"
SHAPE_TAG = "pretrain-flows:shape:"
_EVERYWHERE = "0.0.0.0/0"
_SHAPE = (
    *("nodes", "instance_type", "head_type", "os", "volume_gib", "efa", "placement_group"),
    *("capacity_reservation", "ami", "parent_ami", "subnet", "file_system", "mirror"),
)


def shape(settings: ParallelClusterFields) -> dict[str, str]:
    """Kept in the cluster's tags, as `pcluster` gives back the config only behind a signed link."""
    values = {name: str(getattr(settings, name)) for name in _SHAPE}
    values["ssh_from"] = settings.ssh_from or _EVERYWHERE
    values["idle_teardown"] = f"{settings.idle_teardown:.0f}s" if settings.idle_teardown else ""
    values["overrides"] = fingerprint(settings.overrides) if settings.overrides else ""
    return {name: value for name, value in values.items() if value}


def is_open_to_all(settings: ParallelClusterFields) -> bool:
    """Whether the whole internet could reach the head node's SSH, though nobody has asked for that."""
    return not settings.ssh_from and bool(settings.public_subnet or not settings.subnet)


def cluster_config(settings: ParallelClusterFields, foundation: Foundation, key_pair: str, ami: str) -> Reply:
    head = {
        "InstanceType": settings.head_type,
        "Networking": {
            "SubnetId": settings.public_subnet or foundation.public_subnet or foundation.subnet,
            "AdditionalSecurityGroups": [foundation.security_group],
        },
        "Ssh": {"KeyName": key_pair, "AllowedIps": settings.ssh_from or _EVERYWHERE},
        "LocalStorage": {"RootVolume": {"Size": settings.volume_gib}},
        **_set_up("head", foundation, settings.mirror),
    }
    storage = {"FsxLustreSettings": {"FileSystemId": foundation.file_system.id}}
    minutes = math.ceil(settings.idle_teardown / 60)
    scaling = {"SlurmSettings": {"ScaledownIdletime": minutes}} if minutes else {}
    config = {
        "Region": settings.region,
        "Image": {"Os": settings.os, **({"CustomAmi": ami} if ami else {})},
        "HeadNode": head,
        "Scheduling": {"Scheduler": "slurm", "SlurmQueues": [_queue(settings, foundation)], **scaling},
        "SharedStorage": [{"Name": "fsx", "MountDir": MOUNT, "StorageType": "FsxLustre", **storage}],
    }
    marks = [{"Key": SHAPE_TAG + name, "Value": value} for name, value in shape(settings).items()]
    return merged(config, settings.overrides) | {"Tags": Account(settings).tags + marks}


def image_id(settings: ParallelClusterFields) -> str:
    return f"{settings.name}-ami-{fingerprint(settings.parent_ami)}"


def image_config(settings: ParallelClusterFields, foundation: Foundation) -> Reply:
    return {
        "Region": settings.region,
        "Image": {"Tags": Account(settings).tags},
        "Build": {
            "InstanceType": settings.head_type,
            "ParentImage": settings.parent_ami,
            "SubnetId": foundation.subnet,
            "SecurityGroupIds": [foundation.security_group],
            "Tags": Account(settings).tags,
        },
    }


def _queue(settings: ParallelClusterFields, foundation: Foundation) -> Reply:
    reservation = {"CapacityReservationTarget": {"CapacityReservationId": settings.capacity_reservation}}
    nodes = {
        "Name": "node",
        "InstanceType": settings.instance_type,
        "MinCount": 0 if settings.idle_teardown else settings.nodes,
        "MaxCount": settings.nodes,
        "Efa": {"Enabled": settings.efa},
        **(reservation if settings.capacity_reservation else {}),
    }
    return {
        "Name": PARTITION,
        "CapacityType": "CAPACITY_BLOCK" if settings.capacity_block else "ONDEMAND",
        "ComputeResources": [nodes],
        "ComputeSettings": {"LocalStorage": {"RootVolume": {"Size": settings.volume_gib}}},
        "Networking": {
            "SubnetIds": [foundation.subnet],
            "AdditionalSecurityGroups": [foundation.security_group],
            # A Capacity Block is placed already, and a group of ours could put it out of reach.
            "PlacementGroup": {"Enabled": settings.placement_group and not settings.capacity_block},
        },
        **_set_up("compute", foundation, settings.mirror),
    }


def _set_up(node: str, foundation: Foundation, mirror: str) -> Reply:
    access: list[Reply] = [{"BucketName": foundation.bucket, "KeyName": f"{foundation.prefix}*"}]
    if mirror:
        bucket, keys = split_s3(f"{mirror.rstrip('/')}/*")
        access.append({"BucketName": bucket, "KeyName": keys, "EnableWriteAccess": True})
    return {
        "Iam": {"S3Access": access},
        "CustomActions": {"OnNodeConfigured": {"Script": foundation.scripts + NODE_SCRIPT, "Args": [node]}},
    }
