"""One piece of training as work for the runtime."""

from dataclasses import replace

from pydantic import SecretStr

from blocks.job import JobSpec, Resources
from blocks.secrets import resolve_secret
from jobs.contract.records import fingerprint
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob, checkpoint_folder
from tasks.runtime.run import Run
from tasks.runtime.work import Work
from tasks.train.engines import engine_named
from tasks.train.follow import Follower
from tasks.train.plan import Plan
from tasks.train.state import training_ledger

_CORES_A_GPU = 4
_GPUS_OF_A_WHOLE_NODE = 8


def _extent_folder(task: TrainJob) -> str:
    """Named for how far training goes, and for nothing that is free to change."""
    name = f"steps-{task.recipe.max_steps}-{fingerprint(task.identity, task.settings.max_time)}"
    return f"{task.folder}/train/{name}"


def is_recorded(run: Run, task: TrainJob) -> bool:
    """Whether the task has reached its end, and its last checkpoint is still there."""
    trained = run.read(f"{_extent_folder(task)}/records/0.json", TrainedModel)
    return trained is not None and run.files.stat(trained.checkpoint.path) is not None


def train_on(
    run: Run, plan: Plan, task: TrainJob, excluded: list[str], inputs: dict[str, str]
) -> TrainedModel:
    """Run the task, attach to it, or find its record."""
    engine = engine_named(plan.settings.engine)
    job = _complete(run, plan, engine.job(plan, task))
    ledger, last = training_ledger(run, task.folder), task.recipe.max_steps
    placeholder = Checkpoint(
        path=checkpoint_folder(task.checkpoints, last), id="<id>", step=last, engine=plan.settings.engine
    )
    with Follower(run, ledger, task, engine) as follower:
        work = Work(
            replace(job, excluded=tuple(excluded), inputs=job.inputs | inputs),
            _extent_folder(task),
            TrainedModel,
            preview=lambda _: TrainedModel.at(
                placeholder.model_copy(update={"recent_losses": [0]}), task.recipe
            ),
            inputs=lambda _: task.corpus.paths(),
            ledger=ledger.folder,
            observer=follower,
        )
        return run.execute(work)[0]


def _complete(run: Run, plan: Plan, job: JobSpec) -> JobSpec:
    settings = plan.settings
    own_image = run.cluster.container.model_copy(update={"image": settings.image})
    return replace(
        job,
        nodes=plan.nodes,
        training=True,
        uses_gpus=plan.gpus_per_node > 0,
        resources=_cores(run, plan),
        python=settings.python or job.python,
        container=own_image if settings.image else job.container,
        secrets=job.secrets | _secrets(run, plan),
    )


def _cores(run: Run, plan: Plan) -> Resources:
    """Left to itself, Slurm gives all of a node's processes one core."""
    given, processes = run.resources("train"), plan.settings.processes_per_node
    if given.cpus or given.exclusive or run.cluster.simulated:
        return Resources()
    if plan.gpus_per_node >= _GPUS_OF_A_WHOLE_NODE:
        return Resources(exclusive=True)
    return Resources(cpus=processes * (_CORES_A_GPU if plan.gpus_per_node else 1))


def _secrets(run: Run, plan: Plan) -> dict[str, SecretStr]:
    wandb = plan.settings.wandb
    if not (wandb.project and wandb.api_key) or run.report.muted:
        return {}
    key = SecretStr("<secret>") if run.dry else resolve_secret(wandb.api_key)
    run.report.hide(key.get_secret_value())
    return {"WANDB_API_KEY": key}
