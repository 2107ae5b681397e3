"""`pretrain-flows fetch`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blocks.cluster import Files
from flows.cli.common import Assignments, Cluster, RunFile, reached_run
from jobs.contract.errors import Mistake
from tasks.runs.html import REPORT_FILE, render_report
from tasks.runs.status import current_state

_CHUNK = 4 << 20


def fetch(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    to: Annotated[Path | None, Parameter(help="The folder to fill. By default, NAME-report.")] = None,
) -> None:
    """Copy a run's report and TensorBoard files to this machine. It works during a run too."""
    with reached_run(run_file, cluster, assignments) as (_, connection, run_dir):
        state = current_state(connection, run_dir)
        folder = to or Path(f"{state.name}-report")
        events = list(_walk(connection.files, run_dir, "tensorboard"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / REPORT_FILE).write_text(render_report(connection.files, state), encoding="utf-8")
            for name in events:
                _copy(connection.files, f"{run_dir}/{name}", folder / name)
        except OSError as error:
            raise Mistake(f"Can't write {error.filename}: {error.strerror}.") from error
    print(folder / REPORT_FILE)
    if events:
        print(f"tensorboard --logdir {folder / 'tensorboard'}")


def _walk(files: Files, root: str, folder: str) -> Iterator[str]:
    for name, info in files.list(f"{root}/{folder}").items():
        if "/" not in name and not name.startswith("."):
            yield from _walk(files, root, f"{folder}/{name}") if info.is_folder else [f"{folder}/{name}"]


def _copy(files: Files, source: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy:
        while chunk := files.read(source, copy.tell(), _CHUNK):
            copy.write(chunk)
