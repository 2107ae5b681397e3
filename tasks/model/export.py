"""The export stage: each format by a job of its own, so that a change redoes only what it touches."""

import json

from blocks.job import JobSpec
from jobs.contract.architectures import config_keys
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import (
    HUB,
    ConvertedModel,
    Evaluation,
    Exported,
    ExportJob,
    ExportSettings,
    Format,
    Manifest,
    Uploaded,
    UploadJob,
)
from tasks.model.convert import check_hugging_face, check_writes_text
from tasks.model.evaluate import check_thresholds, missed_thresholds
from tasks.model.export_formats import FORMATS, ExportFormat
from tasks.reporting.views import Table
from tasks.runtime.context import Context, named_errors
from tasks.runtime.model_resources import with_memory
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages, Work
from tasks.settings import RunSettings
from tasks.train.resolve import resolve


def _check(run: Run) -> None:
    check_hugging_face(run)
    settings = run.settings.export
    if settings.upload and not _formats(settings):
        raise Mistake("export.upload: there is nothing to upload, as export.formats is empty.")
    for kind in set(settings.formats) - {"huggingface"}:
        check_writes_text(run, f"export.formats: {kind}")
    needy = [reader for each in _writers(settings) if (reader := each.tokenizer_reader(settings))]
    if run.settings.data.source == "synthetic" and needy:
        raise Mistake(
            f"{needy[0]} needs a tokenizer, and a model of synthetic data has none.\nChange export.formats."
        )
    config = config_keys(resolve(run).recipe.model)
    for writer in _writers(settings):
        writer.check_model(config)
    check_thresholds(run)
    if _has_thresholds(run) and run.selected("train") and not run.selected("evaluate"):
        raise _not_evaluated()


def _formats(settings: ExportSettings) -> list[Format]:
    """A repository of the hub has the model itself at its top, where transformers looks for it."""
    needed: list[Format] = ["huggingface"] if settings.upload.startswith(HUB) else []
    return list(dict.fromkeys([*settings.formats, *needed]))


def _writers(settings: ExportSettings) -> list[ExportFormat]:
    """Return the chosen formats, and the formats that those are made from."""
    chosen = [FORMATS[name] for name in settings.formats]
    return chosen + [FORMATS[source] for each in chosen if (source := each.made_from(settings))]


def check_tokenizer(run: Run, corpus: Corpus) -> None:
    """Refuse a tokenizer that a format can't hold. It is first known between tokenize and train."""
    writers = _writers(run.settings.export) if run.selected("export") else []
    for check in filter(None, (each.check_tokenizer for each in writers)):
        with named_errors(run.report.of("export")):
            if content := run.patiently(lambda: run.files.read(f"{corpus.tokenizer_dir}/tokenizer.json")):
                check(json.loads(content))


def needs_evaluation(run: Run) -> bool:
    """Thresholds wait for it, and so do the card and the manifest that give its results."""
    settings = run.settings.export
    quoted = any(each.quotes_results for each in _writers(settings))
    return _has_thresholds(run) or quoted or bool(settings.upload)


def _packages(settings: RunSettings) -> Packages:
    extras = {name: module for each in _writers(settings.export) for name, module in each.extras.items()}
    return Packages(("torch", "model", "export"), extras)


@stage(check=_check, packages=_packages, outputs=(*FORMATS, "upload"), exclusive=False)
def export(
    ctx: Context, model: ConvertedModel, evaluation: Evaluation | None = None
) -> dict[Format, Exported]:
    """Write the model in each format, and upload those, if it meets its thresholds.

    Args:
        model: What `convert` gave.
        evaluation: What `evaluate` gave. Thresholds need it, and the model card and an upload repeat it.
    """
    _enforce_thresholds(ctx.run, evaluation)
    results = evaluation.results if evaluation else {}
    exports = {}
    ctx.report.of_step(model.step)
    for name in _formats(ctx.settings.export):
        exports[name] = _export(ctx, model, name, results)
        ctx.outputs(**{name: exports[name].path})
        ctx.report.asset(exports[name].path, format=name)
    if exports:
        rows = [_row(name, exported) for name, exported in exports.items()]
        ctx.report.publish(Table(key="exports", title="Exports", rows=rows))
    if ctx.settings.export.upload:
        ctx.outputs(upload=_upload(ctx, model, list(exports.values()), results).address)
    return exports


