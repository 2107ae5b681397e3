"""Putting a Slurm cluster's connection together, over SSH or on the login node."""

import shutil
from collections.abc import Callable

from blocks.cluster import Connection, Files
from blocks.local_files import LocalFiles
from blocks.slurm.commands import Commands, shell_setup
from blocks.slurm.fields import SlurmFields
from blocks.slurm.nodes import SlurmNodes
from blocks.slurm.scheduler import SlurmScheduler
from blocks.ssh.shell import Shell
from blocks.ssh.streams import ProcessStream
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause


def connect(cluster: SlurmFields) -> Connection:
    if cluster.provision and not cluster.ssh.host:
        raise Mistake("The cluster's login node isn't known yet. Run `pretrain-flows provision` first.")
    shell, files, close = _over_ssh(cluster) if cluster.ssh.host else _here(cluster)
    try:
        if missing := shell.script('echo "$PF_MISSING_MODULES"').output.strip():
            raise Mistake(f"`module add {missing}` fails on {shell.name}. Correct `modules`.", Cause.MODULES)
    except BaseException:
        close()
        raise
    commands = Commands(shell)
    return Connection(
        SlurmScheduler(cluster, commands, files),
        files,
        SlurmNodes(commands, cluster.partition),
        close,
    )


def _here(cluster: SlurmFields) -> tuple[Shell, Files, Callable[[], None]]:
    # A login shell may reset the PATH, so it is used only to find Slurm or the `module` command.
    bash = ["bash", "--norc" if shutil.which("sbatch") and not cluster.modules else "-l"]
    shell = Shell("this machine", lambda: ProcessStream(bash), shell_setup(cluster.modules))
    return shell, LocalFiles(cluster.workdir), shell.close


def _over_ssh(cluster: SlurmFields) -> tuple[Shell, Files, Callable[[], None]]:
    from blocks.ssh.config import resolve
    from blocks.ssh.direct import DirectLink
    from blocks.ssh.files import SshFiles
    from blocks.ssh.master import MasterLink

    ssh = cluster.ssh
    link = MasterLink(ssh) if ssh.control_master or ssh.control_path else DirectLink(resolve(ssh))
    shell = Shell(link.name, link.open_shell, shell_setup(cluster.modules))

    def close() -> None:
        shell.close()
        link.close()

    return shell, SshFiles(shell, cluster.workdir), close
