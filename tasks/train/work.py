"""One piece of training as work for the runtime."""

from dataclasses import replace

from pydantic import SecretStr

from blocks.job import JobSpec, Resources
from blocks.platforms import load_platform
from jobs.contract.fingerprints import changed_values, fingerprint
from jobs.contract.provenance import IMAGE
from jobs.contract.recipe import Recipe
from jobs.contract.roles import Role, fields_with
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob, checkpoint_folder
from jobs.contract.train_settings import TrainSettings
from tasks.lineage.publishable import publishable_image
from tasks.lineage.training_state import training_ledger
from tasks.provision.training_site import training_container
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.work import Work
from tasks.train.engines.base import TrainingPlan
from tasks.train.monitor import TrainingObserver
from tasks.train.recovery.in_place import with_agents

_CORES_A_GPU = 4


def extent_folder(run: Run, folder: str, identity: str, recipe: Recipe, settings: TrainSettings) -> str:
    """Named for how far training goes, and for nothing that is free to change."""
    changed = changed_values(settings).keys() - {"max_steps", "max_tokens", "epochs", "max_time"}
    # An edited script is among these. It runs again, and goes on from its own checkpoints.
    others = [getattr(settings, name) for name in fields_with(Role.EXTENT, TrainSettings) if name in changed]
    more = [recipe.optimizer.cooldown, *others] if recipe.optimizer.cooldown else others

    def named(max_time: float) -> str:
        return f"{folder}/train/steps-{recipe.max_steps}-{fingerprint(identity, max_time, *more)}"

    # No limit is 0 where it was left out and 0.0 where a form sent it, and stored runs have either hash.
    if not settings.max_time and (attempt := training_ledger(run, folder).latest()):
        for used in (named(0), named(0.0)):
            if attempt.records == f"{used}/records":
                return used
    return named(settings.max_time)


def finished(run: Run, folder: str, identity: str, recipe: Recipe, settings: TrainSettings) -> bool:
    """Whether training has reached this end, and its last checkpoint is still whole."""
    path = f"{extent_folder(run, folder, identity, recipe, settings)}/records/0.json"
    trained = TrainedModel.if_whole(run.files.read(path), path, run.files.workdir)
    return trained is not None and not run.lacking(trained.sizes())


def train_on(
    ctx: Context, plan: TrainingPlan, task: TrainJob, excluded: list[str], inputs: dict[str, str | bytes]
) -> TrainedModel:
    """Run the task, attach to it, or find its record."""

    def job_of(task: TrainJob) -> JobSpec:
        job = training_job(ctx.run, plan, task)
        return replace(job, excluded=tuple(excluded), inputs=job.inputs | inputs)

    # A run that has shrunk takes the restart at its time limit to grow again.
    queues = plan.settings.queue_next and plan.nodes == plan.settings.nodes and not task.rehearsal
    successor = _successor_of(task, ctx.resources().time_limit) if queues else None
    ledger, last = training_ledger(ctx.run, task.folder), task.recipe.max_steps
    placeholder = Checkpoint(
        path=checkpoint_folder(task.checkpoints, last), id="<id>", step=last, engine=plan.settings.engine
    )
    with TrainingObserver(ctx, ledger, task, plan) as observer:
        work = Work(
            job_of(task),
            extent_folder(ctx.run, task.folder, task.identity, task.recipe, task.settings),
            TrainedModel,
            preview=lambda _: TrainedModel.at(
                placeholder.model_copy(update={"recent_losses": [0]}), task.recipe
            ),
            inputs=lambda _: task.corpus.paths(),
            ledger=ledger.folder,
            observer=observer,
            successor=job_of(successor) if successor else None,
        )
        return ctx.execute(work)[0]


def _successor_of(task: TrainJob, time_limit: float) -> TrainJob | None:
    """The job before it has saved, so it must never start over. That one has used its whole time limit."""
    if (allowance := task.allowance) is None:
        return task.model_copy(update={"reached": 1})
    if not 0 < time_limit < allowance.seconds:
        return None
    rest = allowance.model_copy(update={"seconds": allowance.seconds - time_limit})
    return task.model_copy(update={"reached": 1, "allowance": rest})


def training_job(run: Run, plan: TrainingPlan, task: TrainJob) -> JobSpec:
    """The engine's job with its agents, resources, image, interpreter and secrets."""
    job = as_training(run, plan, with_agents(run, plan, task))
    image = (job.container or run.cluster.container).image
    return replace(job, env=job.env | {IMAGE: publishable_image(image)}) if image else job


def as_training(run: Run, plan: TrainingPlan, job: JobSpec) -> JobSpec:
    """Any job, with training's GPUs, cores, image, interpreter and secrets."""
    settings = plan.settings
    return replace(
        job,
        training=True,
        uses_gpus=plan.gpus_per_node > 0,
        resources=_cores(run, plan),
        python=settings.python or job.python,
        container=training_container(run) or job.container,
        secrets=job.secrets | _secrets(run, plan),
    )


def _cores(run: Run, plan: TrainingPlan) -> Resources:
    """Left to itself, Slurm gives all of a node's processes one core."""
    given, processes = run.resources("train"), plan.settings.processes_per_node
    if given.cpus or given.exclusive or run.cluster.simulated:
        return Resources()
    if plan.gpus_per_node >= load_platform(run.cluster.platform).gpus_per_node:
        return Resources(exclusive=True)
    return Resources(cpus=processes * (_CORES_A_GPU if plan.gpus_per_node else 1))


def _secrets(run: Run, plan: TrainingPlan) -> dict[str, SecretStr]:
    wandb = plan.settings.wandb
    wanted = wandb.project and wandb.api_key and run.selected("train")
    return {"WANDB_API_KEY": run.secret(wandb.api_key)} if wanted else {}
