"""The display that keeps a run's state and views in its folder."""

import json
import time
from contextlib import suppress

from pydantic import TypeAdapter

from blocks.cluster import Files, Unreachable
from tasks.reporting.report import Display
from tasks.reporting.views import View
from tasks.runtime.state import RUN_FILE, RunState, StageState
from tasks.runtime.store import read_record

_KEPT_LEDGERS = 100


class StoredDisplay(Display):
    """A lost write is made good by the next one, so a broken connection stops nothing here."""

    def __init__(self, files: Files, run_dir: str, selected: list[str]) -> None:
        self._files, self._run_dir, self._selected = files, run_dir, selected
        earlier = read_record(files, f"{run_dir}/{RUN_FILE}", RunState)
        self._earlier = earlier.stages if earlier else {}

    def whole(self, state: RunState) -> RunState:
        """This flow's state, with what earlier flows knew of the stages that it leaves alone."""
        stages = {name: self._merged(name, stage) for name, stage in state.stages.items()}
        return state.model_copy(update={"stages": stages})

    def changed(self, state: RunState) -> None:
        if state.follower:
            state.follower.seen = time.time()
        with suppress(Unreachable):
            self._files.write(f"{self._run_dir}/{RUN_FILE}", self.whole(state).encode())

    def publish(self, stage: str, view: View) -> None:
        with suppress(Unreachable):
            self._files.write(f"{self._run_dir}/views/{stage}.{view.key}.json", view.encode())

    def _merged(self, name: str, stage: StageState) -> StageState:
        earlier = self._earlier.get(name, stage)
        if name not in self._selected:
            return earlier
        ledgers = [ledger for ledger in earlier.ledgers if ledger not in stage.ledgers] + stage.ledgers
        return stage.model_copy(update={"ledgers": ledgers[-_KEPT_LEDGERS:]})


def stored_views(files: Files, run_dir: str) -> dict[str, list[View]]:
    """By stage, in the order of their publishing."""
    folder = f"{run_dir}/views"
    views: dict[str, list[View]] = {}
    for name, _ in sorted(files.list(folder).items(), key=lambda item: (item[1].modified, item[0])):
        if name.endswith(".json") and (content := files.read(f"{folder}/{name}")):
            view: View = TypeAdapter(View).validate_python(json.loads(content))
            views.setdefault(name.partition(".")[0], []).append(view)
    return views
