"""The commands that work on one checkpoint of a run: `evaluate`, `export` and `generate`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from cyclopts import Parameter

from blocks.parsing import parse_settings
from flows.cli.common import Assignments, Cluster, JsonFlag, Step
from flows.cli.derived_runs import evaluate_baseline, is_published
from flows.cli.one_checkpoint import conclude, converted
from flows.cli.output import print_json
from jobs.contract.errors import Mistake
from jobs.contract.model import GenerateSettings
from tasks.model.convert import check_hugging_face, check_writes_text, convert
from tasks.model.evaluate import evaluate as evaluate_stage
from tasks.model.export import export as export_stage
from tasks.model.generate import generate as generate_stage
from tasks.reporting.console import printable
from tasks.runtime.retries import remaking
from tasks.runtime.run import Run
from tasks.runtime.stage import Stage
from tasks.settings import RunSettings


def evaluate(
    name: Annotated[
        str,
        Parameter(name="NAME[@STEP]", help="A run's name or file, or a Hugging Face folder or OWNER/NAME."),
    ],
    /,
    *,
    like: Annotated[str, Parameter(help="Score a folder or a hub id as this run is scored.")] = "",
    cluster: Cluster = "",
    assignments: Assignments = (),
    as_json: JsonFlag = False,
) -> None:
    """Convert and measure any kept checkpoint, or measure a published model. The run is left as it is."""
    if is_published(name, cluster):
        evaluate_baseline(name, like, cluster, assignments, as_json)
        return
    if like:
        raise Mistake(f'--like is for a Hugging Face folder or an OWNER/NAME on the hub, and not "{name}".')
    with converted(name, cluster, assignments, lambda _: [evaluate_stage]) as (run, model):
        evaluate_stage(run, model)
    conclude(run.report.state, as_json)


def export(
    name: Step, /, *, cluster: Cluster = "", assignments: Assignments = (), as_json: JsonFlag = False
) -> None:
    """Convert and export any kept checkpoint. The run may be training, and is left as it is."""
    conclude(exported(name, cluster, assignments).report.state, as_json)


def exported(name: str, cluster: str, assignments: Sequence[str]) -> Run:
    with converted(name, cluster, assignments, _stages_of_export) as (run, model):
        evaluation = evaluate_stage(run, model) if run.selected("evaluate") else None
        remaking(run.report, partial(export_stage, run, model, evaluation), partial(convert, run, model.step))
    return run


def _stages_of_export(settings: RunSettings) -> list[Stage[Any, Any]]:
    has_thresholds = settings.evaluate.at_most or settings.evaluate.at_least
    return [evaluate_stage, export_stage] if has_thresholds or settings.export.upload else [export_stage]


def generate(
    name: Step,
    /,
    *,
    cluster: Cluster = "",
    prompt: Annotated[
        str, Parameter(help="The text to go on from. By default, evaluate.prompt.", allow_leading_hyphen=True)
    ] = "",
    max_tokens: Annotated[int, Parameter(help="The most tokens to add. By default, 100.")] = 100,
    temperature: Annotated[float, Parameter(help="0 takes the likeliest token. By default, 0.8.")] = 0.8,
    seed: Annotated[int, Parameter(help="Another gives another text.")] = 0,
    assignments: Assignments = (),
    as_json: JsonFlag = False,
) -> None:
    """Print a model's continuation of a prompt. A job on the cluster writes it."""
    given = {"prompt": prompt or "-", "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    settings = parse_settings(GenerateSettings, given)
    with converted(name, cluster, assignments, lambda _: [generate_stage]) as (run, model):
        check_hugging_face(run)
        check_writes_text(run, "generate")
        settings.prompt = prompt or run.settings.evaluate.prompt
        text = generate_stage(run, model, settings)
    if as_json:
        print_json(
            {
                "status": "done",
                "name": run.settings.name,
                "step": model.step,
                "prompt": settings.prompt,
                "text": text,
            }
        )
    else:
        print(printable(settings.prompt + text))
