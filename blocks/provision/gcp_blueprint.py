"""The blueprint that Google's Cluster Toolkit deploys."""

import copy
import hashlib
import re
from pathlib import Path
from typing import Any

import yaml

from blocks.provision.fields import GcpSettings, GcpToolkitFields
from blocks.provision.provisioner import PARTITION
from blocks.provision.shapes import merged
from jobs.contract.errors import Mistake

Blueprint = dict[str, Any]
LABEL = "pretrain-flows"
_STORAGE = re.compile(r"file-system/(?!gke-persistent-volume)")
"""A PersistentVolume only points to storage, and goes with its cluster."""
_SLURM_NAME = "slurm_cluster_name"
_SLURM = "community/modules/{}/schedmd-slurm-gcp-v6-{}"


def render(settings: GcpToolkitFields) -> Blueprint:
    return completed(_read(settings.blueprint) if settings.blueprint else _default(settings), settings)


def completed(base: Blueprint, settings: GcpSettings) -> Blueprint:
    """The blueprint with the user's overrides, and with the variables by which it is found again."""
    ours = {
        "project_id": settings.project,
        "deployment_name": settings.name,
        "region": settings.region,
        "zone": settings.zone,
        "labels": {LABEL: settings.name},
    }
    blueprint = merged(merged(base, settings.overrides), {"vars": ours})
    try:
        split_groups(blueprint)
    except (KeyError, TypeError) as error:
        raise Mistake(
            "A blueprint needs deployment_groups, each with a group and modules with a source."
        ) from error
    return blueprint


def with_own_slurm_name(blueprint: Blueprint) -> Blueprint:
    """The Toolkit deletes nodes by their Slurm cluster's name, by default the deployment's, cut short."""
    name, named = blueprint["vars"]["deployment_name"], copy.deepcopy(blueprint)
    if _shortened(name) != name and _SLURM_NAME not in named["vars"]:
        # Older Toolkits allow 10 letters and digits.
        own = _shortened(name)[:4] + hashlib.sha256(name.encode()).hexdigest()[:6]
        for controller in _controllers(named):
            controller.setdefault("settings", {}).setdefault(_SLURM_NAME, own)
    return named


def slurm_names(blueprint: Blueprint) -> set[str]:
    usual = blueprint["vars"].get(_SLURM_NAME) or _shortened(blueprint["vars"]["deployment_name"])
    return {controller.get("settings", {}).get(_SLURM_NAME, usual) for controller in _controllers(blueprint)}


def _shortened(name: str) -> str:
    return re.sub(r"^[^a-z]*|[^a-z0-9]", "", name.lower())[:10]


def _controllers(blueprint: Blueprint) -> list[Blueprint]:
    return modules_from(blueprint, r"slurm-gcp-v\d+-controller")


def modules_from(blueprint: Blueprint, source: str) -> list[Blueprint]:
    modules = (each for group in blueprint["deployment_groups"] for each in group["modules"])
    return [each for each in modules if re.search(source, each["source"])]


def split_groups(blueprint: Blueprint) -> tuple[list[Blueprint], list[Blueprint]]:
    """The groups that hold storage or that it may stand on, and those after them."""
    groups = blueprint["deployment_groups"]
    stores = [any(_STORAGE.search(each["source"]) for each in group["modules"]) for group in groups]
    kept = max((index + 1 for index, has_storage in enumerate(stores) if has_storage), default=0)
    return groups[:kept], groups[kept:]


def _read(path: str) -> Blueprint:
    try:
        return dict(yaml.safe_load(Path(path).expanduser().read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise Mistake(f"Can't read the blueprint {path}: {error}") from error


def module(name: str, source: str, /, *use: str, **settings: Any) -> Blueprint:
    return {"id": name, "source": source, "use": list(use), "settings": settings}


def _default(settings: GcpToolkitFields) -> Blueprint:
    storage = [
        module("network", "modules/network/vpc"),
        module("private_access", "modules/network/private-service-access", "network"),
        module(
            "home",
            "modules/file-system/filestore",
            *("network", "private_access"),
            local_mount="/home",
            size_gb=settings.storage_gib,
        ),
    ]
    cluster = [
        module(
            "nodes",
            _SLURM.format("compute", "nodeset"),
            "network",
            machine_type=settings.machine_type,
            node_count_static=0 if settings.idle_teardown else settings.nodes,
            node_count_dynamic_max=settings.nodes if settings.idle_teardown else 0,
            bandwidth_tier="gvnic_enabled",
            disk_type="pd-ssd",
            disk_size_gb=200,
            allow_automatic_updates=False,
            **({"reservation_name": settings.reservation} if settings.reservation else {}),
        ),
        module(
            "partition",
            _SLURM.format("compute", "partition"),
            "nodes",
            partition_name=PARTITION,
            is_default=True,
            exclusive=False,
            **({"suspend_time": round(settings.idle_teardown)} if settings.idle_teardown else {}),
        ),
        module("login", _SLURM.format("scheduler", "login"), "network", machine_type="n2-standard-4"),
        module(
            "controller",
            _SLURM.format("scheduler", "controller"),
            *("network", "partition", "home", "login"),
            enable_slurm_auth=True,
            # A cluster file can't name a home folder, as OS Login chooses the user's name.
            controller_startup_script="#!/bin/bash\ninstall -d -m 1777 /home/shared\n",
        ),
    ]
    groups = [{"group": "storage", "modules": storage}, {"group": "cluster", "modules": cluster}]
    return {"blueprint_name": LABEL, "deployment_groups": groups}
