"""Getting the weights of `train.init_from` ready for a run's first job."""

from dataclasses import replace

from blocks.job import JobSpec
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import ConvertJob, StartingWeightsJob
from jobs.contract.train import StartingWeights, TrainedModel
from tasks.lineage.base_model import Base
from tasks.runtime.context import Context
from tasks.runtime.model_resources import on_gpus
from tasks.runtime.work import Packages, Work
from tasks.train.engines.base import TrainingPlan

STAGE = "init"


def starting_weights(ctx: Context, base: Base, plan: TrainingPlan) -> StartingWeights:
    """Once for all runs in the workdir, by a job that takes no GPU."""
    folder = f"{ctx.run.data_dir}/models/{fingerprint(base.checkpoint.id if base.checkpoint else base)}"
    job = StartingWeightsJob(output=folder, folder=base.folder, hub_id=base.hub_id, commit=base.commit)
    if base.checkpoint and base.recipe and base.corpus:
        trained = TrainedModel.at(base.checkpoint, base.recipe)
        job.run = ConvertJob(output=folder, checkpoint=base.checkpoint, trained=trained, corpus=base.corpus)
    ctx.run.report.add_stage(STAGE)
    ctx.run.packages[STAGE] = Packages(("torch", "model"))
    with replace(ctx.of(STAGE), exclusive=False).running() as own_stage:
        options = on_gpus(own_stage, 0, 6 * plan.recipe.model.parameters(plan.recipe.model.vocab_size))
        spec = JobSpec.module("jobs.model.starting_weights", job, needs_internet=bool(base.hub_id), **options)
        return own_stage.execute(
            Work(spec, folder, StartingWeights, lambda _: StartingWeights(reference=folder))
        )[0]
