"""What HyperPod is asked to create, and what its lifecycle scripts are told."""

import json
from functools import cache
from typing import Any

import botocore.session
from botocore.validate import ParamValidator

from blocks.provision.aws import lifecycle
from blocks.provision.aws.account import Account, Reply
from blocks.provision.aws.prerequisites import Foundation
from blocks.provision.fields import HyperPodFields
from blocks.provision.provisioner import PARTITION
from blocks.provision.shapes import merged
from jobs.contract.errors import Mistake

CONTROLLER, LOGIN, WORKERS = "controller", "login", "workers"
PARAMETERS_FILE = "provisioning_parameters.json"


def cluster_request(settings: HyperPodFields, foundation: Foundation) -> Reply:
    """The arguments of CreateCluster, checked against AWS's own model of them."""
    shared = {
        "LifeCycleConfig": {"SourceS3Uri": foundation.scripts, "OnCreate": lifecycle.ENTRY},
        "ExecutionRole": settings.role or foundation.role,
        "ThreadsPerCore": 1,
        "InstanceStorageConfigs": [{"EbsVolumeConfig": {"VolumeSizeInGB": settings.volume_gib}}],
    }
    plan = {"TrainingPlanArn": settings.training_plan} if settings.training_plan else {}
    groups = [
        {"InstanceGroupName": name, "InstanceType": instance_type, "InstanceCount": count, **more}
        for name, instance_type, count, more in (
            (CONTROLLER, settings.controller_type, 1, {}),
            (LOGIN, settings.login_type, 1, {}),
            (WORKERS, settings.instance_type, settings.nodes, plan),
        )
        if instance_type
    ]
    network = {"Subnets": [foundation.subnet], "SecurityGroupIds": [foundation.security_group]}
    request = merged({"InstanceGroups": groups, "VpcConfig": network}, settings.overrides)
    groups = request.get("InstanceGroups")
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise Mistake(
            "provision.overrides: InstanceGroups is a list of groups, each with its InstanceGroupName."
        )
    # A group that the overrides add is set up like the others.
    request["InstanceGroups"] = [group | merged(shared, group) for group in groups]
    return _checked(request | {"ClusterName": settings.name, "Tags": Account(settings).tags})


def script_parameters(request: Reply, foundation: Foundation) -> str:
    names = [group["InstanceGroupName"] for group in request["InstanceGroups"]]
    parameters = {
        "version": "1.0.0",
        "workload_manager": "slurm",
        "controller_group": CONTROLLER,
        **({"login_group": LOGIN} if LOGIN in names else {}),
        "worker_groups": [
            {"instance_group_name": name, "partition_name": PARTITION if name == WORKERS else name}
            for name in names
            if name not in (CONTROLLER, LOGIN)
        ],
        "fsx_dns_name": foundation.file_system.dns_name,
        "fsx_mountname": foundation.file_system.mount_name,
    }
    return json.dumps(parameters, indent=1)


def shape(cluster: Reply) -> dict[str, str]:
    """Describe the instance groups of a request, or of a cluster that exists."""
    return {
        f"the group {group['InstanceGroupName']}": (
            f"{group.get('InstanceCount', group.get('TargetCount'))} x {group.get('InstanceType')}"
        )
        for group in cluster["InstanceGroups"]
    }


@cache
def _request_model() -> Any:
    service = botocore.session.get_session().get_service_model("sagemaker")
    return service.operation_model("CreateCluster").input_shape


def _checked(request: Reply) -> Reply:
    findings = ParamValidator().validate(request, _request_model())
    if findings.has_errors():
        raise Mistake(f"HyperPod wouldn't take this `provision` section:\n{findings.generate_report()}")
    return request
