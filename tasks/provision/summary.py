"""The `provision` command as a run of one stage, and what it says at the end."""

import shlex
from typing import Any

from blocks.slurm.settings import SlurmSettings
from blocks.ssh.settings import SshSettings
from tasks.runtime.run import Run
from tasks.settings import RunSettings

SETTINGS = RunSettings(name="provision", stages=["provision"])


def summary(run: Run) -> dict[str, Any]:
    cluster = run.cluster
    return {
        "status": "done",
        "nodes": len(run.nodes.list()),
        "partition": cluster.partition,
        "image": cluster.container.image,
        "ssh": _ssh_command(cluster.ssh) if isinstance(cluster, SlurmSettings) and cluster.ssh.host else "",
    }


def _ssh_command(ssh: SshSettings) -> str:
    options = {
        "Port": ssh.port,
        "User": ssh.user,
        "IdentityFile": ssh.key_file and f'"{ssh.key_file}"',
        "UserKnownHostsFile": ssh.known_hosts and f'"{ssh.known_hosts}"',
        "ProxyJump": ssh.proxy_jump,
        "ProxyCommand": ssh.proxy_command,
    }
    return shlex.join(["ssh", *(f"-o{name}={value}" for name, value in options.items() if value), ssh.host])
