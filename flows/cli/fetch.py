"""`pretrain-flows fetch`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.progress import Progress

from blocks.cluster import Files
from flows.cli.common import Assignments, Cluster, RunFile, reached_run, split_step
from jobs.contract.errors import Mistake
from jobs.contract.model import Format
from tasks.reporting.console import new_console
from tasks.runs.comparing import with_members
from tasks.runs.fetching import fetch_model, find_model
from tasks.runs.html import REPORT_FILE, render_report
from tasks.runs.status import standing
from tasks.runs.stored import last_account

_CHUNK = 4 << 20


def fetch(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    to: Annotated[Path | None, Parameter(help="By default, NAME-report or NAME-model.")] = None,
    model: Annotated[
        bool, Parameter(help="Copy the Hugging Face folder instead, also of NAME@STEP.")
    ] = False,
    format: Annotated[Format | None, Parameter(help="Copy this export instead.")] = None,
) -> None:
    """Copy a run's report and TensorBoard files, or its model, to this machine. It works during a run too."""
    if model or format:
        return _fetch_model(run_file, cluster, assignments, to, format or "")
    with reached_run(run_file, cluster, assignments) as (_, connection, run_dir):
        state = with_members(connection, standing(connection, run_dir))
        html = render_report(connection.files, state, connection.scheduler)
        folder = to or Path(f"{state.name}-report")
        events = list(_walk(connection.files, run_dir, "tensorboard"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / REPORT_FILE).write_text(html, encoding="utf-8")
            for name in events:
                _copy(connection.files, f"{run_dir}/{name}", folder / name)
        except OSError as error:
            raise Mistake(f"Can't write {error.filename}: {error.strerror}.") from error
    print(folder / REPORT_FILE)
    if events:
        print(f"tensorboard --logdir {folder / 'tensorboard'}")
    return None


def _fetch_model(
    given: Path | None, cluster: str, assignments: Assignments, to: Path | None, kind: str
) -> None:
    file, step = split_step(str(given)) if given else (None, "")
    if step == "best":
        raise Mistake(
            "fetch takes a step's number. `pretrain-flows evaluate NAME@best` shows the best one's."
        )
    with reached_run(file, cluster, assignments) as (_, connection, run_dir):
        state = last_account(connection, run_dir)
        found = find_model(connection.files, state, kind, int(step) if step.isdecimal() else None)
        folder = to or Path(f"{state.name}{step and f'-{step}'}-{kind or 'model'}")
        with Progress(console=new_console(stderr=True), transient=True) as bar:
            task = bar.add_task("fetch")
            try:
                fetch_model(
                    connection.files,
                    found,
                    folder,
                    lambda n, total: bar.update(task, completed=n, total=total),
                )
            except OSError as error:
                raise Mistake(f"Can't write in {folder}: {error.strerror}.") from error
    print(folder)


def _walk(files: Files, root: str, folder: str) -> Iterator[str]:
    for name, info in files.list(f"{root}/{folder}").items():
        if "/" not in name and not name.startswith("."):
            yield from _walk(files, root, f"{folder}/{name}") if info.is_folder else [f"{folder}/{name}"]


def _copy(files: Files, source: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy:
        while chunk := files.read(source, copy.tell(), _CHUNK):
            copy.write(chunk)
