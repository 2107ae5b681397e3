"""Putting a Slurm cluster's connection together, over SSH or on the login node."""

import shutil
from contextlib import ExitStack
from typing import TYPE_CHECKING

from blocks.cluster import Connection, Files
from blocks.local_files import LocalFiles
from blocks.slurm.commands import Commands, shell_setup
from blocks.slurm.nodes import SlurmNodes
from blocks.slurm.scheduler import SlurmScheduler
from blocks.ssh.shell import Shell
from blocks.ssh.streams import ProcessStream
from jobs.contract.errors import Mistake

if TYPE_CHECKING:
    from blocks.slurm.settings import SlurmSettings


def connect(cluster: "SlurmSettings") -> Connection:
    if cluster.provision and not cluster.ssh.host:
        raise Mistake("The cluster's login node isn't known yet. Run `pretrain-flows provision` first.")
    with ExitStack() as stack:
        shell, files = _over_ssh(cluster, stack) if cluster.ssh.host else _here(cluster)
        stack.callback(shell.close)
        if missing := shell.script('echo "$PF_MISSING_MODULES"').output.strip():
            raise Mistake(f"`module add {missing}` fails on {shell.name}. Correct `modules`.", "modules")
        commands = Commands(shell)
        scheduler = SlurmScheduler(cluster, commands, files)
        return Connection(scheduler, files, SlurmNodes(commands, cluster.partition), stack.pop_all().close)


def _here(cluster: "SlurmSettings") -> tuple[Shell, Files]:
    # A login shell may reset the PATH, so it is used only to find Slurm or the `module` command.
    bash = ["bash", "--norc" if shutil.which("sbatch") and not cluster.modules else "-l"]
    return Shell("this machine", lambda: ProcessStream(bash), shell_setup(cluster.modules)), LocalFiles()


def _over_ssh(cluster: "SlurmSettings", stack: ExitStack) -> tuple[Shell, Files]:
    from blocks.ssh.config import resolve
    from blocks.ssh.direct import DirectLink
    from blocks.ssh.files import SftpFiles
    from blocks.ssh.master import MasterLink

    ssh = cluster.ssh
    link = MasterLink(ssh) if ssh.control_master or ssh.control_path else DirectLink(resolve(ssh))
    stack.callback(link.close)
    shell = Shell(link.name, link.open_shell, shell_setup(cluster.modules))
    files = SftpFiles(link, shell)
    stack.callback(files.close)
    return shell, files
