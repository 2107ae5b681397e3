"""The commands that come before a run: `plan`, `tune` and `forecast`."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import yaml
from cyclopts import Parameter

from blocks.kinds import names_block
from blocks.parsing import parse_settings
from blocks.settings import ClusterSettings
from flows.cli.common import Assignments, Cluster, JsonFlag, RunFile, is_name, named_run, whole_run
from flows.cli.local_prefect import use_prefect
from flows.cli.output import print_json
from flows.planning import forecast_of, plan_of, tune_run
from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.settings import format_money
from tasks.forecast.prediction import render_forecast
from tasks.planning.capacity import PlanRequest
from tasks.planning.summary import choices_of
from tasks.reporting.console import ConsoleDisplay, new_console, print_rows, printable
from tasks.reporting.report import displaying
from tasks.settings import RunSettings
from tasks.tune.stage import MOST_TRIALS, table_of

Target = Annotated[Path | None, Parameter(name="--to", help="The run file to write.")]


def plan(
    run_file: RunFile = None,
    /,
    *,
    gpus: Annotated[int, Parameter(help="How many GPUs there are, spares included.")] = 0,
    days: Annotated[float, Parameter(help="For how long.")] = 0,
    gpu_hours: Annotated[float, Parameter(help="The budget in GPU-hours.")] = 0,
    cost: Annotated[float, Parameter(help="The budget in money, at the cluster's node_hour_price.")] = 0,
    parameters: Annotated[str, Parameter(help="Fix the model's size, such as 7B.")] = "0",
    tokens: Annotated[str, Parameter(help="Fix the run's length, such as 300B.")] = "0",
    data_tokens: Annotated[str, Parameter(help="The data's size, where that can't be seen.")] = "0",
    cluster: Cluster = "",
    assignments: Assignments = (),
    to: Target = None,
    as_json: JsonFlag = False,
) -> None:
    """Choose a model, its length and its settings for a budget. What the run file sets is kept."""
    if is_name(run_file):
        raise Mistake(f"plan: there is no run file {run_file}.")
    sizes = {"parameters": parameters, "tokens": tokens, "data_tokens": data_tokens}
    request = parse_settings(
        PlanRequest, {"gpus": gpus, "days": days, "gpu_hours": gpu_hours, "cost": cost} | sizes
    )
    settings, named = named_run(run_file, cluster, assignments)
    summary, keys = plan_of(request, settings, named)
    if to:
        lines = [f"{row['what']}: {row['value']} ({row['rule']})" for row in summary["rules"]]
        comments = ["`pretrain-flows plan` chose:", *lines, *summary["notes"]]
        _write_run_file(to, _beside(to, keys, run_file, cluster), comments, run_file)
    if as_json:
        print_json(summary | {"file": str(to.absolute()) if to else None})
        return
    for rows in (summary["rules"], choices_of(summary)):
        print_rows(rows, new_console(stderr=False))
        print()
    following = (
        f"Next: pretrain-flows pretrain {to} --dry-run" if to else "--to FILE writes it as a run file."
    )
    print(printable("\n".join([*summary["notes"], following])))


def tune(
    run_file: RunFile = None,
    /,
    *,
    trials: Annotated[int, Parameter(help="The most layouts to time. By default, 12.")] = MOST_TRIALS,
    cluster: Cluster = "",
    assignments: Assignments = (),
    to: Target = None,
    as_json: JsonFlag = False,
) -> None:
    """Time layouts on the real nodes, in one job, and find the fastest. None changes what is learnt."""
    if to and is_name(run_file):
        raise Mistake(f"--to writes a run file with the fastest layout, and there is no run file {run_file}.")
    with whole_run(run_file, cluster, assignments) as (settings, named), closing(ConsoleDisplay()) as console:
        _use_blocks(settings, named)
        with displaying(console):
            summary = tune_run(settings, named, trials)
    if to:
        keys = settings.as_written()
        keys["train"] = keys.get("train", {}) | summary["best"] | {"mfu": summary["mfu"]}
        comments = ["`pretrain-flows tune` measured the layout and its MFU."]
        _write_run_file(to, _beside(to, keys, run_file, cluster), comments, run_file)
    if as_json:
        print_json(summary | {"file": str(to.absolute()) if to else None})
        return
    print_rows(table_of(summary["trials"]), new_console(stderr=False))
    _tell_cost(summary)
    best = yaml.safe_dump({"train": summary["best"] | {"mfu": summary["mfu"]}}, sort_keys=False)
    print(
        f"\nThe fastest is in {to}."
        if to
        else f"\nAdd this to the run file, or let --to FILE write it:\n\n{best}"
    )


def forecast(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    to: Annotated[Path, Parameter(help="The page to write. By default, forecast.html.")] = Path(
        "forecast.html"
    ),
    as_json: JsonFlag = False,
) -> None:
    """Train a ladder of small runs on the run's data, and predict its final validation loss."""
    if to.suffix.lower() not in (".html", ".htm"):
        raise Mistake(f"forecast --to takes the page for its plot, such as forecast.html, and not {to}.")
    with whole_run(run_file, cluster, assignments) as (settings, named), closing(ConsoleDisplay()) as console:
        _use_blocks(settings, named)
        with displaying(console):
            predicted, summary = forecast_of(settings, named)
    _write(to, render_forecast(settings.name, predicted))
    if as_json:
        print_json(summary | {"report": str(to.absolute())})
        return
    print_rows(predicted.rows(), new_console(stderr=False))
    print(f"\n{predicted.in_words()}")
    _tell_cost(summary)
    print(f"The plot is in {to}.", file=sys.stderr)


def _use_blocks(settings: RunSettings, cluster: ClusterSettings) -> None:
    if "block:" in settings.model_dump_json() + cluster.model_dump_json():
        use_prefect()


def _beside(target: Path, keys: dict[str, Any], source: Path | None, cluster: str) -> dict[str, Any]:
    """The keys, with the cluster's file as it is reached from the target's folder."""
    named, others = (
        keys.get("cluster", "mock"),
        {key: value for key, value in keys.items() if key != "cluster"},
    )
    if named == "mock" or names_block(named):
        return others if named == "mock" else {"cluster": named} | others
    start = source.parent if source and not cluster and (source.parent / named).exists() else Path()
    return {"cluster": os.path.relpath(start / Path(named).expanduser(), target.parent)} | others


def _write_run_file(target: Path, keys: dict[str, Any], comments: list[str], source: Path | None) -> None:
    """It is as private as its source, which may hold a webhook's address."""
    text = "".join(f"# {' '.join(line.split())}\n" for line in comments)
    mode = source.stat().st_mode & 0o666 | 0o600 if source else 0o666
    _write(target, text + yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), mode)


def _write(target: Path, text: str, mode: int = 0o666) -> None:
    """A file that is there already is kept beside the new one, since it may be the user's own."""
    try:
        if target.is_file() and target.read_bytes() != text.encode():
            names = (target.with_name(f"{target.name}.{number}") for number in range(1, 1_000_000))
            kept = target.rename(next(name for name in names if not name.exists()))
            print(f"The earlier {target} is now {kept}.", file=sys.stderr)
        write_atomically(target, text.encode(), mode)
    except OSError as error:
        raise Mistake(f"Can't write {target}: {error.strerror}.") from error


def _tell_cost(summary: dict[str, Any]) -> None:
    if summary["cost"] is not None:
        print(f"It has cost {format_money(summary['cost'])}, beside the run's own budget.")
