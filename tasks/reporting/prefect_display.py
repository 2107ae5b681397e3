"""The display that is Prefect's UI: logs, a progress bar for each stage, and artifacts."""

import base64
import re
import time
from collections.abc import Callable
from typing import Any

from prefect import artifacts
from prefect.logging import get_run_logger

from tasks.reporting.charts import draw
from tasks.reporting.report import Display
from tasks.reporting.summary import stage_rows
from tasks.reporting.views import Table, Text, View
from tasks.runtime.state import RunState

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


class PrefectDisplay(Display):
    """Prefect only shows what happens, so its being down stops nothing."""

    def __init__(self, run_name: str) -> None:
        self._prefix = re.sub(r"[^a-z0-9]+", "-", run_name.lower()).strip("-") or "run"
        self._bars: dict[str, Any] = {}
        self._filled: set[str] = set()
        self._bar_at = self._logged_at = self._resting_until = -float("inf")
        self._allowance, self._allowance_at, self._left_out = float(_LOG_BURST), time.monotonic(), 0

    def changed(self, state: RunState) -> None:
        for name in self._bars.keys() - self._filled:
            if state.stages[name].status == "done":
                self._filled.add(name)
                self._store(artifacts.update_progress_artifact, self._bars[name], 100, f"{name} is done")
        if state.status != "running" and state.follower is None:
            if state.error:
                get_run_logger().error("%s", state.error)
            self.publish(
                "", Table(key="stages", title=f"{state.name}: {state.status}", rows=stage_rows(state))
            )

    def progress(self, stage: str, fraction: float | None, text: str) -> None:
        now = time.monotonic()
        if now - self._logged_at > _PROGRESS_LOG_SECONDS:
            self._logged_at = now
            get_run_logger().info("%s", text)
        if fraction is None or (stage in self._bars and now - self._bar_at < _PROGRESS_SECONDS):
            return
        self._bar_at = now
        percent, description = round(100 * fraction, 1), as_markdown_text(f"{stage}: {text}")
        key = f"{self._prefix}-{stage}-progress"
        if stage in self._bars:
            self._store(artifacts.update_progress_artifact, self._bars[stage], percent, description)
        elif bar := self._store(artifacts.create_progress_artifact, percent, key, description):
            self._bars[stage] = bar

    def note(self, stage: str, text: str) -> None:
        get_run_logger().info("%s", text)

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
        get_run_logger().info("%s%s", gap, line[:2000])

    def publish(self, stage: str, view: View) -> None:
        key, title = f"{self._prefix}-{view.key}", as_markdown_text(view.title)
        if isinstance(view, Table):
            self._store(artifacts.create_table_artifact, view.rows, key, title)
        elif isinstance(view, Text):
            self._store(artifacts.create_markdown_artifact, _as_code_block(view.text), key, title)
        else:
            image = base64.b64encode(draw(view).encode()).decode()
            self._store(artifacts.create_image_artifact, f"data:image/svg+xml;base64,{image}", key, title)

    def _store(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Prefect's client keeps trying for a minute, so after a failure it is left alone for a while."""
        if time.monotonic() < self._resting_until:
            return None
        try:
            return call(*arguments)
        except Exception as error:
            self._resting_until = time.monotonic() + _REST_SECONDS
            get_run_logger().warning("An artifact wasn't stored: %s", error)
            return None
