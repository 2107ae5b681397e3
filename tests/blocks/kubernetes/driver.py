"""Runs shell jobs on the test cluster through the block, as the flow would."""

import uuid
from pathlib import Path

from blocks.job import JobRef, JobSpec, State
from tests.clusters.kubernetes.lab import until

FOR_EVER = "echo started; sleep 3600"


class Driver:
    def __init__(self, namespace, settings):
        self.namespace, self.settings = namespace, settings
        self.connection = settings.connect()
        self.scheduler, self.files = self.connection.scheduler, self.connection.files

    def submit(self, script, name="", **options):
        token = uuid.uuid4().hex[:6]
        folder = f"{self.settings.workdir}/{token}"
        job = JobSpec(("sh", "-c", script), name=name or f"job-{token}", folder=folder, **options)
        return JobRef(id=self.scheduler.submit(job), name=job.name, folder=folder, elements=job.elements)

    def start(self, script, **options):
        job = self.submit(script, **options)
        self.scheduler.release(job)
        return job

    def running(self, script=FOR_EVER, **options):
        """Start a job, and wait until each of its nodes has printed `started`."""
        job = self.start(script, **options)
        count = len(job.elements) * options.get("nodes", 1)
        until(lambda: "".join(self.logs(job).values()).count("started") == count)
        until(lambda: all(status.state is State.RUNNING for status in self.poll(job).values()))
        return job

    def poll(self, job):
        return self.scheduler.poll([job])[job.id]

    def ended(self, job):
        def look():
            statuses = self.poll(job)
            return None if any(status.state.live for status in statuses.values()) else statuses

        return until(look)

    def logs(self, job):
        return {path.name: path.read_text() for path in sorted(Path(job.folder).glob("*.log"))}

    def exits(self, job):
        return {path.name: int(path.read_text()) for path in Path(job.folder).glob("[0-9]*.exit")}

    def pods(self, job):
        pods = self.namespace.get("pods", "--selector", f"pretrain-flows/id={job.id}")
        return sorted(pod["metadata"]["name"] for pod in pods)
