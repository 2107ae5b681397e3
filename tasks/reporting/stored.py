"""The display that keeps a run's state and views in its folder."""

import json
import time
from contextlib import suppress

from pydantic import TypeAdapter

from blocks.cluster import Files
from jobs.contract.errors import PretrainError
from tasks.reporting.report import Display
from tasks.reporting.views import View
from tasks.runtime.state import RUN_FILE, RunState, StageState
from tasks.runtime.store import read_record

_KEPT_LEDGERS = 100


class StoredDisplay(Display):
    """A lost write is made good by the next one, so a broken connection or a full disk stops nothing here."""

    def __init__(self, files: Files, run_dir: str, selected: list[str]) -> None:
        self._files, self._run_dir, self._selected = files, run_dir, selected
        self._path = f"{run_dir}/{RUN_FILE}"
        self._found = read_record(files, self._path, RunState)

    def whole(self, state: RunState) -> RunState:
        """This flow's state, with what other flows know of the stages that it leaves alone."""
        if (stored := read_record(self._files, self._path, RunState)) is None:
            return state
        stages = {
            name: self._merged(name, own, stored.stages.get(name, own)) for name, own in state.stages.items()
        }
        whole = state.model_copy(update={"stages": stages})
        unfinished = {stage.status for stage in stages.values()} & {"running", "failed", "cancelled"}
        if state.status == "done" and unfinished and self._found and self._found.status != "done":
            # Doing some stages doesn't finish a run whose other stages failed, or are still going.
            whole.status, whole.error, whole.follower = (
                self._found.status,
                self._found.error,
                self._found.follower,
            )
        return whole

    def changed(self, state: RunState) -> None:
        if state.follower:
            state.follower.seen = time.time()
        with suppress(PretrainError):
            self._files.write(self._path, self.whole(state).encode())

    def publish(self, stage: str, view: View) -> None:
        with suppress(PretrainError):
            self._files.write(f"{self._run_dir}/views/{stage}.{view.key}.json", view.encode())

    def restore(self) -> None:
        """Put back the state that this flow found."""
        if self._found:
            with suppress(PretrainError):
                self._files.write(self._path, self._found.encode())

    def _merged(self, name: str, own: StageState, stored: StageState) -> StageState:
        if name not in self._selected:
            return stored
        ledgers = [ledger for ledger in stored.ledgers if ledger not in own.ledgers] + own.ledgers
        return own.model_copy(update={"ledgers": ledgers[-_KEPT_LEDGERS:]})


def stored_views(files: Files, run_dir: str) -> dict[str, list[View]]:
    """By stage, in the order of their publishing."""
    folder = f"{run_dir}/views"
    views: dict[str, list[View]] = {}
    for name, _ in sorted(files.list(folder).items(), key=lambda item: (item[1].modified, item[0])):
        if name.endswith(".json") and (content := files.read(f"{folder}/{name}")):
            view: View = TypeAdapter(View).validate_python(json.loads(content))
            views.setdefault(name.partition(".")[0], []).append(view)
    return views
