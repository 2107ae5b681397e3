"""A Slurm cluster. Each method imports its back end, so that a bad file is refused quickly."""

from collections.abc import Iterator

from blocks.cluster import Connection, Finding
from blocks.job import JobSpec
from blocks.settings import ControllerHost, Training
from blocks.slurm.fields import SlurmFields


class SlurmSettings(SlurmFields):
    """A Slurm cluster, reached over SSH or from its own login node."""

    @property
    def is_here(self) -> bool:
        return not (self.ssh.host or self.provision)

    def connect(self) -> Connection:
        from blocks.slurm.cluster import connect

        return connect(self)

    def render(self, job: JobSpec) -> str:
        from blocks.slurm.script import render

        return render(self, job)

    def check(self, connection: Connection) -> Iterator[Finding]:
        from blocks.slurm.check import check

        return check(self, connection)

    def host_controller(self, connection: Connection, training: Training) -> ControllerHost:
        from blocks.slurm.controller import host_controller

        return host_controller(self, connection, training)
