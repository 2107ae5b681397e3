"""What `evaluate`, `export`, `generate` and `inspect` share: work that leaves its run as it is."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from blocks.connecting import connected
from blocks.secrets import resolve_secret
from flows.cli.common import split_step, whole_run
from flows.cli.local_prefect import use_prefect
from flows.cli.output import print_json
from jobs.contract.errors import Mistake
from tasks.lineage.past import recall_past
from tasks.model.convert import Model, convert
from tasks.provision.stage import locate
from tasks.reporting.console import ConsoleDisplay, new_console, print_summary
from tasks.reporting.state import RunState
from tasks.runs.opening import new_report
from tasks.runs.stored import ViewsDisplay, last_account
from tasks.runtime.run import Run
from tasks.runtime.stage import Stage
from tasks.settings import RunSettings
from tasks.stages import STAGES


@contextmanager
def converted(
    given: str,
    cluster: str,
    assignments: Sequence[str],
    stages: Callable[[RunSettings], list[Stage[Any, Any]]],
) -> Iterator[tuple[Run, Model]]:
    """`stages` are those that will follow the conversion."""
    file, step = split_step(given)
    chosen = [*assignments, *([f"convert.checkpoint={step}"] if step else [])]
    with run_aside(file, cluster, chosen, lambda settings: [convert, *stages(settings)]) as run:
        yield run, convert(run, run.asked.convert.checkpoint)


@contextmanager
def run_aside(
    file: Path,
    cluster: str,
    assignments: Sequence[str],
    stages: Callable[[RunSettings], list[Stage[Any, Any]]],
) -> Iterator[Run]:
    """Open a run for these stages, beside whichever flow drives it."""
    with whole_run(file, cluster, assignments, reads_source=False) as (settings, named):
        if "block:" in settings.model_dump_json() + named.model_dump_json():
            use_prefect()
        located, following = locate(named), stages(settings)
        own = {"stages": [s.name for s in following if s.name in STAGES], "custom_stages": [], "notify": ""}
        settings = settings.model_copy(update=own | {"secrets": readable_secrets(settings.secrets)})
        with connected(located) as connection, closing(ConsoleDisplay()) as console:
            run = Run(settings, located, connection, new_report(settings), aside=True)
            last_account(connection, run.dir)
            recall_past(run)
            run.report.displays.extend([console, ViewsDisplay(run.files, run.dir, "evaluate-")])
            run.dispatcher.markers.overlook_cancel()
            for stage in following:
                stage.admit(run)
            yield run


def conclude(state: RunState, as_json: bool) -> None:
    state.status = "done"
    if as_json:
        print_json(state.summary())
    shown = {name: stage for name, stage in state.stages.items() if stage.status != "skipped"}
    print_summary(state.model_copy(update={"stages": shown}), new_console(stderr=as_json))


def readable_secrets(secrets: dict[str, str]) -> dict[str, str]:
    """The run's secrets may be on another machine, and these jobs seldom need them."""
    found = {}
    for name, place in secrets.items():
        try:
            if place:
                resolve_secret(place)
                found[name] = place
        except Mistake:
            print(f"The secret {place} can't be read here, so the jobs go without {name}.", file=sys.stderr)
    return found
