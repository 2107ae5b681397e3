"""The evaluate stage: held-out loss, a line of sampled text, and tasks of lm-evaluation-harness."""

import math
import re
from collections.abc import Iterator
from typing import TypeVar

from blocks.job import JobSpec
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import (
    HELD_OUT_METRICS,
    ConvertedModel,
    EvaluateSettings,
    Evaluation,
    HarnessJob,
    HarnessSettings,
    HeldOutJob,
    HeldOutSettings,
    TensorBoardTarget,
)
from jobs.contract.settings import Settings
from jobs.contract.suggest import did_you_mean
from tasks.data.harness_tasks import check_task_names
from tasks.model.convert import Model, check_hugging_face, check_writes_text
from tasks.model.evaluation_history import enter_in_history, publish_history
from tasks.reporting.views import Table, Text
from tasks.runtime.context import Context
from tasks.runtime.model_resources import on_gpus
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.work import Packages, Work
from tasks.settings import RunSettings
from tasks.train.engines import engine_named
from tasks.train.resolve import resolve

_S = TypeVar("_S", bound=Settings)
_MOST_TASK_FILES = 5000


def _check(run: Run) -> None:
    check_hugging_face(run)
    settings = run.settings.evaluate
    for key in ("tasks", "text", "every", "at_most", "at_least"):
        if getattr(settings, key):
            check_writes_text(run, f"evaluate.{key}")
    if run.settings.data.source == "synthetic" and (settings.tasks or settings.text):
        key = "tasks" if settings.tasks else "text"
        raise Mistake(f"evaluate.{key}: a model of synthetic data has no tokenizer, so it can't read text.")
    if run.settings.data.source == "synthetic" and settings.every:
        raise Mistake("evaluate.every: synthetic data leaves nothing to measure the model on.")
    if settings.every and not engine_named(run.settings.train.engine).follows_recipe:
        raise Mistake(
            "evaluate.every: a script's checkpoints are its own, so only its last model is evaluated."
        )
    if settings.task_dir and not settings.tasks:
        raise Mistake("evaluate.task_dir: name the tasks to run from it in evaluate.tasks.")
    check_thresholds(run)
    # A cluster that this run creates has no files yet.
    if not getattr(run.cluster, "provision", None):
        _identity(run, "text", settings.text)
        _identity(run, "task_dir", settings.task_dir)
    _check_task_names(run)


def _check_task_names(run: Run) -> None:
    settings = run.settings.evaluate
    if not settings.tasks or (settings.task_dir and (run.dry or getattr(run.cluster, "provision", None))):
        return
    paths = [path for path, _, _ in _identity(run, "task_dir", settings.task_dir) if path.endswith(".yaml")]
    own = b"\n".join(run.files.read_many(paths).values()).decode(errors="replace")
    check_task_names(settings.tasks, set(re.findall(r"[\w.-]+", own)))


def check_thresholds(run: Run) -> None:
    """Refuse a threshold for something that won't be measured."""
    settings = run.settings.evaluate
    for key, name, _ in _thresholds(settings):
        task = name.partition("/")[0]
        if name in HELD_OUT_METRICS:
            held_out = run.settings.data.source != "synthetic" and any(resolve(run).recipe.split[1:])
            if not ((held_out and run.settings.data.format != "prompts") or settings.text):
                raise Mistake(f"evaluate.{key}: this run holds no data out, so {name} can't be measured.")
        elif task == name:
            raise Mistake(
                f'evaluate.{key}: "{name}" is not a result.{did_you_mean(name, HELD_OUT_METRICS)}\n'
                f"Give {', '.join(HELD_OUT_METRICS)} or TASK/METRIC, such as piqa/acc."
            )
        # A group's tasks are named after it: mmlu has mmlu_anatomy.
        elif not any(task == listed or task.startswith(f"{listed}_") for listed in settings.tasks):
            raise Mistake(
                f'evaluate.{key}: "{task}" is not in evaluate.tasks.{did_you_mean(task, settings.tasks)}'
            )


def _packages(settings: RunSettings) -> Packages:
    return Packages(("torch", "model", "training"), {"eval": "lm_eval"} if settings.evaluate.tasks else {})


