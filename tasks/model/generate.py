"""A converted model's continuation of a prompt, by a job on the cluster."""

from blocks.job import JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import Generated, GenerateJob, GenerateSettings
from tasks.model.convert import Model
from tasks.model.evaluate import gpus_for
from tasks.runtime.context import Context
from tasks.runtime.model_resources import on_gpus
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages, Work


@stage(packages=lambda _: Packages(("torch", "model")), exclusive=False)
def generate(ctx: Context, model: Model, settings: GenerateSettings) -> str:
    """Continue a prompt, with the resources of `evaluate`."""
    if not model.corpus.tokenizer_dir:
        raise Mistake("a model of synthetic data has no tokenizer, so it can't read a prompt.")
    job = GenerateJob(
        model=model.path, settings=settings, context=model.context, chat=bool(model.corpus.chat_template)
    )
    as_evaluation = ctx.of("evaluate")
    options = on_gpus(as_evaluation, gpus_for(ctx.run, model), 6 * model.parameters)
    options["resources"] = as_evaluation.resources(options["resources"])
    folder = f"{ctx.run.dir}/generate/{fingerprint(model.fingerprint, settings)}"
    spec = JobSpec.module("jobs.model.generate", job, **options)
    return ctx.execute(Work(spec, folder, Generated, lambda _: Generated(), lambda _: model.paths()))[0].text
