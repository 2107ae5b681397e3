"""The convert stage: a checkpoint becomes a Hugging Face folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from blocks.job import JobSpec
from blocks.parsing import parse_settings
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake, PretrainError, TransientError
from jobs.contract.fingerprints import fingerprint
from jobs.contract.mixture import shares_after
from jobs.contract.model import (
    ADAPTER,
    FOLDER_LAYOUT,
    STARTED_FROM,
    ConvertedModel,
    ConvertJob,
    ConvertSettings,
)
from jobs.contract.recipe import Recipe
from jobs.contract.script import SCRIPT_FOLDER
from jobs.contract.train import Checkpoint, TrainedModel, pin_path
from tasks.data.tokenizer import tokenizer_name
from tasks.lineage.base_model import base_model, generation_settings
from tasks.lineage.training_state import job_that_trained, kept_checkpoints, run_folder_of, training_job
from tasks.runtime.context import Context, NotDone
from tasks.runtime.executor import ClusterExecutor
from tasks.runtime.model_resources import on_gpus
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages, Work
from tasks.settings import RunSettings
from tasks.train.engines import engine_named
from tasks.train.provenance import provenance_of
from tasks.train.resolve import resolve

USUAL_CONTEXT = 2048
"""For a model that no recipe describes, unless its own is shorter."""


class Model(ConvertedModel):
    """A converted model, with what later stages need to know of its training. `path` is its folder."""

    corpus: Corpus
    split: list[float]
    context: int
    weights: list[float] = []
    """The first ones of its corpora or its shards. Empty where they went by size."""
    weights_key: str = ""
    """Like `fingerprint`, but the same for any layout of the folder."""
    is_baseline: bool = False
    """It is a published model. Its `corpus` is that of the run that it is compared with, or is empty."""


def _check(run: Run) -> None:
    train, wanted = run.settings.train, run.settings.convert.checkpoint
    engine = engine_named(train.engine)
    engine.check_convertible(train)
    if wanted == "latest" or not run.selected("train"):
        return
    if not engine.follows_recipe:
        raise Mistake(
            "convert.checkpoint: a script's model is the one that it leaves. See train.script.model."
        )
    training = resolve(run)
    if isinstance(wanted, int):
        # How many steps some epochs take isn't known yet.
        if not training.epochs:
            _check_step(run, training.recipe, wanted)
    elif not training.recipe.split[1] or run.settings.data.source == "synthetic":
        raise Mistake(
            "convert.checkpoint: best goes by the validation loss, and this run has no validation data.\n"
            "Choose latest, or give real data a validation share in train.split."
        )


def _check_step(run: Run, recipe: Recipe, step: int) -> None:
    """Refuse a step that won't have a checkpoint once training has ended."""
    saved = [checkpoint.step for checkpoint in kept_checkpoints(run)]
    reached, every, last = max(saved, default=0), recipe.checkpoint_every, recipe.max_steps
    # A dry run can't see which checkpoints there are.
    milestones = run.settings.train.keep_every
    is_coming_milestone = milestones and step % milestones == 0 and (step in saved or reached < step < last)
    if step == last or (run.dry and step < last) or is_coming_milestone:
        return
    coming = range((reached // every + 1) * every, last, every) if isinstance(every, int) else range(0)
    if step not in saved and step not in coming:
        raise Mistake(
            f"convert.checkpoint: step {step} has no checkpoint, and will get none: "
            f"checkpoint_every is {every}, and the last step is {last}.\n"
            f"Choose latest, best or another step.{_listed(saved)}"
        )
    newer = sum(other > step for other in (*saved, *coming)) + 1
    if reached < last and newer >= run.settings.train.keep_checkpoints:
        raise Mistake(
            f"convert.checkpoint: the checkpoint of step {step} would be pruned before training ends.\n"
            f"Raise train.keep_checkpoints to {newer + 1}."
        )


def _packages(settings: RunSettings) -> Packages:
    apart = "convert" in engine_named(settings.train.engine).own_image
    return Packages(apart=True) if apart else Packages(("torch", "model"))


@stage(
    check=_check,
    checks_ahead=True,
    packages=_packages,
    outputs=("model_dir", "step", "nemo_file", "adapter_dir"),
    exclusive=False,
)
def convert(
    ctx: Context,
    checkpoint: TrainedModel | Checkpoint | int | str | None = None,
    corpus: Corpus | None = None,
) -> Model:
    """Turn a checkpoint into a Hugging Face folder that gives the checkpoint's own outputs.

    Args:
        checkpoint: What `train` gave, of which `convert.checkpoint` picks one. Or any kept checkpoint, also
            of a run that is live, cancelled or diverged: a step's number, `latest`, `best` or its record.
        corpus: The data that it was trained on. By default, what its training job was told.
    """
    chosen = _choose(ctx, checkpoint)
    if isinstance(checkpoint, TrainedModel) and corpus:
        trained = checkpoint
    else:
        job = training_job(ctx.run, chosen)
        trained = checkpoint if isinstance(checkpoint, TrainedModel) else TrainedModel.at(chosen, job.recipe)
        corpus = corpus or job.corpus
    if chosen.is_from_script and "config.json" not in chosen.files and not ctx.run.dry:
        raise Mistake(
            f"the script left no Hugging Face folder in {run_folder_of(chosen.path)}/{SCRIPT_FOLDER}.\n"
            "Have it call save_pretrained there, set train.script.model, or end the stages at train."
        )
    with pinned(ctx, chosen):
        own = engine_named(chosen.engine).convert(ctx, trained, chosen)
        model = own or _to_hugging_face(ctx, trained, chosen, corpus)
    ctx.outputs(model_dir=model.path, step=model.step)
    if any(name.startswith(f"{ADAPTER}/") for name in model.files):
        ctx.outputs(adapter_dir=f"{model.path}/{ADAPTER}")
    ctx.report.of_step(model.step)
    ctx.report.asset(model.path, step=model.step)
    context = Recipe.model_validate(trained.recipe).model.context
    if chosen.is_from_script:
        context = ctx.settings.train.model.model_dump()["context"] or USUAL_CONTEXT
    weights = first_weights(ctx.run, chosen, corpus)
    return Model(
        **dict(model),
        corpus=corpus,
        split=trained.split,
        context=context,
        weights=weights,
        weights_key=_weights_key(ctx, chosen, corpus),
    )


def first_weights(run: Run, checkpoint: Checkpoint, corpus: Corpus) -> list[float]:
    """As the validation loss has them. A run of release 0.1.0 keeps its evaluations by size."""
    job = job_that_trained(run, checkpoint)
    if not (job and job.recipe.validation_batch_tokens):
        return []
    if not corpus.parts:
        return job.settings.weights
    shares = shares_after(job.phases, checkpoint.first_step)
    return [float(shares.get(part.name, 0)) for part in corpus.parts]


@contextmanager
def pinned(ctx: Context, checkpoint: Checkpoint) -> Iterator[None]:
    """Keep a live training job from pruning it, for as long as a job may be reading it."""
    if not ctx.run.selected(ctx.stage):
        yield
        return
    files, pin = ctx.run.files, pin_path(checkpoint.path, fingerprint(ctx.run.dir, ctx.settings.convert))
    files.write(pin, b"")
    try:
        yield
    except PretrainError as error:
        if not isinstance(error, TransientError):
            files.remove(pin)
        raise
    files.remove(pin)


def _to_hugging_face(
    ctx: Context, trained: TrainedModel, checkpoint: Checkpoint, corpus: Corpus
) -> ConvertedModel:
    weights = _weights_key(ctx, checkpoint, corpus)
    key = fingerprint(weights, FOLDER_LAYOUT)
    folder, base = f"{ctx.run.dir}/convert/{key}", base_model(ctx.run)
    job = ConvertJob(
        name=ctx.settings.name,
        output=f"{folder}/model",
        fingerprint=key,
        settings=ctx.settings.convert,
        checkpoint=checkpoint,
        trained=trained,
        corpus=corpus,
        data=_describe_data(ctx.run),
        generation=ctx.run.once("generation", lambda: generation_settings(ctx.run)),
        chat_template=(base and base.corpus and base.corpus.chat_template) or "",
    )
    preview = ConvertedModel(
        path=job.output,
        fingerprint=key,
        step=checkpoint.step,
        model_type="",
        dtype="",
        parameters=0,
        logit_error=0,
    )
    tokenizer = [f"{corpus.tokenizer_dir}/tokenizer.json"] if corpus.tokenizer_dir else []
    # The optimizer's state is two thirds of a checkpoint, and the check loads the rest.
    size = sum(size for size, _ in job.checkpoint.files.values()) / 3
    spec = JobSpec.module("jobs.model.convert", job, **on_gpus(ctx, 0, 1.5 * size))

    def with_provenance(_: object) -> JobSpec:
        """It is gathered only for a job that is submitted."""
        told = job.model_copy(
            update={"provenance": None if ctx.run.dry else provenance_of(ctx.run, checkpoint)}
        )
        return replace(spec, inputs=JobSpec.module("jobs.model.convert", told).inputs)

    work = Work(spec, folder, ConvertedModel, lambda _: preview, lambda _: tokenizer, narrow=with_provenance)
    try:
        return ctx.execute(work)[0]
    except NotDone:
        if not ctx.run.files.stat(f"{ctx.run.dir}/convert/{weights}/records/0.json"):
            raise
    # It was converted in an older layout, so a flow that only evaluates or exports converts it again.
    ctx.run.packages[ctx.stage] = _packages(ctx.settings)
    with replace(ctx, report=ctx.run.report.of(ctx.stage), executor=ClusterExecutor()).running() as again:
        model = again.execute(work)[0]
        again.outputs(model_dir=model.path, step=model.step)
        return model


def _weights_key(ctx: Context, checkpoint: Checkpoint, corpus: Corpus) -> str:
    """Which checkpoint it is counts, and not the word that chose it."""
    settings = ctx.settings.convert.model_copy(update={"checkpoint": "latest"})
    return fingerprint(checkpoint.id, corpus.fingerprint, settings)


def check_hugging_face(run: Run) -> None:
    """Refuse a stage that reads a Hugging Face folder, if the engine makes none."""
    if own_format := engine_named(name := run.settings.train.engine).own_model_format:
        raise Mistake(
            f"the {name} engine's checkpoints become {own_format}, which this stage can't read.\n"
            "End the stages at convert, or choose another train.engine."
        )


def check_writes_text(run: Run, asker: str) -> None:
    if run.settings.train.trains_a_reward_model:
        raise Mistake(f"{asker} is for a model that writes text, and this is a reward model.")


def _choose(ctx: Context, given: TrainedModel | Checkpoint | int | str | None) -> Checkpoint:
    if isinstance(given, Checkpoint):
        return given
    run, wanted = ctx.run, ctx.settings.convert.checkpoint
    if isinstance(given, TrainedModel):
        if wanted in ("latest", given.checkpoint.step) or run.dry:
            return given.checkpoint
        return pick_checkpoint(kept_checkpoints(run, run_folder_of(given.checkpoint.path)), wanted)
    if given is not None:
        wanted = parse_settings(ConvertSettings, {"checkpoint": given}).checkpoint
    if not (kept := kept_checkpoints(run)):
        raise NotDone(f'run "{run.settings.name}" has no checkpoint yet.')
    # Once for each call, or a retry would take whichever checkpoint a live run has saved since.
    chosen = run.once(("checkpoint", ctx), lambda: pick_checkpoint(kept, wanted))
    if wanted == "latest" and given is None and not chosen.averaged:
        ctx.report.note(f"Training hasn't ended with these settings. This is its step {chosen.step:,}.")
        ctx.report.headline(
            "converted",
            f"step {chosen.step:,}, of training that hasn't ended",
            label="Converted",
            section="model",
        )
    return chosen


def pick_checkpoint(
    kept: list[Checkpoint], wanted: int | str, asker: str = "convert.checkpoint"
) -> Checkpoint:
    if wanted == "latest":
        return kept[-1]
    if wanted == "best":
        scored = [
            (c.validation_loss, -c.step, c)
            for c in kept
            if c.validation_loss is not None and c.validation_loss >= 0
        ]
        if scored:
            return min(scored)[-1]
        problem = "no checkpoint has a validation loss, so none is the best"
    elif found := [checkpoint for checkpoint in kept if checkpoint.step == wanted]:
        return found[0]
    else:
        problem = f"there is no checkpoint of step {wanted}"
    raise Mistake(f"{asker}: {problem}.{_listed([checkpoint.step for checkpoint in kept])}")


def _listed(steps: list[int]) -> str:
    return f" The run has steps {', '.join(map(str, steps))}." if steps else ""


def _describe_data(run: Run) -> dict[str, str]:
    data = run.settings.data
    given = [each.source for each in data.by_corpus().values()]
    sources = [source for each in given for source in ([each] if isinstance(each, str) else each)]
    # A model card gets published, and an address may carry a password or a signature.
    public = [re.sub(r"(?<=://)[^/]*@|\?.*", "", source) if "://" in source else source for source in sources]
    tokenizer = "" if data.source == "synthetic" else tokenizer_name(data)
    if run.settings.train.resume_from and data.tokenizer in ("auto", "train"):
        tokenizer = "that of the model that it was forked from"
    rows = {"source": ", ".join(public), "shards": data.shards, "tokenizer": tokenizer}
    if base := run.settings.train.init_from:
        rows |= {"tokenizer": "", STARTED_FROM: base}
    return rows
