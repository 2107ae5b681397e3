"""The convert stage: a checkpoint becomes a Hugging Face folder."""

import math
import re
from typing import Any

from blocks.job import JobSpec, Resources
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertedModel, ConvertJob
from jobs.contract.recipe import Recipe
from jobs.contract.records import fingerprint
from jobs.contract.train import Checkpoint, TrainedModel
from tasks.corpus.tokenizer import tokenizer_name
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Work
from tasks.train.engines.converting import check_convertible, convert_to_nemo
from tasks.train.recipes import resolve_recipe
from tasks.train.state import kept_checkpoints

_MOST_GB_UNASKED = 128


def _check(run: Run) -> None:
    train, wanted = run.settings.train, run.settings.convert.checkpoint
    check_convertible(train)
    if wanted == "latest" or not run.selected("train"):
        return
    recipe = resolve_recipe(train)
    if isinstance(wanted, int):
        _check_step(run, recipe, wanted)
    elif not recipe.split[1] or run.settings.data.source == "synthetic":
        raise Mistake(
            "convert.checkpoint: best goes by the validation loss, and this run has no validation data.\n"
            "Choose latest, or give real data a validation share in train.split."
        )


def _check_step(run: Run, recipe: Recipe, step: int) -> None:
    """Refuse a step that won't have a checkpoint once training has ended."""
    saved = [checkpoint.step for checkpoint in kept_checkpoints(run)]
    reached, every, last = max(saved, default=0), recipe.checkpoint_every, recipe.max_steps
    # A dry run can't see which checkpoints there are.
    if step == last or (run.dry and step < last):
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


@stage(check=_check)
def convert(run: Run, trained: TrainedModel, corpus: Corpus) -> ConvertedModel:
    """Turn a checkpoint into a Hugging Face folder that gives the checkpoint's own outputs."""
    checkpoint = _choose(run, trained)
    if run.settings.train.engine == "nemo1":
        return convert_to_nemo(run, trained, checkpoint)
    # Which checkpoint it is counts, and not the word that chose it.
    key = fingerprint(
        checkpoint.id, corpus.fingerprint, run.settings.convert.model_copy(update={"checkpoint": "latest"})
    )
    folder = f"{run.dir}/convert/{key}"
    job = ConvertJob(
        name=run.settings.name,
        output=f"{folder}/model",
        fingerprint=key,
        settings=run.settings.convert,
        checkpoint=checkpoint,
        trained=trained,
        corpus=corpus,
        data=_describe_data(run),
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
    weights = sum(size for size, _ in job.checkpoint.files.values()) / 3
    spec = JobSpec.module("jobs.model.convert", job, **on_gpus(run, 0, 1.5 * weights))
    (model,) = run.execute(Work(spec, folder, ConvertedModel, lambda _: preview, lambda _: tokenizer))
    run.outputs(model_dir=model.path)
    return model


def check_hugging_face(run: Run) -> None:
    """For the stages that read a Hugging Face folder."""
    if run.settings.train.engine == "nemo1":
        raise Mistake(
            "the nemo1 engine's checkpoints become a .nemo file, which this stage can't read.\n"
            "End the stages at convert, or choose another train.engine."
        )


def on_gpus(run: Run, count: int, memory: float) -> dict[str, Any]:
    """A job's options for this many GPUs, unless the run file gives the current stage another number."""
    wanted = with_memory(run, memory).overridden_by(Resources(gpus_per_node=count))
    if run.resources(run.report.stage, wanted).gpus_per_node:
        return {"resources": wanted, "uses_gpus": True}
    # Not every cluster hides the GPUs that a job didn't ask for.
    return {"resources": wanted, "env": {"CUDA_VISIBLE_DEVICES": ""}}


def with_memory(run: Run, size: float) -> Resources:
    """Room for this many bytes of weights. A site that shares its nodes gives a job only a few GB unasked."""
    given = run.resources(run.report.stage)
    if given.memory or given.exclusive or given.sbatch_args or size < 1e9:
        return Resources()
    return Resources(memory=f"{min(_MOST_GB_UNASKED, 8 + math.ceil(size / 1e9))}G")


def _choose(run: Run, trained: TrainedModel) -> Checkpoint:
    wanted = run.settings.convert.checkpoint
    if wanted in ("latest", trained.checkpoint.step) or run.dry:
        return trained.checkpoint
    kept = kept_checkpoints(run)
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
    raise Mistake(f"convert.checkpoint: {problem}.{_listed([checkpoint.step for checkpoint in kept])}")


def _listed(steps: list[int]) -> str:
    return f" The run has steps {', '.join(map(str, steps))}." if steps else ""


def _describe_data(run: Run) -> dict[str, str]:
    data = run.settings.data
    sources = [data.source] if isinstance(data.source, str) else data.source
    # A model card gets published, and an address may carry a password or a signature.
    public = [re.sub(r"(?<=://)[^/]*@|\?.*", "", source) if "://" in source else source for source in sources]
    tokenizer = "" if data.source == "synthetic" else tokenizer_name(data)
    return {"source": ", ".join(public), "shards": data.shards, "tokenizer": tokenizer}
