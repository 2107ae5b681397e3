"""The display that is Prefect's UI: logs, progress bars, artifacts, retries, events and assets."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from prefect.artifacts import ProgressArtifact
from prefect.assets import Asset, AssetProperties
from prefect.context import AssetContext, FlowRunContext, TaskRunContext
from prefect.events import emit_event
from prefect.logging import get_logger, get_run_logger
from prefect.states import AwaitingRetry, Retrying

from jobs.contract.fingerprints import fingerprint
from jobs.contract.settings import format_duration
from tasks.prefect.internals import current_run_ids, enter_state
from tasks.prefect.server import while_server_answers
from tasks.reporting.prefect_artifacts import Artifacts, as_markdown_text, page_as_artifact, view_as_artifact
from tasks.reporting.report import Display, in_flow
from tasks.reporting.served_reports import serve_report
from tasks.reporting.state import RunState, StageState
from tasks.reporting.summary import goodput_facts, stage_rows
from tasks.reporting.views import Page, Table, View
from tasks.settings import SWEEP_SUFFIX

_NEVER = -float("inf")
_PROGRESS_SECONDS = 2.0
_PROGRESS_LOG_SECONDS = 30.0
_REST_SECONDS = 600.0
_LOG_BURST = 200
_LOG_LINES_A_SECOND = 0.5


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


def _results(name: str, stage: StageState) -> str:
    how = f"is done in {format_duration(stage.seconds)}" if stage.status == "done" else "was done before"
    paths = {key: path for key, path in stage.outputs.items() if isinstance(path, str) and "/" in path}
    facts = stage.facts | goodput_facts(stage.outputs if name == "train" else {})
    lines = [f"{fact.capitalized().label}: {fact.text}" for fact in facts.values()]
    return "\n".join([f"{name} {how}.", *lines, *(f"{key}: {path}" for key, path in paths.items())])


class PrefectDisplay(Display):
    """Prefect only shows what happens, so its being down stops nothing."""

    def __init__(self, run_name: str, title: str = "", flow_run: UUID | None = None) -> None:
        """A `title` begins the artifacts' keys in place of the name. `flow_run` is for a hook."""
        self._run_name, self._flow_run = run_name, flow_run
        self._prefix = _as_key(title or run_name) or "run"
        own = getattr(FlowRunContext.get(), "flow_run", None)
        retried = own.id if own and own.run_count > 1 else None
        self._artifacts = Artifacts(flow_run or retried)
        self._shows_old_ending = bool(retried)
        self._statuses: dict[str, str] = {}
        self._reported = ""
        self._filled: set[str] = set()
        self._bar_at: dict[str, float] = {}
        self._logged_at: dict[str, float] = {}
        self._resting_until = _NEVER
        self._allowance, self._allowance_at, self._left_out = float(_LOG_BURST), time.monotonic(), 0

    def changed(self, state: RunState) -> None:
        for name, stage in state.stages.items():
            before, self._statuses[name] = self._statuses.get(name), stage.status
            if before == "running" and stage.status in ("done", "cached"):
                _logger().info("%s", _results(name, stage))
        for name in self._bar_at.keys() - self._filled:
            if name in state.stages and state.stages[name].status == "done":
                self._filled.add(name)
                self._show_bar(name, 100, f"{name} is done")
        if self._shows_old_ending or (state.status != "running" and state.follower is None):
            self._shows_old_ending = False
            self.publish(
                "", Table(key="stages", title=f"{state.name}: {state.status}", rows=stage_rows(state))
            )

    def progress(self, stage: str, fraction: float | None, text: str) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(stage, _NEVER) > _PROGRESS_LOG_SECONDS:
            self._logged_at[stage] = now
            _logger().info("%s", self._named(stage, text))
        if fraction is None or now - self._bar_at.get(stage, _NEVER) < _PROGRESS_SECONDS:
            return
        self._bar_at[stage] = now
        self._show_bar(stage, round(100 * fraction, 1), f"{stage}: {text}")

    def _show_bar(self, stage: str, percent: float, text: str) -> None:
        key = f"{self._prefix}-{_as_key(stage)}-progress"
        bar = ProgressArtifact(progress=percent, key=key, description=as_markdown_text(text))
        self._store(self._artifacts.put, bar)

    def note(self, stage: str, text: str) -> None:
        _logger().info("%s", self._named(stage, text))

    def _named(self, stage: str, text: str) -> str:
        """Prefect shows a stage as its task, but has no such label for a run of a sweep."""
        is_member = self._run_name.endswith(SWEEP_SUFFIX) and stage and stage not in self._statuses
        return f"{stage}: {text}" if is_member else text

    def warn(self, stage: str, text: str) -> None:
        _logger().warning("%s", text)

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
        self._store(self._artifacts.put, view_as_artifact(view, f"{self._prefix}-{view.key}"))

    def page(self, stage: str, page: Page) -> None:
        flow_run = self._flow_run or current_run_ids()[1]
        link = serve_report(flow_run, page.html) if flow_run else ""
        self._store(self._artifacts.put, page_as_artifact(page, f"{self._prefix}-report", link))
        if page.title != self._reported:
            self._reported = page.title
            _logger().info("Report: %s, and the artifact %s-report.", page.path, self._prefix)

    def event(self, stage: str, name: str, facts: dict[str, Any]) -> None:
        resource = {
            "prefect.resource.id": f"pretrain-flows.run.{_as_key(self._run_name) or 'run'}",
            "prefect.resource.name": self._run_name,
            "pretrain-flows.stage": stage,
        }
        emit_event(f"pretrain-flows.{name}", resource, payload=facts)
        if name == "training.restarted" and not facts.get("in_place"):
            _logger().info("Job %s resumes from step %s.", facts["job"], f"{facts['step']:,}")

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
        enter_state(
            AwaitingRetry(scheduled_time=datetime.now(UTC) + timedelta(seconds=seconds), message=text)
        )

    def retrying(self, stage: str) -> None:
        enter_state(Retrying())

    def _store(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call to the server. After a failure, the server is left alone for a while."""
        if time.monotonic() < self._resting_until:
            return None
        try:
            return while_server_answers(lambda: call(*arguments))
        except Exception as error:
            self._resting_until = time.monotonic() + _REST_SECONDS
            _logger().warning("An artifact wasn't stored: %s", error)
            return None
