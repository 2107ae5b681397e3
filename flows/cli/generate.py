"""`pretrain-flows generate`."""

from typing import Annotated

from cyclopts import Parameter

from blocks.parsing import parse_settings
from flows.cli.common import Assignments, Cluster, JsonFlag, Step
from flows.cli.one_checkpoint import converted
from flows.cli.output import print_json
from jobs.contract.model import GenerateSettings
from tasks.model.convert import check_hugging_face
from tasks.model.generate import generate as generate_stage
from tasks.reporting.console import printable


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
        check_hugging_face(run, "evaluate")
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
