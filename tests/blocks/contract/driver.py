"""Drives any cluster through its protocols, as the runtime does."""

import time
import uuid
from dataclasses import replace

from blocks.job import JobRef, JobSpec, Resources
from blocks.job_logs import job_files
from tests.conftest import wait_for


def shell_job(script, *arguments, **options):
    return JobSpec(("sh", "-c", script, "sh", *arguments), **options)


def until_exists(name):
    """Shell that waits for a file in the job's folder."""
    return f"until [ -e {name} ]; do sleep 0.1; done"


class Driver:
    def __init__(self, cluster):
        self.cluster = cluster
        self.connection = cluster.connect()
        self.scheduler, self.files = self.connection.scheduler, self.connection.files
        self.nodes = self.connection.nodes
        self._submitted = []

    def place(self, job, name=""):
        token = uuid.uuid4().hex[:8]
        resources = self.cluster.overridden_by(job.resources or Resources())
        job = replace(
            job, name=name or f"pf-{token}", folder=f"{self.cluster.workdir}/{token}", resources=resources
        )
        self.files.write(f"{job.folder}/.keep", b"")
        return job

    def submit(self, job, name=""):
        job = self.place(job, name)
        held = JobRef(id=self.scheduler.submit(job), name=job.name, folder=job.folder, elements=job.elements)
        self._submitted.append(held)
        return held

    def start(self, job):
        held = self.submit(job)
        self.scheduler.release(held)
        return held

    def poll(self, job):
        return self.scheduler.poll([job])[job.id]

    def wait(self, job, condition):
        """The first statuses, by element, that meet the condition."""
        last = {}

        def met():
            time.sleep(0.15)
            last.update(self.poll(job))
            return condition(last) and last

        return wait_for(met, 180, last)

    def finish(self, job):
        return self.wait(job, lambda statuses: not any(status.state.live for status in statuses.values()))

    def run(self, job):
        started = self.start(job)
        self.finish(started)
        return started

    def text(self, job, name):
        return (self.files.read(f"{job.folder}/{name}") or b"").decode()

    def touch(self, job, name):
        self.files.write(f"{job.folder}/{name}", b"")

    def wait_for_file(self, job, name):
        wait_for(lambda: self.files.stat(f"{job.folder}/{name}"), 180, name)

    def log(self, job, element=0):
        return "".join(self._left(job, "log", element))

    def exit_codes(self, job, element=0):
        return [int(text) for text in self._left(job, "exit", element)]

    def _left(self, job, ending, element):
        names = job_files(self.files.list(job.folder), ending).get(element, [])
        return [self.text(job, name) for name in names]

    def close(self):
        for job in self._submitted:
            self.scheduler.cancel(job)
            self.scheduler.clean_up(job)
        self.connection.close()
