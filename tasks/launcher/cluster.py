"""The cluster file that stands for a launcher's `cluster` group, container and variables."""

import re
from typing import Any

from jobs.contract.errors import Mistake
from tasks.launcher.conf import Conf

_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)($|_)", re.IGNORECASE)
_SAME_IN_SLURM = ("partition", "account", "qos", "reservation", "constraint", "exclusive")
_SBATCH_OPTIONS = ("nodelist", "exclude", "comment", "wckey")
_NETWORKS = "k8s.v1.cni.cncf.io/networks"


def cluster_file(conf: Conf) -> dict[str, Any]:
    kind = conf.take("cluster_type", "bcm")
    if "cluster._target_" in conf.values:
        particular = _kubernetes(conf) | _kubernetes_v2(conf)
    elif kind == "k8s":
        particular = _kubernetes(conf) | _kubernetes_v1(conf)
    elif kind == "bcm":
        particular = _slurm(conf)
    else:
        raise Mistake(f"cluster_type is {kind}, and only bcm (Slurm) and k8s can be imported.")
    shared = {"workdir": conf.take("base_results_dir"), "python": "python3", "env": _variables(conf)}
    return {"kind": particular["kind"]} | shared | particular


def secrets(conf: Conf) -> dict[str, str]:
    """References in place of the variables that hold secrets, which must never be written down."""
    names = [name for name, value in conf.section("env_vars").items() if value and _SECRET.search(name)]
    for name in names:
        conf.leave_out(f"env_vars.{name}", f"It looks like a secret. Export {name} where you start the run.")
    return {name: f"env:{name}" for name in names}


def training_nodes(conf: Conf) -> list[str]:
    """Arguments for sbatch that choose nodes. They suit training alone, whose job has that many."""
    values = {name: conf.take(f"cluster.{name}", "") for name in _SBATCH_OPTIONS}
    return [f"--{name}={','.join(map(str, _as_list(value)))}" for name, value in values.items() if value]


def _variables(conf: Conf) -> dict[str, str]:
    conf.skip("env_vars")
    hidden, variables = secrets(conf), {}
    for name, value in conf.section("env_vars").items():
        if value is None or name in hidden:
            continue
        if re.search("[$`]", str(value)):
            conf.leave_out(f"env_vars.{name}", "No shell expands values here. Write it out under `env`.")
        else:
            variables[name] = str(value)
    return variables


def _slurm(conf: Conf) -> dict[str, Any]:
    folders = [conf.take(key, "") for key in ("launcher_scripts_path", "data_dir", "base_results_dir")]
    mounts = [mount for mount in (*folders, *_as_list(conf.take("container_mounts", []))) if mount]
    conf.leave_out_if_set("cluster.job_name_prefix", "Jobs are named pf-RUN-STAGE.")
    return {
        "kind": "slurm",
        **{name: conf.take(f"cluster.{name}", None) for name in _SAME_IN_SLURM},
        **_gpus(conf),
        "memory": str(conf.take("cluster.mem", "")),
        # Our jobs never mount the home folder.
        "srun_args": [
            word for word in conf.take("cluster.srun_args", []) if word != "--no-container-mount-home"
        ],
        "container": {"image": conf.take("container"), "mounts": list(dict.fromkeys(mounts))},
    }


def _gpus(conf: Conf) -> dict[str, Any]:
    devices = conf.number("training.trainer.devices")
    if gres := re.fullmatch(r"gpu:(?:([^:,]+):)?(\d+)", str(conf.values.get("cluster.gres"))):
        conf.skip("cluster.gres")
        return {"gpus_per_node": int(gres[2]), "gpu_request": "gres", "gpu_type": gres[1]}
    per_task = conf.number("cluster.gpus_per_task", 0)
    if count := conf.take("cluster.gpus_per_node", per_task * devices):
        return {"gpus_per_node": count}
    return {"gpus_per_node": devices, "gpu_request": "none"}


