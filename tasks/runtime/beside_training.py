"""Where a small job runs that must not wait for training to end."""

from dataclasses import replace

from blocks.containers import is_file
from blocks.job import Container, JobSpec, Resources
from jobs.contract.errors import Mistake
from tasks.runtime.run import Run


def beside_training(run: Run, stage: str, job: JobSpec) -> JobSpec:
    """On an idle node, or on the login node if training may need all of those."""
    try:
        # Training may need one idle node to recover.
        has_room = sum(node.state == "idle" for node in run.nodes.list(run.resources(stage).partition)) > 1
    except Mistake:
        has_room = True
    job = replace(job, resources=Resources(exclusive=False, cpus=0), on_login_node=not has_room)
    goes_online_there = job.needs_internet and getattr(run.cluster, "internet", "") == "login"
    if run.cluster.runs_on_host and (job.on_login_node or goes_online_there):
        container = run.cluster.container
        # A login node can't start a registry's image, and such a job needs only a few small packages.
        if container.image and container.runtime == "pyxis" and not is_file(container.image):
            return replace(job, container=Container())
    return job
