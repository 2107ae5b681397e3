"""Getting the weights of `train.init_from` ready for a run's first job."""

from dataclasses import replace
from typing import Any

from blocks.job import JobSpec
from jobs.contract.architectures import POSITION_KEY, config_keys
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import ConvertJob, StartingWeightsJob
from jobs.contract.recipe import ModelShape
from jobs.contract.train import RewardModel, StartingWeights, TrainedModel, vocabulary_of
from tasks.lineage.base_model import Base, base_model, base_model_path, keep_base_model, reward_bases
from tasks.runtime.context import Context
from tasks.runtime.model_resources import on_gpus
from tasks.runtime.work import Packages, Work
from tasks.train.plan import Training

STAGE = "init"


def starting_weights(ctx: Context, training: Training, corpus: Corpus) -> StartingWeights | None:
    """None for a run that starts from random weights, or from a fork's checkpoint."""
    if training.fork or not (base := base_model(ctx.run)):
        return None
    keep_base_model(ctx.run)
    if corpus.vocab_size > (rows := vocabulary_of(training.recipe, corpus)):
        raise Mistake(
            f"train.init_from: its tokenizer has {corpus.vocab_size:,} tokens, and its model {rows:,}."
        )
    return _prepare(ctx, base, training.recipe.model)


def reward_models(ctx: Context) -> dict[str, RewardModel]:
    found = {}
    for name, base in reward_bases(ctx.run).items():
        assert base.recipe
        assert base.corpus
        ctx.run.write(base_model_path(ctx.run.dir, name), base)
        weights = _prepare(ctx, base, base.recipe.model)
        found[name] = RewardModel(weights=weights, corpus=base.corpus, context=base.recipe.model.context)
    return found


def _changed_positions(base: Base, model: ModelShape) -> dict[str, Any]:
    """Empty unless the run rotates otherwise than its base model."""
    theirs, ours = (
        {key: value for key, value in config.items() if POSITION_KEY.fullmatch(key)}
        for config in (config_keys(base.recipe.model) if base.recipe else base.config, config_keys(model))
    )
    any_length = {"max_position_embeddings": None}
    return {} if theirs | any_length == ours | any_length else ours


def _prepare(ctx: Context, base: Base, model: ModelShape) -> StartingWeights:
    """Prepare the weights once for all runs in the workdir, by a job that takes no GPU."""
    positions = _changed_positions(base, model)
    key = fingerprint(base.checkpoint.id if base.checkpoint else base, *([positions] if positions else []))
    folder = f"{ctx.run.data_dir}/models/{key}"
    job = StartingWeightsJob(
        output=folder, folder=base.folder, hub_id=base.hub_id, commit=base.commit, positions=positions
    )
    if base.checkpoint and base.recipe and base.corpus:
        trained = TrainedModel.at(base.checkpoint, base.recipe)
        job.run = ConvertJob(output=folder, checkpoint=base.checkpoint, trained=trained, corpus=base.corpus)
    ctx.run.report.add_stage(STAGE)
    ctx.run.packages[STAGE] = Packages(("torch", "model"))
    with replace(ctx.of(STAGE), exclusive=False).running() as own_stage:
        options = on_gpus(own_stage, 0, 6 * model.parameters(model.vocab_size))
        spec = JobSpec.module("jobs.model.starting_weights", job, needs_internet=bool(base.hub_id), **options)
        return own_stage.execute(
            Work(spec, folder, StartingWeights, lambda _: StartingWeights(reference=folder))
        )[0]