def _kubernetes(conf: Conf) -> dict[str, Any]:
    for key in ("launcher_scripts_path", "data_dir"):
        conf.skip(key)
    if any(_as_list(conf.take("container_mounts", []))):
        conf.leave_out("container_mounts", "The launcher ignores it on Kubernetes. Add it to `volumes`.")
    return {
        "kind": "kubernetes",
        "namespace": conf.take("cluster.namespace", ""),
        "gpus_per_node": conf.take("training.trainer.devices"),
        "container": {"image": conf.take("container"), "pull_secret": conf.take("cluster.pull_secret", "")},
        "shm_size": str(conf.take("cluster.shm_size", "")),
        "train_as": "pytorchjob",
    }


def _kubernetes_v1(conf: Conf) -> dict[str, Any]:
    server = conf.take("cluster.volumes.nfs.server", conf.take("cluster.nfs_server", ""))
    export = conf.take("cluster.volumes.nfs.path", conf.take("cluster.nfs_path", ""))
    host_path = conf.take("cluster.volumes.hostPath.path", "")
    claim = conf.take("cluster.volumes.persistentVolumeClaim.claimName", "")
    sub_path = conf.take("cluster.volumes.persistentVolumeClaim.subPath", "")
    conf.skip("cluster.volumes.hostPath.type")
    volumes = [
        server and {"nfs": f"{server}:{export}", "mount": export},
        host_path and {"host_path": host_path, "mount": host_path},
        claim and {"claim": claim, "sub_path": sub_path, "mount": f"/{sub_path}"},
    ]
    names, counts = (_as_list(conf.take(f"cluster.ib_{key}", [])) for key in ("resource_name", "count"))
    return {
        "volumes": [volume for volume in volumes if volume],
        "devices": {name: count for name, count in zip(names, counts, strict=False) if str(count) != "0"},
        "annotations": {_NETWORKS: conf.take("cluster.ib_network_annotation", "")},
        "security_context": {"capabilities": {"add": ["IPC_LOCK"]}},
    }


def _kubernetes_v2(conf: Conf) -> dict[str, Any]:
    conf.skip("cluster._target_")
    conf.skip("cluster.ib_interfaces.resources")
    found: dict[str, Any] = {"volumes": []}
    for name in dict.fromkeys(key.partition(".")[0] for key in conf.section("cluster.volumes")):
        key = f"cluster.volumes.{name}"
        if conf.values.get(f"{key}.mount_path") == "/dev/shm":
            found["shm_size"] = conf.take(f"{key}.empty_dir.size_limit", "")
            conf.skip(key)
        elif volume := _volume_v2(conf, key):
            found["volumes"].append(volume)
    return found | {
        "devices": conf.section("cluster.ib_interfaces.resources"),
        "annotations": {_NETWORKS: conf.take("cluster.ib_interfaces.annotation", "")},
        "scheduler_name": conf.take("cluster.scheduler", ""),
        "service_account": conf.take("cluster.service_account", ""),
        "security_context": {"capabilities": {"add": conf.take("cluster.capabilities", ["IPC_LOCK"])}},
    }


def _volume_v2(conf: Conf, key: str) -> dict[str, Any]:
    server, export = conf.take(f"{key}.nfs.server", ""), conf.take(f"{key}.nfs.path", "")
    host_path, sub_path = conf.take(f"{key}.host_path.path", ""), conf.take(f"{key}.sub_path", "")
    claim = conf.take(f"{key}.persistent_volume_claim.claim_name", "")
    conf.skip(f"{key}.host_path.type")
    if not (server or host_path or claim):
        return {}
    mirrored = export or host_path or (sub_path and f"/{sub_path}")
    mount = conf.take(f"{key}.mount_path", mirrored) if mirrored else conf.take(f"{key}.mount_path")
    nfs = server and f"{server}:{export}"
    return {"claim": claim, "host_path": host_path, "nfs": nfs, "mount": mount, "sub_path": sub_path}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
