"""A workdir's runs, in the same few round trips however many there are."""

import time
from collections.abc import Iterable, Sequence
from functools import partial

from pydantic import BaseModel

from blocks.cluster import Connection, Files
from blocks.disk_errors import where_allowed
from jobs.contract.events import parse_event
from jobs.contract.train import CHECKPOINT_RECORD, Checkpoint, is_checkpoint_name
from tasks.reporting.state import HEARTBEAT_SECONDS, RUN_FILE, RunState, StageState
from tasks.reporting.views import LineChart
from tasks.runtime.ledger import read_whole
from tasks.runtime.submission import NAME_PREFIX

_TAIL_BYTES = 4096


class Listed(BaseModel):
    name: str
    status: str
    """As `status` gives it."""
    state: str
    step: int | None = None
    loss: float | None = None
    stage: str = ""
    """The last stage that is running."""
    max_steps: int | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    goodput: float | None = None
    gpus: dict[str, float | bool] | None = None
    owner: str = ""
    age_seconds: float = 0
    """Since it last changed."""
    bytes: int = 0
    cost: float | None = None
    """As of the last report of a flow's, which is at most five minutes old while one follows the run."""


def stored_states(files: Files, workdir: str) -> dict[str, RunState | None]:
    """Return each run's state by name, or None where its `run.json` is damaged or missing.

    A folder that this user can't read is left out.
    """
    listed = files.list(workdir)
    names = sorted(n for n, info in listed.items() if info.is_folder and n[0] != "." and n != "data")
    paths = {name: f"{workdir}/{name}/{RUN_FILE}" for name in names}
    contents, denied = where_allowed(files.read_many, list(paths.values()))
    lacking = [name for name in names if paths[name] not in contents and paths[name] not in denied]
    parts, _ = where_allowed(files.stat_many, [f"{workdir}/{name}/train/ledger" for name in lacking])
    return {
        name: RunState.if_whole(contents.get(path), path)
        for name, path in paths.items()
        if path in contents or f"{workdir}/{name}/train/ledger" in parts
    }


def has_unreadable_runs(files: Files, workdir: str) -> bool:
    """Whether a folder that may be a colleague's run is closed to this user."""
    names = [name for name, info in files.list(workdir).items() if info.is_folder and name[0] != "."]
    paths = [f"{workdir}/{name}/{RUN_FILE}" for name in names if name != "lost+found"]
    return bool(where_allowed(partial(files.tail_many, size=1), paths)[1])


def is_followed(state: RunState | None) -> bool:
    """Whether a flow drives the run. Another user's controller isn't listed, so its heartbeat counts."""
    follower = state.follower if state and state.status == "running" else None
    return bool(
        follower
        and (follower.alive or (follower.controller and time.time() - follower.seen < 5 * HEARTBEAT_SECONDS))
    )


def list_runs(connection: Connection, workdir: str, price: float = 0, sized: bool = True) -> list[Listed]:
    """The most recently changed first. To be `sized`, every file of every run must be looked at."""
    files, states = connection.files, stored_states(connection.files, workdir)
    folders = {name: f"{workdir}/{name}" for name in states}
    live = [job.folder for job in connection.scheduler.live_jobs(NAME_PREFIX)]
    usage = files.usage(list(folders.values())) if sized else {}
    newest = _newest_checkpoints(files, folders.values())
    watched = [f"{folder}/{name}" for folder in folders.values() for name in (RUN_FILE, "checkpoints")]
    changed = files.stat_many(watched)
    logs = files.tail_many(
        [f"{f}/{log}" for f in live if "/train/ledger/" in f for log in ("0.log", "0.0.log")], _TAIL_BYTES
    )
    rows = []
    for name, state in states.items():
        folder = folders[name]
        row = _row(name, state, [each.removeprefix(folder) for each in live if each.startswith(f"{folder}/")])
        _add_progress(
            row, state, newest.get(folder), [t for p, t in logs.items() if p.startswith(f"{folder}/train/")]
        )
        if state and (state.node_hours or not state.report):
            state.node_hour_price = price or state.node_hour_price
            row.cost = state.cost
        row.bytes, row.owner = usage.get(folder, (0, ""))
        times = [
            info.modified for part in (RUN_FILE, "checkpoints") if (info := changed.get(f"{folder}/{part}"))
        ]
        row.age_seconds = round(max(0.0, time.time() - max(times, default=time.time())))
        rows.append(row)
    return sorted(rows, key=lambda row: row.age_seconds)


def _newest_checkpoints(files: Files, run_dirs: Iterable[str]) -> dict[str, Checkpoint]:
    listed = files.list_many([f"{each}/checkpoints" for each in run_dirs])
    newest = [
        f"{folder}/{max(own)}"
        for folder, names in listed.items()
        if (own := list(filter(is_checkpoint_name, names)))
    ]
    contents = files.read_many([f"{each}/{CHECKPOINT_RECORD}" for each in newest])
    found = (Checkpoint.found_in(each, contents.get(f"{each}/{CHECKPOINT_RECORD}", b"")) for each in newest)
    return {each.path.rsplit("/", 2)[0]: each for each in found if each}


def _row(name: str, state: RunState | None, jobs: list[str]) -> Listed:
    status = state.status if state else "running"
    # A finished run stays so while one of its checkpoints is evaluated.
    is_driven = any(job.startswith(("/train/", "/controller/")) for job in jobs)
    if is_driven or (status == "running" and (jobs or is_followed(state))):
        return Listed(name=name, status="running", state="running")
    if status == "running":
        return Listed(name=name, status="failed", state="interrupted")
    return Listed(name=name, status=status, state=status)


def _add_progress(row: Listed, state: RunState | None, newest: Checkpoint | None, logs: list[bytes]) -> None:
    if newest:
        row.step, row.loss = newest.step, next(reversed(newest.recent_losses), None)
    trained = state.stages.get("train", StageState()).outputs if state else {}
    if "final_loss" in trained and row.step in (None, trained.get("steps")):
        row.step, row.max_steps, row.loss = trained["steps"], trained["steps"], trained["final_loss"]
    row.goodput = trained.get("goodput")
    if state and row.state == "running":
        running = [name for name, stage in state.stages.items() if stage.status == "running"]
        row.stage, row.gpus = "".join(running[-1:]), trained.get("gpus") if logs else None
    for line in (line for log in logs for line in log.decode(errors="replace").splitlines()):
        if (event := parse_event(line)) and event["kind"] == "step":
            row.step, row.max_steps, row.loss = event["step"], event.get("total"), event["loss"]
            row.tokens_per_second, row.seconds_left = map(event.get, ("tokens_per_second", "seconds_left"))


def loss_curves(files: Files, workdir: str, names: Sequence[str]) -> dict[str, list[float]]:
    """Each run's training losses, as of the last time that a flow plotted them."""
    paths = {f"{workdir}/{name}/views/train.train-loss.json": name for name in names}
    charts = read_whole(files, list(paths), LineChart)
    return {paths[path]: [y for _, y in chart.series.get("training", [])] for path, chart in charts.items()}
