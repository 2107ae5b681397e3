"""Trying a cluster the way a run will use it, so that each fault shows with its fix before a run pays."""

import shlex
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain

from blocks.cluster import Connection, Finding, finding_of
from blocks.connecting import connected
from blocks.job import Container, JobSpec
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.events import parse_event
from tasks.check.training import try_training
from tasks.runs.opening import new_report
from tasks.runtime.job_code import environment_command, flow_python, requirements
from tasks.runtime.run import Run
from tasks.runtime.stage import context_of
from tasks.runtime.work import Ending, Packages
from tasks.settings import RunSettings
from tasks.validate.smoke_test import failed_job, findings_in, trial_job, trial_parts

_LEAST_FREE_BYTES = 10**9
_PROBE_SECONDS = 900
"""Long enough to pull a large image."""
_SHARED_FIX = (
    "Set `workdir` to a folder that you can write to, on a disk that all nodes mount at the same path."
)


def check_cluster(
    cluster: ClusterSettings, start_within: float, training: RunSettings | None = None
) -> Iterator[Finding]:
    """Each finding as it is made. What rests on a failure isn't tried. `training` is tried last, if given."""
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(connected(cluster))
        except PretrainError as error:
            yield finding_of("connection", error, "Check the cluster file, and your network or VPN.")
            return
        yield Finding("connection", True, cluster.kind)
        try:
            yield from _with_connection(cluster, connection, start_within, training)
        except PretrainError as error:
            yield finding_of("cluster", error, "Fix that, and run the check again.")


def _with_connection(
    cluster: ClusterSettings, connection: Connection, start_within: float, training: RunSettings | None
) -> Iterator[Finding]:
    sound = True
    for finding in cluster.check(connection):
        sound &= finding.ok
        yield finding
    shape = {"train": training.train, "resources": training.resources} if training else {}
    settings = RunSettings(name=f"check-{uuid.uuid4().hex[:8]}", stages=["train"]).model_copy(update=shape)
    run = Run(settings, cluster, connection, new_report(settings))
    try:
        run.files.write(f"{run.dir}/probe", b"")
    except PretrainError as error:
        yield Finding("workdir", False, str(error), _SHARED_FIX)
        return
    try:
        yield _free_space(run)
        trial = _trial(run, start_within) if training else ()
        for finding in chain(_probes(run, start_within), trial) if sound else ():
            yield finding
            if not finding.ok:
                break
    finally:
        with suppress(PretrainError):
            for _, _, attempt in run.dispatcher.markers.announced():
                run.scheduler.cancel(attempt.job)
                run.scheduler.clean_up(attempt.job)
            run.files.remove(run.dir)


def _free_space(run: Run) -> Finding:
    free = run.files.free_bytes(run.cluster.workdir)
    enough = free >= _LEAST_FREE_BYTES
    fix = "" if enough else "Free some space, or move `workdir` to a larger disk."
    return Finding("free space", enough, f"{free / 1e9:,.1f} GB in {run.cluster.workdir}", fix)


def _probes(run: Run, start_within: float) -> Iterator[Finding]:
    image = "" if run.cluster.simulated else run.cluster.container.image
    on_host = Container() if run.cluster.runs_on_host else None
    yield _round_trip(run, "shared folder", on_host, start_within, _SHARED_FIX)
    if image and on_host:
        fix = "Check container.runtime, container.image and container.mounts, and the registry's login."
        yield _round_trip(run, "container", None, start_within, fix)
    yield _interpreter(run, bool(image), start_within)
    if on_host and not run.cluster.simulated:
        yield _controllers_python(run, "" if image else run.cluster.python, start_within)


def _controllers_python(run: Run, usual: str, start_within: float) -> Finding:
    """Only `--detach` needs it, so its lack fails no check."""
    python = run.cluster.model_dump()["controller"]["python"] or usual
    ending, log = _probe(
        run, JobSpec((*flow_python(python), "--version"), container=Container()), start_within
    )
    said = next(iter(log.strip().splitlines()[-1:]), "")
    return Finding("controller", True, said if ending.kind == "done" else f"--detach won't work here. {said}")


def _round_trip(
    run: Run, subject: str, container: Container | None, start_within: float, fix: str
) -> Finding:
    """A node must read what the flow wrote, and the flow what the node wrote."""
    token = uuid.uuid4().hex
    job = JobSpec(("sh", "-c", "cat token >copy && cat copy"), {"token": token}, container=container)
    ending, log = _probe(run, job, start_within)
    if ending.kind == "done" and token in log:
        return Finding(subject, True, f"a job on {', '.join(ending.nodes) or 'a node'} read and wrote there")
    return failed_job(subject, ending, log, fix)


def _interpreter(run: Run, in_container: bool, start_within: float) -> Finding:
    python = run.cluster.python or ("python3" if in_container else "")
    if run.cluster.simulated:
        python = python or sys.executable
    job = JobSpec(environment_command(python, "describe", run.dir, requirements()))
    ending, log = _probe(run, job, start_within)
    events = [event for line in log.splitlines() if (event := parse_event(line))]
    if ending.kind != "done" or not events:
        return failed_job(
            "interpreter", ending, log, "Set `python` to an interpreter of version 3.10 or newer."
        )
    found = events[-1]
    detail, lacking = f"{found['python']} is Python {found['version']}", found["lacking"]
    if not python:
        return Finding("interpreter", True, f"{detail}; the first run builds a venv with it")
    detail += f", with torch {found['torch']}" if found["torch"] else ""
    if not lacking:
        return Finding("interpreter", True, detail)
    if not in_container:
        fix = f"Run: {shlex.join([python, '-m', 'pip', 'install', *lacking])}"
        return Finding("interpreter", False, f"{detail}, and lacks packages", fix)
    if found["torch"] and (torch := [name for name in lacking if name.startswith("torch>")]):
        return Finding("interpreter", False, detail, f"Use a newer image: the jobs need {torch[0]}.")
    return Finding(
        "interpreter", True, f"{detail}; the first run adds {len(lacking)} packages beside the image"
    )


def _trial(run: Run, start_within: float) -> Iterator[Finding]:
    """Two nodes, unless the cluster has only one."""
    run.packages["train"], nodes = Packages(("torch",)), 2
    with suppress(Mistake):
        nodes = min(2, len(run.nodes.list(run.resources("train").partition)) or 2)
    job = replace(trial_job(run, *trial_parts(run)), nodes=nodes)
    survey = context_of(run, "train").survey(job, f"{run.dir}/trial", _PROBE_SECONDS, start_within)
    yield from findings_in(survey.logs[0])
    if survey.endings[0].kind != "done":
        fix = "Check train.image and train.python, or the cluster's own, and gpus_per_node."
        yield failed_job("training image", survey.endings[0], survey.logs[0], fix)
    else:
        yield from try_training(run, nodes, start_within)


def _probe(run: Run, job: JobSpec, start_within: float) -> tuple[Ending, str]:
    survey = context_of(run, "check").survey(
        job, f"{run.dir}/{uuid.uuid4().hex[:6]}", _PROBE_SECONDS, start_within
    )
    return survey.endings[0], survey.logs[0]
