"""The display that is Prefect's UI: logs, progress bars, artifacts, retries, events and assets."""

import base64
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import artifacts
from prefect.assets import Asset, AssetProperties
from prefect.context import AssetContext, TaskRunContext
from prefect.events import emit_event
from prefect.logging import get_logger, get_run_logger
from prefect.states import AwaitingRetry, Retrying, State
from prefect.task_engine import SyncTaskRunEngine

from jobs.contract.records import fingerprint
from tasks.reporting.charts import draw
from tasks.reporting.prefect_server import while_server_answers
from tasks.reporting.report import Display, in_flow
from tasks.reporting.state import RunState
from tasks.reporting.summary import stage_rows
from tasks.reporting.views import Table, Text, View

_NEVER = -float("inf")
_PROGRESS_SECONDS = 2.0
_PROGRESS_LOG_SECONDS = 30.0
_REST_SECONDS = 600.0
_LOG_BURST = 200
_LOG_LINES_A_SECOND = 0.5


def as_markdown_text(value: object) -> str:
    """Text that Markdown shows as it is. Character references survive every renderer."""
    return re.sub(r"[^\w ,;%/=]|_", lambda match: f"&#{ord(match[0])};", str(value).replace("\n", " "))


def _as_code_block(text: str) -> str:
    return "".join(f"    {line}\n" for line in text.splitlines())


def _logger() -> Any:
    """A thread of the user's own has no run to log to."""
    return get_run_logger() if in_flow() else get_logger("pretrain_flows")


def _as_key(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def _as_asset(stage: str, path: str, run_name: str) -> Asset:
    """Prefect takes few characters in a key, so a hash keeps apart the paths that differ in others."""
    plain = re.sub(r"[^\w./-]", "_", path, flags=re.ASCII)[:400]
    key = f"file://{plain}" + ("" if plain == path else f"-{fingerprint(path)}")
    return Asset(key=key, properties=AssetProperties(name=f"{stage} {run_name}"))


def _enter_state(state: State[Any]) -> None:
    """Prefect's retries can't follow the ledger's budget or be cancelled, so this borrows their states."""
    if context := TaskRunContext.get():
        SyncTaskRunEngine(task=context.task, task_run=context.task_run).set_state(state)


class PrefectDisplay(Display):
    """Prefect only shows what happens, so its being down stops nothing."""

    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._prefix = _as_key(run_name) or "run"
        self._bars: dict[str, Any] = {}
        self._filled: set[str] = set()
        self._bar_at: dict[str, float] = {}
        self._logged_at: dict[str, float] = {}
        self._resting_until = _NEVER
        self._allowance, self._allowance_at, self._left_out = float(_LOG_BURST), time.monotonic(), 0

    def changed(self, state: RunState) -> None:
        for name in self._bars.keys() - self._filled:
            if name in state.stages and state.stages[name].status == "done":
                self._filled.add(name)
                self._store(artifacts.update_progress_artifact, self._bars[name], 100, f"{name} is done")
        if state.status != "running" and state.follower is None:
            self.publish(
                "", Table(key="stages", title=f"{state.name}: {state.status}", rows=stage_rows(state))
            )

    def progress(self, stage: str, fraction: float | None, text: str) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(stage, _NEVER) > _PROGRESS_LOG_SECONDS:
            self._logged_at[stage] = now
            _logger().info("%s", text)
        if fraction is None or now - self._bar_at.get(stage, _NEVER) < _PROGRESS_SECONDS:
            return
        self._bar_at[stage] = now
        percent, description = round(100 * fraction, 1), as_markdown_text(f"{stage}: {text}")
        key = f"{self._prefix}-{_as_key(stage)}-progress"
        if stage in self._bars:
            self._store(artifacts.update_progress_artifact, self._bars[stage], percent, description)
        elif bar := self._store(artifacts.create_progress_artifact, percent, key, description):
            self._bars[stage] = bar

    def note(self, stage: str, text: str) -> None:
        _logger().info("%s", text)

    def log(self, stage: str, line: str) -> None:
        now = time.monotonic()
        self._allowance = min(_LOG_BURST, self._allowance + (now - self._allowance_at) * _LOG_LINES_A_SECOND)
        self._allowance_at = now
        if self._allowance < 1:
            self._left_out += 1
            return
        self._allowance -= 1
        gap = f"[{self._left_out} lines left out; `pretrain-flows logs` has them]\n" if self._left_out else ""
        self._left_out = 0
        _logger().info("%s%s", gap, line[:2000])

    def publish(self, stage: str, view: View) -> None:
        key, title = f"{self._prefix}-{view.key}", as_markdown_text(view.title)
        if isinstance(view, Table):
            self._store(artifacts.create_table_artifact, view.rows, key, title)
        elif isinstance(view, Text):
            self._store(artifacts.create_markdown_artifact, _as_code_block(view.text), key, title)
        else:
            image = base64.b64encode(draw(view).encode()).decode()
            self._store(artifacts.create_image_artifact, f"data:image/svg+xml;base64,{image}", key, title)

    def event(self, stage: str, name: str, facts: dict[str, Any]) -> None:
        resource = {
            "prefect.resource.id": f"pretrain-flows.run.{self._prefix}",
            "prefect.resource.name": self._run_name,
            "pretrain-flows.stage": stage,
        }
        emit_event(f"pretrain-flows.{name}", resource, payload=facts)

    def asset(self, stage: str, path: str, facts: dict[str, Any], made: bool) -> None:
        # The path holds a fingerprint, so it is known too late for `@materialize`.
        if context := AssetContext.get():
            asset = _as_asset(stage, path, self._run_name)
            (context.downstream_assets if made else context.direct_asset_dependencies).add(asset)
            context.materialization_metadata[asset.key] = {"path": path, **facts}
            context.update_tracked_assets()

    def waiting_to_retry(self, stage: str, text: str, retries: int, seconds: float) -> None:
        if context := TaskRunContext.get():
            context.task_run.empirical_policy.retries = retries
        _enter_state(
            AwaitingRetry(scheduled_time=datetime.now(UTC) + timedelta(seconds=seconds), message=text)
        )

    def retrying(self, stage: str) -> None:
        _enter_state(Retrying())

    def _store(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """After a failure, the server is left alone for a while."""
        if time.monotonic() < self._resting_until:
            return None
        try:
            return while_server_answers(lambda: call(*arguments))
        except Exception as error:
            self._resting_until = time.monotonic() + _REST_SECONDS
            _logger().warning("An artifact wasn't stored: %s", error)
            return None
