"""A published model, in the form in which the evaluate stage takes one of ours."""

from pydantic import BaseModel

from blocks.job import JobSpec
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import BaselineJob, ConvertedModel
from tasks.lineage.base_model import Base
from tasks.lineage.training_state import kept_checkpoints, training_job
from tasks.model.convert import USUAL_CONTEXT, Model, first_weights
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages, Work

_NO_DATA = Corpus(
    fingerprint="",
    prefixes=[],
    shard_tokens=[],
    documents=0,
    tokens=0,
    tokenizer_dir="",
    vocab_size=0,
    eod_id=0,
)


class Scoring(BaseModel):
    """The fields of `Model` that say on what it is scored."""

    corpus: Corpus = _NO_DATA
    split: list[float] = []
    context: int = USUAL_CONTEXT
    weights: list[float] = []


def scoring_like(run: Run, name: str) -> Scoring:
    """As the newest checkpoint of the run of that name is scored."""
    if not (kept := kept_checkpoints(run, f"{run.cluster.workdir}/{name}")):
        raise Mistake(f'--like: run "{name}" has no checkpoint yet.')
    job = training_job(run, kept[-1])
    if not job.corpus.prefixes:
        raise Mistake(f'--like: run "{name}" was trained on synthetic data, which is no text.')
    if job.corpus.shard_rows and not run.settings.evaluate.text:
        raise Mistake(f'--like: run "{name}" holds out chats in its own template. Give evaluate.text.')
    weights = first_weights(run, kept[-1], job.corpus)
    return Scoring(
        corpus=job.corpus, split=job.recipe.split, context=job.recipe.model.context, weights=weights
    )


@stage(packages=lambda settings: Packages(("torch", "model")), outputs=("model_dir", "commit"))
def baseline(ctx: Context, base: Base, scoring: Scoring) -> Model:
    """Fetch a published model and look it over, by a job that takes no GPU."""
    key = fingerprint(base)
    folder = f"{ctx.run.dir}/baseline/{key}"
    job = BaselineJob(
        output=f"{folder}/model", fingerprint=key, folder=base.folder, hub_id=base.hub_id, commit=base.commit
    )
    spec = JobSpec.module("jobs.model.baseline", job, needs_internet=bool(base.hub_id))
    preview = ConvertedModel(
        path=job.output, fingerprint=key, step=0, model_type="", dtype="", parameters=0, logit_error=0
    )
    [model] = ctx.execute(Work(spec, folder, ConvertedModel, lambda _: preview))
    ctx.outputs(model_dir=model.path, commit=base.commit)
    own = {"fingerprint": fingerprint(key, scoring.context), "weights_key": fingerprint(key, scoring)}
    return Model(**dict(model) | dict(scoring) | own, is_baseline=True)
