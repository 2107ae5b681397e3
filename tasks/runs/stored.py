"""The display that keeps a run's state and views in its folder."""

import time
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from blocks.cluster import Connection, Files
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.suggest import did_you_mean
from tasks.reporting.report import Display
from tasks.reporting.state import HEARTBEAT_SECONDS, RUN_FILE, RunState, StageState
from tasks.reporting.views import View
from tasks.settings import SWEEP_SUFFIX
from tasks.stages import STAGES

_KEPT_LEDGERS = 100
_KEPT_JOBS = 1000


def stored_state(files: Files, run_dir: str) -> RunState | None:
    """None where it is missing or damaged: it is only a view, and the next flow writes it again."""
    path = f"{run_dir}/{RUN_FILE}"
    return RunState.if_whole(files.read(path), path)


def last_account(connection: Connection, run_dir: str) -> RunState:
    """Raises `Mistake` if there is no such run."""
    if state := stored_state(connection.files, run_dir):
        return state
    workdir, _, name = run_dir.rpartition("/")
    if connection.files.list(run_dir).keys() - {"cancelled"}:
        return RunState(name=name, run_dir=run_dir, stages={stage: StageState() for stage in STAGES})
    others = [
        other for other in connection.files.list(workdir) if not other.startswith(".") and other != "data"
    ]
    sweep = name + SWEEP_SUFFIX
    hint = f' Its sweep is named "{sweep}".' if sweep in others else did_you_mean(name, others)
    raise Mistake(f'There is no run "{name}" in {workdir}.{hint}', Cause.NO_RUN)


class ViewsDisplay(Display):
    """Keeps some views in a run's folder, and nothing of the state."""

    def __init__(self, files: Files, run_dir: str, prefix: str = "") -> None:
        self._files, self._run_dir, self._prefix = files, run_dir, prefix

    def publish(self, stage: str, view: View) -> None:
        with suppress(PretrainError):
            if view.key.startswith(self._prefix):
                self._files.write(f"{self._run_dir}/views/{stage}.{view.key}.json", view.encode())

    def withdraw_views(self, stage: str) -> None:
        with suppress(PretrainError):
            names = self._files.list(folder := f"{self._run_dir}/views")
            if own := [f"{folder}/{name}" for name in names if name.startswith(f"{stage}.")]:
                self._files.remove_many(own)


class StoredDisplay(ViewsDisplay):
    """A lost write is made good by the next one, so a broken connection or a full disk stops nothing here."""

    def __init__(self, files: Files, run_dir: str) -> None:
        super().__init__(files, run_dir)
        self._path = f"{run_dir}/{RUN_FILE}"
        self._own_stages: set[str] = set()
        self._written_at = time.monotonic()
        self.found = stored_state(files, run_dir)

    def whole(self, state: RunState) -> RunState:
        """This flow's state, with what other flows know of the stages that it leaves alone."""
        self._own_stages |= {name for name, stage in state.stages.items() if stage.status != "skipped"}
        if (stored := stored_state(self._files, self._run_dir)) is None:
            return state
        stages = stored.stages | {
            name: self._merged(name, own, stored.stages.get(name, own)) for name, own in state.stages.items()
        }
        if _only_validates(state, stored):
            stages["validate"] = state.stages["validate"]
        kept = {
            name: getattr(state, name) or getattr(stored, name)
            for name in ("request", "node_hours", "gpu_hours")
        }
        whole = state.model_copy(update={"stages": stages, **kept})
        unfinished = {stage.status for stage in stages.values()} & {"running", "failed", "cancelled"}
        if state.status == "done" and unfinished and (found := self.found) and found.status != "done":
            # Doing some stages doesn't finish a run whose other stages failed, or are still going.
            whole.status, whole.error, whole.follower = found.status, found.error, found.follower
            whole.request, whole.settings = found.request, found.settings
        return whole

    def changed(self, state: RunState) -> None:
        self._written_at = time.monotonic()
        if state.follower:
            state.follower.seen = time.time()
        with suppress(PretrainError):
            self._files.write(self._path, self.whole(state).encode())

    def heartbeat(self, state: RunState) -> None:
        if time.monotonic() - self._written_at > HEARTBEAT_SECONDS:
            self.changed(state)

    def restore(self) -> None:
        """Put back the state that this flow found."""
        if self.found:
            with suppress(PretrainError):
                self._files.write(self._path, self.found.encode())

    def _merged(self, name: str, own: StageState, stored: StageState) -> StageState:
        if name not in self._own_stages:
            return stored
        ledgers = [ledger for ledger in stored.ledgers if ledger not in own.ledgers] + own.ledgers
        earlier = [job for job in dict.fromkeys(stored.earlier_jobs + stored.jobs) if job not in own.jobs]
        return own.model_copy(
            update={"ledgers": ledgers[-_KEPT_LEDGERS:], "earlier_jobs": earlier[-_KEPT_JOBS:]}
        )


def _only_validates(state: RunState, stored: RunState) -> bool:
    """Each such validation reports on itself. Those of a run that trains are a part of its cost."""
    has_other_work = any(stage.ledgers for name, stage in stored.stages.items() if name != "validate")
    return state.settings.get("stages") == ["validate"] and not has_other_work


def stored_views(files: Files, run_dir: str) -> dict[str, list[View]]:
    """Return each stage's views in the order in which they were published. A damaged one is left out."""
    folder = f"{run_dir}/views"
    listed = sorted(files.list(folder).items(), key=lambda item: (item[1].modified, item[0]))
    names = [name for name, _ in listed if name.endswith(".json")]
    contents = files.read_many([f"{folder}/{name}" for name in names])
    views: dict[str, list[View]] = {}
    for name in names:
        with suppress(ValidationError):
            view: View = TypeAdapter(View).validate_json(contents.get(f"{folder}/{name}", b""))
            views.setdefault(name.partition(".")[0], []).append(view)
    return views
