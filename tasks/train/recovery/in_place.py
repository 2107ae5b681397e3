"""The flow's side of restarts in place: what the job's agents are told, and what they have done."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files as packaged
from itertools import islice

from blocks.cluster import Files
from blocks.job import SETTINGS_FILE, JobSpec
from blocks.platforms import domain_size, has_even_spares
from jobs.contract.errors import Mistake
from jobs.contract.failures import Failure
from jobs.contract.rounds import CHECK_SCRIPT, IN_PLACE, InPlace, Restart, Round, round_path
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import TrainSettings
from tasks.runtime.run import Run
from tasks.train.engines import engine_named
from tasks.train.engines.base import TrainingPlan
from tasks.train.plan import on_fewer_nodes
from tasks.validate.used_paths import host_parts

_FILE = "in-place.json"
_SMALLER_SIZES = 8
"""Each takes a settings file. A job that loses more nodes than that leaves the rest to the next."""


def restarts_in_place(settings: TrainSettings) -> bool:
    if settings.restart_in_place != "auto":
        return settings.restart_in_place
    return not engine_named(settings.engine).scheduler_starts_ranks or bool(settings.spares)


def check_in_place(run: Run, settings: TrainSettings) -> None:
    for name, is_asked in {"spares": settings.spares, "snapshot_every": settings.asks_for_snapshots}.items():
        if is_asked and settings.restart_in_place is False:
            raise Mistake(f"train.{name} needs train.restart_in_place. Leave one of them out.")
    if settings.spares and not run.cluster.outlives_nodes:
        raise Mistake(
            "train.spares: Kubeflow ends a job that loses a pod. Take `train_as` out of the cluster file."
        )
    _check_spares_in_domains(settings.nodes, settings.spares, domain_size(run.cluster))


def _check_spares_in_domains(nodes: int, spares: int, domain: int) -> None:
    if domain < 2 or has_even_spares(nodes, spares, domain):
        return
    counts = (count for count in range(1, nodes + spares + 1) if has_even_spares(nodes, count, domain))
    raise Mistake(
        f"train.spares: {nodes} nodes and {spares} spares can't be cut into equal parts that each fit an "
        f"NVLink domain of {domain} and hold a spare.\n"
        f"Set it to {min(counts, key=lambda count: abs(count - spares), default=0)}, or change train.nodes."
    )


def with_agents(run: Run, plan: TrainingPlan, task: TrainJob) -> JobSpec:
    """The engine's job, with the nodes and the files that let it restart in place."""
    job, settings = replace(plan.engine.job(plan, task), nodes=plan.nodes), plan.settings
    if not restarts_in_place(settings):
        return job
    if job.mpi:
        raise Mistake(
            "train.overrides: this job needs MPI, so it can't have train.spares or restart in place."
        )
    can_shrink = 0 < settings.min_nodes < plan.nodes
    outlives = run.cluster.outlives_nodes and bool(settings.spares or can_shrink)
    smaller = dict(islice(_smaller(plan, task, job), _SMALLER_SIZES * outlives))
    are_ranks = plan.engine.follows_recipe
    told = InPlace(
        files={plan.nodes: SETTINGS_FILE} | {size: f"settings-{size}.json" for size in smaller},
        workers=settings.processes_per_node if are_ranks else 1,
        are_ranks=are_ranks,
        gpus=task.gpus,
        # The mock's disks are those of the flow's own machine. A restart waits for no unused mount.
        checks=["gpus"] if run.cluster.simulated else ["gpus", "skip-unused", *host_parts(run, task.corpus)],
        outlives_nodes=outlives,
        replacement_seconds=run.cluster.replacement_seconds * outlives,
        start_seconds=settings.startup_timeout / 3,
        save_seconds=settings.allowance("saving"),
        replace_stragglers=settings.replace_stragglers,
        domains=run.nodes.domains() if domain_size(run.cluster) and not run.dry else {},
    )
    script = packaged("tasks.validate").joinpath("scripts", CHECK_SCRIPT).read_bytes()
    inputs = {told.files[size]: text for size, text in smaller.items()}
    return replace(
        job,
        inputs=job.inputs | inputs | {_FILE: told.encode(), CHECK_SCRIPT: script},
        env=job.env | {IN_PLACE: _FILE, "PF_LOCAL_DISK": run.cluster.local_disk},
        nodes=plan.nodes + settings.spares,
        tasks_per_node=1,
        outlives_nodes=outlives,
    )


def _smaller(plan: TrainingPlan, task: TrainJob, job: JobSpec) -> Iterator[tuple[int, str | bytes]]:
    """The settings for each smaller size at which nothing else of the job differs, largest first."""
    for nodes in range(plan.nodes - 1, (plan.settings.min_nodes or plan.nodes) - 1, -1):
        with suppress(Mistake):
            fewer = on_fewer_nodes(plan, nodes)
            other = plan.engine.job(
                fewer, task.model_copy(update={"settings": fewer.settings, "recipe": fewer.recipe})
            )
            if (other.env, other.inputs | {SETTINGS_FILE: ""}) == (job.env, job.inputs | {SETTINGS_FILE: ""}):
                yield nodes, other.inputs[SETTINGS_FILE]


def rounds_from(files: Files, attempt_folder: str, number: int) -> Iterator[Round]:
    while found := Round.if_whole(files.read(path := round_path(attempt_folder, number)), path):
        yield found
        number += 1


def failure_of_round(restart: Restart, snapshot: int) -> Failure:
    """Return the failure for the ledger. It was transient, since the job has gone on from `snapshot`."""
    return replace(restart.failure, kind="fault", seen_at=restart.noticed, step=snapshot)
