"""The commands that copy and remove a run's files: `fetch` and `clean`."""

import posixpath
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.filesize import decimal
from rich.progress import Progress

from blocks.cluster import Files
from flows.cli.common import Assignments, Cluster, JsonFlag, RunFile, reached_run, split_step
from flows.cli.model import exported
from flows.cli.one_checkpoint import converted
from flows.cli.output import print_json
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.model import FOLDER_LAYOUT, Format
from tasks.reporting.console import new_console, print_rows
from tasks.reporting.state import RunState
from tasks.reporting.summary import Row
from tasks.runs.cleaning import Removable, removable, remove, space_taken
from tasks.runs.comparing import with_members
from tasks.runs.fetching import fetch_model, find_model, models_of
from tasks.runs.html import REPORT_FILE, render_report
from tasks.runs.proving import proven
from tasks.runs.status import standing
from tasks.runs.stored import last_account

_CHUNK = 4 << 20
_OUR_PAGES = b'''content="default-src 'none'; style-src 'unsafe-inline'"'''
"""Every release's reports have this."""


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
            if (page := folder / REPORT_FILE).exists() and _OUR_PAGES not in page.read_bytes():
                raise Mistake(
                    f"{page} is no report of ours, so nothing was written. Move it, or choose --to."
                )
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
        made_at, found = find_model(connection.files, state, kind, int(step) if step.isdecimal() else None)
        make_again = partial(_make_again, f"{file or state.name}@{made_at}", cluster, assignments, kind)
        if found.layout < FOLDER_LAYOUT:
            _bring_up_to_date(make_again)
        folder = to or Path(f"{state.name}{step and f'-{step}'}-{kind or 'model'}")
        try:
            _copy_model(connection.files, state, kind, made_at, folder)
        except Mistake as error:
            if error.cause != Cause.DAMAGED_OUTPUT:
                raise
            print(f"{error} Making it again.", file=sys.stderr)
            _, found = find_model(connection.files, state, kind, made_at)
            connection.files.remove(f"{posixpath.dirname(found.path)}/records/0.json")
            make_again()
            _copy_model(connection.files, state, kind, made_at, folder)
    print(folder)


def _copy_model(files: Files, state: RunState, kind: str, step: int, folder: Path) -> None:
    _, model = find_model(files, state, kind, step)
    others = [each for _, each in models_of(files, state.run_dir, kind)]
    with Progress(console=new_console(stderr=True), transient=True) as bar:
        task = bar.add_task("fetch")
        try:
            fetch_model(
                files, model, folder, lambda n, total: bar.update(task, completed=n, total=total), others
            )
        except OSError as error:
            raise Mistake(f"Can't write in {folder}: {error.strerror}.") from error


def _make_again(name: str, cluster: str, assignments: Assignments, kind: str) -> None:
    if kind:
        exported(name, cluster, [*assignments, f"export.formats={kind}", "export.upload=''"])
    else:
        with converted(name, cluster, assignments, lambda _: []):
            pass


def _bring_up_to_date(make_again: Callable[[], None]) -> None:
    """The checkpoint may be gone, and then the old files must do."""
    try:
        make_again()
    except PretrainError as error:
        print(
            f"This model can't be converted again: {error}\n"
            "Release 0.1.0 wrote these files, which transformers 4 misreads. Load them with transformers 5.",
            file=sys.stderr,
        )


def _walk(files: Files, root: str, folder: str) -> Iterator[str]:
    for name, info in files.list(f"{root}/{folder}").items():
        if "/" not in name and not name.startswith("."):
            yield from _walk(files, root, f"{folder}/{name}") if info.is_folder else [f"{folder}/{name}"]


def _copy(files: Files, source: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy:
        while chunk := files.read(source, copy.tell(), _CHUNK):
            copy.write(chunk)


_MOST_SHOWN = 20


def clean(
    name: Annotated[Path | None, Parameter(name="NAME", help="A run. By default, the whole workdir.")] = None,
    /,
    *,
    cluster: Cluster = "",
    dry_run: Annotated[bool, Parameter(help="Only show it.")] = False,
    yes: Annotated[bool, Parameter(help="Don't ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what takes the space, and remove what no run needs."""
    with reached_run(name, cluster, ()) as (located, connection, run_dir):
        workdir, only = located.workdir, run_dir.rpartition("/")[2] if name else ""
        if only:
            last_account(connection, run_dir)
        taken, doomed = space_taken(connection.files, workdir, only), removable(connection, workdir, only)
        _show(workdir, taken, doomed, as_json)
        removed: list[Removable] = []
        if doomed and not dry_run and (yes or _is_confirmed()):
            # A run may have started while the question waited.
            still = {each.path for each in (doomed if yes else removable(connection, workdir, only))}
            removed = proven(located, connection, [each for each in doomed if each.path in still], _warn)
            remove(connection.files, removed)
            print(f"Removed {decimal(sum(each.bytes for each in removed))}.", file=sys.stderr)
    if as_json:
        listed = [each.model_dump() for each in doomed]
        print_json({"bytes": taken, "removable": listed, "removed": [each.path for each in removed]})


def _show(workdir: str, taken: dict[str, int], doomed: list[Removable], as_json: bool) -> None:
    console = new_console(stderr=as_json)
    sizes: list[Row] = [
        {"takes space": path.removeprefix(f"{workdir}/"), "size": decimal(size)}
        for path, size in taken.items()
    ]
    spare: list[Row] = [
        {
            "safe to remove": each.path.removeprefix(f"{workdir}/"),
            "size": decimal(each.bytes),
            "why": each.why,
        }
        for each in doomed
    ]
    for rows in filter(None, (sizes[:_MOST_SHOWN], spare)):
        print_rows(rows, console)
        console.print()
    total = decimal(sum(each.bytes for each in doomed))
    console.print(
        f"{total} of {decimal(sum(taken.values()))} can go." if doomed else "Nothing is safe to remove."
    )


def _warn(text: str) -> None:
    print(text, file=sys.stderr)


def _is_confirmed() -> bool:
    if not sys.stdin.isatty():
        raise Mistake("Nothing was removed: there is no terminal to ask on. Add --yes, or --dry-run.")
    print("Remove it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
