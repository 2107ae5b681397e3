"""The command `average`, and `evaluate` for a published model."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from blocks.connecting import connected
from blocks.parsing import parse_settings, with_assignments
from blocks.settings import ClusterSettings
from flows.cli.common import (
    Assignments,
    Cluster,
    JsonFlag,
    is_name,
    named_run,
    reached_cluster,
    split_step,
    whole_run,
)
from flows.cli.local_prefect import use_prefect
from flows.cli.one_checkpoint import conclude, readable_secrets
from flows.derived_runs import baseline_name, looking, run_average, run_baseline
from jobs.contract.errors import Mistake
from tasks.lineage.training_state import flat
from tasks.model.average import find_parts
from tasks.provision.stage import locate
from tasks.reporting.console import ConsoleDisplay
from tasks.reporting.report import displaying
from tasks.reporting.state import RunState
from tasks.runs.stored import last_account
from tasks.settings import RunSettings

_AFTER_TRAINING = ("convert", "evaluate", "export")
_OF_ANY_JOB = ("resources", "secrets", "retries")
_NOT_PASSED_ON = (
    f"stages={','.join(_AFTER_TRAINING)}",
    "custom_stages=[]",
    'notify=""',
    "teardown=false",
    'train.mirror=""',
    "convert.checkpoint=latest",
    "evaluate.every=0",
    'export.upload=""',
)
"""An average takes its source's settings but for these. Above all, it mustn't replace its source's upload."""


def average(
    checkpoints: Annotated[
        list[str], Parameter(name="NAME@STEP", help="Two or more. A step may also be latest or best.")
    ],
    /,
    *,
    name: Annotated[str, Parameter(help="The name of the new run that holds the average.")],
    cluster: Cluster = "",
    assignments: Assignments = (),
    as_json: JsonFlag = False,
) -> None:
    """Average kept checkpoints into a new run's model, and convert, evaluate and export that."""
    if len(checkpoints) < 2:
        raise Mistake("average takes two or more checkpoints, such as gpt@9000 gpt@10000.")
    _refuse_other_keys("average", assignments, (*_AFTER_TRAINING, "stages"))
    name = parse_settings(RunSettings, {"name": name}).name
    given = [split_step(each) for each in checkpoints]
    settings, named = named_run(given[0][0], cluster, ())
    wanted = [(named_run(file, cluster, ())[0].name, step) for file, step in given]
    with connected(located := locate(named)) as connection:
        for source, _ in wanted:
            last_account(connection, f"{located.workdir}/{source}")
        parts = find_parts(looking(settings, located, connection), wanted)
        newest = next(
            file for (file, _), (own, _) in zip(given, wanted, strict=True) if own == parts[-1].name
        )
        with whole_run(newest, cluster, [*_NOT_PASSED_ON, *assignments], reads_source=False) as (settings, _):
            if "convert" not in settings.stages or set(settings.stages) - set(_AFTER_TRAINING):
                raise Mistake("stages: an average is converted, and may then be evaluated and exported.")
            source_run = looking(_for_here(settings, named), located, connection)
            _show(lambda: run_average(source_run, name, parts), as_json)


def is_published(given: str, cluster: str) -> bool:
    """Whether what `evaluate` was given is a folder or a hub id, and not a run's name or file."""
    file, step = split_step(given)
    if step or file.is_file() or file.suffix in (".yaml", ".yml"):
        return False
    if not is_name(file):
        return True
    with reached_cluster(cluster) as (located, connection):
        return bool(connection.files.stat(f"{located.locate(given)}/config.json"))


def evaluate_baseline(
    source: str, like: str, cluster: str, assignments: Sequence[str], as_json: bool
) -> None:
    _refuse_other_keys("A published model", assignments, ("evaluate", "train.model.context"))
    keys: dict[str, Any] = {"stages": ["evaluate"]}
    if like:
        with whole_run(Path(like), cluster, (), reads_source=False) as (theirs, named):
            like, keys = (
                theirs.name,
                keys | theirs.model_dump(include={"evaluate", *_OF_ANY_JOB}, exclude_unset=True),
            )
        keys = with_assignments(keys, ["evaluate.every=0", "evaluate.at_most={}", "evaluate.at_least={}"])
    else:
        named = named_run(None, cluster, ())[1]
    keys["name"] = baseline_name(source, like)
    settings = _for_here(parse_settings(RunSettings, with_assignments(keys, assignments)), named)
    with connected(located := locate(named)) as connection:
        _show(lambda: run_baseline(looking(settings, located, connection), source, like), as_json)


def _refuse_other_keys(who: str, assignments: Sequence[str], sections: Sequence[str]) -> None:
    known = (*sections, *_OF_ANY_JOB)
    for key in flat(with_assignments({}, assignments)):
        if not f"{key}.".startswith(tuple(f"{each}." for each in known)):
            raise Mistake(f"{who} has no use for {key}. --set takes {', '.join(known)}.")


def _for_here(settings: RunSettings, cluster: ClusterSettings) -> RunSettings:
    if "block:" in settings.model_dump_json() + cluster.model_dump_json():
        use_prefect()
    return settings.model_copy(update={"secrets": readable_secrets(settings.secrets)})


def _show(run: Callable[[], RunState], as_json: bool) -> None:
    with closing(ConsoleDisplay()) as console, displaying(console):
        state = run()
    conclude(state, as_json)