@stage(
    check=_check,
    packages=_packages,
    outputs=(*HELD_OUT_METRICS, "tasks", "report", "step", "history"),
    exclusive=False,
)
def evaluate(ctx: Context, model: Model) -> Evaluation:
    """Measure the model that `convert` gave."""
    if ctx.settings.train.trains_a_reward_model:
        ctx.report.note("A reward model writes no text. Training has measured it on held-out pairs.")
        return Evaluation()
    if not (model.corpus.prefixes or model.is_baseline):
        ctx.report.note("Synthetic data leaves nothing to measure the model on.")
        return Evaluation()
    evaluation = _held_out(ctx, model)
    # Shown now as well, in case the harness fails or takes hours.
    _present(ctx, evaluation, model.step)
    if ctx.settings.evaluate.tasks:
        tasks = _harness(ctx, model)
        evaluation.results |= tasks.results
        evaluation.standard_errors |= tasks.standard_errors
        _present(ctx, evaluation, model.step)
    if ctx.run.selected("evaluate") and evaluation.results:
        enter_in_history(ctx.run, model.step, evaluation.results)
    ctx.outputs(history=publish_history(ctx.run, ctx.report))
    if not (ctx.run.dry or ctx.run.selected("export")):
        for miss in missed_thresholds(ctx.settings.evaluate, evaluation):
            ctx.report.note(f"This model won't be exported: {miss}")
    return evaluation


def _held_out(ctx: Context, model: Model) -> Evaluation:
    run = ctx.run
    settings = _part(ctx.settings.evaluate, HeldOutSettings)
    text = _identity(run, "text", settings.text)
    settings.text = settings.text and run.cluster.locate(settings.text)
    job = HeldOutJob(
        model=model.path,
        settings=settings,
        batch_size=ctx.settings.evaluate.batch_size,
        context=model.context,
        corpus=model.corpus if model.corpus.prefixes else None,
        is_baseline=model.is_baseline,
        split=model.split,
        weights=model.weights,
        tensorboard=_tensorboard_target(run, model),
    )
    key = fingerprint(model.weights_key or model.fingerprint, settings, text, model.split, *model.weights)
    folder = f"{run.dir}/evaluate/held-out-{key}"
    spec = JobSpec.module(
        "jobs.model.held_out", job, **on_gpus(ctx, gpus_for(run, model), 6 * model.parameters)
    )
    inputs = model.paths() + ([] if settings.text else model.corpus.paths())
    return ctx.execute(Work(spec, folder, Evaluation, lambda _: Evaluation(), lambda _: inputs))[0]


def _harness(ctx: Context, model: Model) -> Evaluation:
    run = ctx.run
    settings = _part(ctx.settings.evaluate, HarnessSettings)
    task_files = _identity(run, "task_dir", settings.task_dir)
    settings.task_dir = settings.task_dir and run.cluster.locate(settings.task_dir)
    settings.tasks = sorted(settings.tasks)
    folder = f"{run.dir}/evaluate/tasks-{fingerprint(model.fingerprint, settings, task_files)}"
    job = HarnessJob(
        model=model.path,
        output=f"{folder}/report.json",
        context=model.context,
        settings=settings,
        batch_size=ctx.settings.evaluate.batch_size,
        tensorboard=_tensorboard_target(run, model),
    )
    options = on_gpus(ctx, gpus_for(run, model), 6 * model.parameters)
    spec = JobSpec.module("jobs.model.harness", job, needs_internet=not settings.task_dir, **options)
    (evaluation,) = ctx.execute(
        Work(spec, folder, Evaluation, lambda _: Evaluation(), lambda _: model.paths())
    )
    ctx.outputs(tasks=evaluation.results, report=job.output)
    return evaluation


def _tensorboard_target(run: Run, model: Model) -> TensorBoardTarget:
    # Apart from training's, where a restart hides all later steps.
    return TensorBoardTarget(folder=f"{run.dir}/tensorboard/evaluation", step=model.step)


def _part(settings: EvaluateSettings, kind: type[_S]) -> _S:
    return kind(**settings.model_dump(include=set(kind.model_fields)))


