"""The mock cluster."""

import os
import shlex
import sys

from blocks.cluster import Connection
from blocks.job import JobSpec
from blocks.mock.fields import MockFields
from blocks.settings import ControllerHost, Training


class MockSettings(MockFields):
    """A cluster on this machine: jobs queue on named nodes and run as local processes."""

    def connect(self) -> Connection:
        from blocks.mock.cluster import connect

        return connect(self)

    def render(self, job: JobSpec) -> str:
        places = [",".join(nodes) for nodes in job.pinned.values()] or [f"any {job.nodes} of the nodes"]
        env = {**self.job_env(job), "PYTHONPATH": os.pathsep.join(job.python_path)}
        lines = [
            f"# {len(job.elements)} element(s), on {'; '.join(places)}",
            f"cd {shlex.quote(job.folder)}",
            *(f"unset {k}" if v is None else f"export {k}={shlex.quote(v)}" for k, v in env.items()),
            shlex.join(job.argv(self.interpreter())),
        ]
        return "\n".join(lines)

    def host_controller(self, connection: Connection, training: Training) -> ControllerHost:
        job, keys = (
            JobSpec((), service=True, python=sys.executable),
            self.model_dump(mode="json", exclude_unset=True),
        )
        return ControllerHost(job, keys, "on this machine", is_this_machine=True)
