"""The mean of some checkpoints, as the one checkpoint of a new run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from blocks.job import JobSpec
from blocks.parsing import parse_settings
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import AverageJob, ConvertJob, ConvertSettings
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob
from tasks.lineage.base_model import base_model_path, kept_base_model
from tasks.lineage.training_state import (
    IDENTITY_FILE,
    changed_settings,
    flat,
    kept_checkpoints,
    ledger_folder,
    run_folder_of,
    stored_identity,
    training_job,
)
from tasks.model.convert import pick_checkpoint, pinned
from tasks.runs.stored import stored_state
from tasks.runtime.context import Context
from tasks.runtime.model_resources import on_gpus
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages, Work
from tasks.train.engines import engine_named

_NO_PART_OF_THE_MODEL = {"dropout", "init_std"}


@dataclass(frozen=True)
class Part:
    """One of the checkpoints, and the job that trained it."""

    name: str
    checkpoint: Checkpoint
    job: TrainJob

    @property
    def label(self) -> str:
        return f"{self.name}@{self.checkpoint.step}"

    @property
    def folder(self) -> str:
        return run_folder_of(self.checkpoint.path)


def find_parts(run: Run, wanted: Sequence[tuple[str, str]]) -> list[Part]:
    """The checkpoints of these names and steps, with the newest last. Refuses those that have no mean."""
    parts = sorted((_part(run, name, step) for name, step in wanted), key=lambda part: part.checkpoint.step)
    labels = [part.label for part in parts]
    if repeated := next((label for label in labels if labels.count(label) > 1), ""):
        raise Mistake(f"average: {repeated} is named twice. Give each checkpoint once, as NAME@STEP.")
    ancestors = {folder: set(_ancestors(run, folder)) for folder in {part.folder for part in parts}}
    for part in parts[:-1]:
        _require_same_model(part, parts[-1])
        if ancestors[part.folder].isdisjoint(ancestors[parts[-1].folder]):
            raise Mistake(
                f"average: {part.name} and {parts[-1].name} were each trained from random weights, so their "
                "mean would be no model. Average one run's checkpoints, or those of runs with one parent."
            )
    return parts


def _part(run: Run, name: str, step: str) -> Part:
    if not (kept := kept_checkpoints(run, f"{run.cluster.workdir}/{name}")):
        raise Mistake(f'average: run "{name}" has no checkpoint to average.')
    wanted = parse_settings(ConvertSettings, {"checkpoint": step or "latest"}).checkpoint
    checkpoint = pick_checkpoint(kept, wanted, f"average: {name}")
    engine = engine_named(checkpoint.engine)
    if engine.own_model_format or not engine.follows_recipe:
        raise Mistake(f"average: the {checkpoint.engine} engine's checkpoints can't be read by tensor.")
    job = training_job(run, checkpoint)
    engine.check_convertible(job.settings)
    return Part(name, checkpoint, job)


def _ancestors(run: Run, folder: str, depth: int = 100) -> Iterator[str]:
    """The run, and the runs and the published model that its weights came from."""
    yield folder
    if not (depth and (identity := stored_identity(run, folder))):
        return
    base = kept_base_model(run, folder, str(identity.train.get("train.init_from", "")))
    if base and not base.checkpoint:
        yield base.folder or base.hub_id
    sources = [f"{run.cluster.workdir}/{label.rpartition('@')[0]}" for label in identity.averaged[-1:]]
    starts = filter(None, (identity.fork, base.checkpoint if base else None))
    for parent in sources or [run_folder_of(each.path) for each in starts][:1]:
        yield from _ancestors(run, parent, depth - 1)


def _require_same_model(part: Part, other: Part) -> None:
    one, two = (
        flat(each.job.recipe.model.model_dump(exclude=_NO_PART_OF_THE_MODEL), "train.model.")
        for each in (part, other)
    )
    if changes := changed_settings(dict.fromkeys(two) | one, two):
        raise Mistake(f"average: from {part.label} to {other.label}, {'; '.join(changes)}.")
    vocabularies = {(each.job.vocab_size, *each.job.corpus.added_ids) for each in (part, other)}
    if len(vocabularies) > 1:
        raise Mistake(f"average: {part.label} and {other.label} have different vocabularies.")


def require_free_name(run: Run, name: str, parts: Sequence[Part]) -> None:
    """The same command may be repeated, but no other run's folder is written to."""
    folder = f"{run.cluster.workdir}/{name}"
    state, kept = stored_state(run.files, folder), kept_checkpoints(run, folder)
    ids = {part.label: part.checkpoint.id for part in parts}
    is_average = "average" in state.stages if state else not run.files.list(folder)
    if not (kept[-1].averaged == ids if kept else is_average):
        raise Mistake(f'average: there is a run "{name}" already, and not this average. Give another --name.')


@stage(packages=lambda settings: Packages(("torch", "model")), outputs=("checkpoint", "sources"))
def average(ctx: Context, parts: Sequence[Part]) -> Checkpoint:
    """Write the mean of the checkpoints' weights. Their runs may be training, and are left as they are."""
    run, newest = ctx.run, parts[-1]
    own = {"name": run.settings.name, "folder": run.dir, "fork": None, "first_weights": None, "fork_pin": ""}
    job = AverageJob(**dict(newest.job) | own, sources={part.label: _conversion(part) for part in parts})
    spec = JobSpec.module(
        "jobs.model.average",
        job,
        inputs={IDENTITY_FILE: _inherit(run, parts)},
        **on_gpus(ctx, 0, 6 * job.recipe.model.parameters(job.vocab_size)),
    )
    folder = f"{run.dir}/average/{fingerprint([part.checkpoint.id for part in parts])}"
    with ExitStack() as pins:
        for part in parts:
            pins.enter_context(pinned(ctx, part.checkpoint))
        work = Work(spec, folder, Checkpoint, lambda _: newest.checkpoint, ledger=ledger_folder(run))
        [checkpoint] = ctx.execute(work)
    ctx.outputs(checkpoint=checkpoint.path, sources=list(job.sources))
    ctx.report.headline("averaged", ", ".join(job.sources), label="Mean of", section="model")
    return checkpoint


def _conversion(part: Part) -> ConvertJob:
    trained = TrainedModel.at(part.checkpoint, part.job.recipe)
    return ConvertJob(output="", checkpoint=part.checkpoint, trained=trained, corpus=part.job.corpus)


def _inherit(run: Run, parts: Sequence[Part]) -> str:
    """Give the run the newest part's base model. Returns that part's identity, as this run's."""
    newest = parts[-1]
    if base := kept_base_model(run, newest.folder, newest.job.settings.init_from):
        run.write(base_model_path(run.dir, newest.job.settings.init_from), base)
    if not (identity := stored_identity(run, newest.folder)):
        raise Mistake(f"{newest.folder}/train/ledger no longer says how {newest.label} was trained.")
    identity.averaged = [part.label for part in parts]
    return identity.encode(run.dir, run.files.workdir).decode()