def _has_thresholds(run: Run) -> bool:
    return bool(run.settings.evaluate.at_most or run.settings.evaluate.at_least)


def _not_evaluated() -> Mistake:
    return Mistake(
        "the run has thresholds, which need an evaluation.\nAdd evaluate to the stages.", Cause.MISSING_INPUT
    )


def _enforce_thresholds(run: Run, evaluation: Evaluation | None) -> None:
    if run.dry or not _has_thresholds(run):
        return
    if evaluation is None:
        raise _not_evaluated()
    if misses := missed_thresholds(run.settings.evaluate, evaluation):
        advice = "Train it further or change the thresholds. The converted model is kept."
        raise Mistake(
            "\n".join([f"the model isn't exported: {misses[0]}", *misses[1:], advice]), Cause.THRESHOLD
        )


def _export(ctx: Context, model: ConvertedModel, name: Format, results: dict[str, float]) -> Exported:
    settings, writer = ctx.settings.export, FORMATS[name]
    onnx = _export(ctx, model, source, results) if (source := writer.made_from(settings)) else None
    label = f"{name}-{fingerprint(model.fingerprint, writer.depends_on(settings, model, results))}"
    folder = f"{ctx.run.dir}/export/{label}"
    job = ExportJob(
        name=ctx.settings.name,
        output=f"{folder}/{name}",
        model=model,
        settings=settings,
        onnx=onnx,
        results=results,
    )
    resources = with_memory(ctx, writer.bytes_a_parameter * model.parameters)
    spec = JobSpec.module(writer.program, job, resources=resources)
    inputs = (onnx or model).paths()
    return ctx.execute(Work(spec, folder, Exported, lambda _: Exported(path=job.output), lambda _: inputs))[0]


def _row(name: str, exported: Exported) -> dict[str, str | int | float | None]:
    size = sum(file.size for file in exported.files.values())
    return {"format": name, "path": exported.path, "MB": round(size / 1e6, 1), "check": exported.checked}


def _upload(
    ctx: Context, model: ConvertedModel, exports: list[Exported], results: dict[str, float]
) -> Uploaded:
    """Folders in the bucket are named by fingerprint too, so no upload overwrites another model."""
    settings = ctx.settings.export
    files, sources, to_hub = {}, {}, settings.upload.startswith(HUB)
    for exported in sorted(exports, key=lambda exported: exported.path):
        label, kind = exported.path.split("/")[-2:]
        folder = f"{label}/" if not to_hub else "" if kind == "huggingface" else f"{kind}/"
        for name, file in exported.files.items():
            files[folder + name], sources[folder + name] = file, f"{exported.path}/{name}"
    own_folder = f"/{ctx.settings.name}-step{model.step}-{model.fingerprint}"
    job = UploadJob(
        address=settings.upload + ("" if to_hub else own_folder),
        public=settings.public,
        endpoint=settings.upload_endpoint,
        manifest=Manifest(model=ctx.settings.name, step=model.step, files=files, results=results),
        sources=sources,
    )
    work = Work(
        JobSpec.module("jobs.model.hub_upload" if to_hub else "jobs.model.upload", job, needs_internet=True),
        f"{ctx.run.dir}/export/upload-{fingerprint(job.address, job.endpoint, job.manifest)}",
        Uploaded,
        preview=lambda _: Uploaded(address=job.address),
        inputs=lambda _: list(sources.values()),
    )
    return ctx.execute(work)[0]
