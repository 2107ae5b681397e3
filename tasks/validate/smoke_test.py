"""The job that tries what training needs, in the image that trains, and what its log says."""

from collections.abc import Sequence

from blocks.cluster import Finding
from blocks.job import JobSpec
from jobs.contract.events import TAG, parse_event
from jobs.contract.failures import Cause
from jobs.contract.placement import NETWORK_FIX
from tasks.provision.training_site import network_fix, training_container, training_python
from tasks.runtime.run import Run
from tasks.runtime.work import Ending
from tasks.validate.checks import Checks, resources_of

DEADLINE = 900
"""Long enough to pull a large image."""


def trial_job(run: Run, *parts: str) -> JobSpec:
    """Build the smoke test's job. With no `parts`, it tries them all."""
    return JobSpec(
        (training_python(run), "-m", "jobs.train.smoke_test", *parts),
        container=training_container(run),
        uses_gpus=not run.cluster.simulated,
        resources=resources_of(run).model_copy(update={"time_limit": DEADLINE}),
        env={NETWORK_FIX: network_fix(run)},
    )


def trial_parts(run: Run) -> list[str]:
    """A run that compiles nothing needs no compiler."""
    compiled = ["compiled step"] if run.settings.train.compile is not False else []
    return ["driver", "gloo", "NCCL", *compiled, "checkpoint"]


def findings_in(log: str) -> list[Finding]:
    """Return the log's findings up to the first failure, since later ones are its peers'."""
    events = [
        event for line in log.splitlines() if (event := parse_event(line)) and event["kind"] == "finding"
    ]
    found = [Finding(each["subject"], each["ok"], each["detail"], each["fix"]) for each in events]
    failed = next((finding for finding in found if not finding.ok), None)
    passed = [each for each in found if each.ok and not (failed and each.subject == failed.subject)]
    return passed + ([failed] if failed else [])


def failed_job(subject: str, ending: Ending, log: str, fix: str) -> Finding:
    """The finding of a test job that has given no account of its own."""
    if ending.cause == Cause.NOT_STARTED:
        return Finding(
            subject, False, "the test job didn't start in time", "The queue may be long: raise --wait."
        )
    lines = [line for line in log.splitlines() if line.strip() and TAG not in line][-3:]
    message = ending.message or "saw another folder than the flow does."
    return Finding(subject, False, "\n".join([f"the test job {message}", *lines]), fix)


def obstacle_to_training(checks: Checks, healthy: Sequence[str]) -> str:
    """Run the smoke test.

    On GPUs the other checks use neither torch's CUDA nor gloo, which saves go through.
    """
    run = checks.run
    size, obstacle = min(2, run.settings.train.nodes), ""
    # A second group tells a fault of the whole cluster from one of the first group's nodes.
    for number in range(min(2, len(healthy) // size)):
        group = tuple(healthy[number * size : (number + 1) * size])
        [result] = checks.on([group], f"trial-{number + 1}", trial_job(run, "driver", "gloo"), DEADLINE)
        if not (failed := [finding for finding in findings_in(result.log) if not finding.ok]):
            return ""
        obstacle = f"training's {failed[0].subject} fails: {failed[0].detail} {failed[0].fix}".rstrip(". ")
    return obstacle