def gpus_for(run: Run, model: ConvertedModel) -> int:
    """Return the fewest GPUs that hold the weights in half of their memory."""
    size = model.parameters * (4 if model.dtype == "float32" else 2)
    needed = math.ceil(2 * size / (run.settings.train.gpu_memory_gb * 2**30))
    return min(max(1, needed), run.resources("evaluate").gpus_per_node)


def _identity(run: Run, key: str, path: str) -> list[tuple[str, int, float]]:
    """The size and time of a user's file, or of each in a folder, so that an edit is evaluated anew."""
    if not path or run.dry:
        return []
    path = run.cluster.locate(path)
    info = run.files.stat(path)
    if info is None or info.is_folder != (key == "task_dir"):
        raise Mistake(
            f"evaluate.{key}: there is no {'folder' if key == 'task_dir' else 'file'} {path} on the cluster."
        )
    files, pending = [], [(path, info)]
    while pending:
        path, info = pending.pop()
        if not info.is_folder:
            files.append((path, info.size, info.modified))
            continue
        entries = run.files.list(path).items()
        pending += [
            (f"{path}/{name}", entry) for name, entry in entries if not name.startswith((".", "__pycache__"))
        ]
        if len(files) + len(pending) > _MOST_TASK_FILES or path == run.cluster.workdir:
            raise Mistake(
                f"evaluate.{key}: give a folder that holds only tasks, in at most {_MOST_TASK_FILES} files."
            )
    return sorted(files)


def _present(ctx: Context, evaluation: Evaluation, step: int) -> None:
    results, is_baseline = evaluation.results, "baseline" in ctx.report.state.stages
    ctx.report.of_step(step)
    ctx.outputs(step=step, **{name: results[name] for name in HELD_OUT_METRICS if name in results})
    if "loss" in results:
        ctx.report.headline(
            "held_out_loss",
            f"{results['loss']:.3f} (perplexity {results['perplexity']:,.1f})"
            + (f", {results['bits_per_byte']:.3f} bits per byte" if is_baseline else "")
            + f" at step {step:,}" * bool(step),
            label="Held-out loss",
            section="model",
        )
    if evaluation.sample:
        ctx.report.headline("sample", evaluation.sample, label="Sample", section="model")
        ctx.report.publish(Text(key="sample", title="Text that the model wrote", text=evaluation.sample))
    if results:
        where = f" ({evaluation.tokens:,} tokens of {evaluation.source})" if evaluation.tokens else ""
        rows = [_row(ctx.settings.evaluate, evaluation, name) for name in results]
        ctx.report.publish(Table(key="evaluation", title=f"Evaluation{where}", rows=rows))


def _row(
    settings: EvaluateSettings, evaluation: Evaluation, name: str
) -> dict[str, str | int | float | None]:
    value, error = evaluation.results[name], evaluation.standard_errors.get(name)
    verdicts = [
        f"{key.replace('_', ' ')} {limit:g}: {'met' if _meets(key, value, limit) else 'missed'}"
        for key, subject, limit in _thresholds(settings)
        if subject == name
    ]
    return {
        "result": name,
        "value": round(value, 4),
        "standard error": None if error is None else round(error, 4),
        "threshold": "; ".join(verdicts),
    }


def _thresholds(settings: EvaluateSettings) -> Iterator[tuple[str, str, float]]:
    for key, limits in (("at_most", settings.at_most), ("at_least", settings.at_least)):
        yield from ((key, name, limit) for name, limit in limits.items())


def _meets(key: str, value: float, limit: float) -> bool:
    return value <= limit if key == "at_most" else value >= limit


def missed_thresholds(settings: EvaluateSettings, evaluation: Evaluation) -> list[str]:
    """A sentence for each threshold that isn't met. One that wasn't measured isn't met."""
    misses = []
    for key, name, limit in _thresholds(settings):
        if (value := evaluation.results.get(name)) is None:
            hint = did_you_mean(name, list(evaluation.results))
            misses.append(f"evaluate.{key} names {name}, which wasn't measured.{hint}")
        elif not _meets(key, value, limit):
            misses.append(
                f"{name} is {value:.5g}, and evaluate.{key} asks for {key.replace('_', ' ')} {limit:g}."
            )
    return misses
