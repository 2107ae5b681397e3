"""The controller's program: the `pretrain` flow on the cluster, from an order that `--detach` left there."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from blocks.cluster import Unreachable
from blocks.connecting import connected
from blocks.kinds import parse_cluster
from blocks.parsing import parse_settings
from blocks.secrets import carrying
from blocks.settings import ClusterSettings
from flows.cli.local_prefect import leave, silence
from flows.cli.running import Conclusion
from flows.pipeline import run_pipeline
from jobs.contract.errors import Cancelled, Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.placement import ATTEMPT
from tasks.controller.supervision import Keeper
from tasks.prefect.server import server_answers
from tasks.reporting.console import ConsoleDisplay
from tasks.reporting.notify import send_notification
from tasks.reporting.report import Display, Report, displaying
from tasks.reporting.state import RUN_FILE, RunState
from tasks.runs.controller import CARRIED, ENDED, FOLLOWING, HOLDER, ORDER, Carried, Controller, Order
from tasks.runs.opening import as_controller
from tasks.runs.request import read_request
from tasks.runs.stored import last_account
from tasks.settings import RunSettings

T = TypeVar("T")
_DIED, _REPLACED = 1, 3
"""Exit codes for keep.sh, which starts it again after the first."""
_GRACE_SECONDS = 5
_KEPT_DYING = "Its controller kept dying, and isn't started again. `logs --stage controller` shows why."


def main() -> NoReturn:
    folder, job_folder = Path(sys.argv[1]), os.environ[ATTEMPT]
    carried = Carried.model_validate_json(os.environ[CARRIED])
    order = Order.decode((folder / ORDER).read_bytes(), str(folder / ORDER))
    cluster, console = parse_cluster(order.cluster, str(folder / ORDER)), ConsoleDisplay(stamped=True)
    say = partial(console.note, "controller")
    with ExitStack() as stack:
        scratch = folder / "scratch"
        _set_variables(cluster, carried, scratch)
        stack.enter_context(carrying(carried.secrets))
        try:
            connection = _patiently(lambda: stack.enter_context(connected(cluster)), say)
            keeper = Keeper(Controller(connection, str(folder)), cluster, order, carried, job_folder)
            settings = _patiently(lambda: _settings(keeper, scratch), say)
            if "--give-up" in sys.argv and not keeper.controller.has(ENDED):
                _record_failure(keeper, settings, _KEPT_DYING)
            if "--give-up" in sys.argv or not _patiently(keeper.take_over, say):
                keeper.end(_KEPT_DYING)
                leave(0)
        except Mistake as error:
            say(str(error))
            # What has worked before may work again. At the first start, someone is waiting to hear of it.
            if (folder / HOLDER).exists():
                raise SystemExit(_DIED) from None
            (folder / ENDED).write_text(str(error), encoding="utf-8")
            raise SystemExit(0) from None
        _guard(keeper)
        with displaying(console), displaying(_Following(keeper.controller)):
            leave(
                Conclusion(partial(_conclude, keeper, settings, say)).of(
                    lambda: _drive(keeper, settings, say)
                )
            )


def _set_variables(cluster: ClusterSettings, carried: Carried, scratch: Path) -> None:
    """Jobs inherit this process's variables, so those of its own job must go."""
    for name in [name for name in os.environ if name.startswith(("PF_", "PREFECT_API_"))]:
        if name not in cluster.env:
            del os.environ[name]
    own_server = "PREFECT_API_URL" in cluster.env
    os.environ.update(
        {k: v for k, v in carried.variables.items() if not (own_server and k.startswith("PREFECT_"))}
    )
    os.environ.update(PREFECT_HOME=str(scratch / "prefect"), PREFECT_SERVER_ALLOW_EPHEMERAL_MODE="false")
    silence()


def _patiently(call: Callable[[], T], say: Callable[[str], None]) -> T:
    pause = 1
    while True:
        try:
            return call()
        except Unreachable as error:
            say(f"{error} Trying again.")
            time.sleep(pause := min(60, 2 * pause))


def _settings(keeper: Keeper, scratch: Path) -> RunSettings:
    if (request := read_request(keeper.controller.connection.files, keeper.order.request)) is None:
        raise Mistake(f"{keeper.order.request} is missing or damaged. Run `pretrain --detach` again.")
    if request.folder and Path(request.folder).is_dir():
        os.chdir(request.folder)
    keys = request.unpack(scratch)
    keys["data"] = keys.get("data", {}) | keeper.carried.addresses
    return parse_settings(RunSettings, keys)


def _guard(keeper: Keeper) -> None:
    """Handle SIGTERM. The flow gets a moment to leave its jobs as they are, for the next controller."""

    def terminated(*_: object) -> None:
        # Ending sets off the guard, and on Kubernetes the pod's own deletion.
        if not keeper.ending.is_set():
            threading.Timer(_GRACE_SECONDS, leave, [_DIED]).start()
            raise SystemExit(_DIED)

    def guard() -> None:
        if keeper.guard():
            leave(_REPLACED)
        if not keeper.ending.is_set():
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, terminated)
    threading.Thread(target=guard, daemon=True).start()


class _Following(Display):
    def __init__(self, controller: Controller) -> None:
        self._controller, self._marked = controller, False

    def heartbeat(self, state: RunState) -> None:
        self.changed(state)

    def changed(self, state: RunState) -> None:
        # Not at the first change, which reaches this display before it has been stored.
        if not self._marked and any(
            stage.status not in ("pending", "skipped") for stage in state.stages.values()
        ):
            with suppress(PretrainError):
                self._controller.mark(FOLLOWING)
                self._marked = True


def _drive(keeper: Keeper, settings: RunSettings, say: Callable[[str], None]) -> None:
    restarted = keeper.controller.has(FOLLOWING)
    say("Started again." if restarted else "Started.")
    with as_controller(keeper.order.run_dir, restarted, os.environ.get("SLURMD_NODENAME", "")):
        while True:
            try:
                return _run_flow(keeper, settings, say)
            except Mistake as error:
                if error.cause != Cause.OTHER_REQUEST:
                    raise
                say(f"Waiting for an earlier job: {error}")
                time.sleep(10 * keeper.cluster.poll_seconds[1])


def _run_flow(keeper: Keeper, settings: RunSettings, say: Callable[[str], None]) -> None:
    url = os.environ.get("PREFECT_API_URL")
    if url and server_answers():
        with suppress(_PrefectFailed):
            return _report_to_prefect(keeper, settings)
    if url:
        say(f"Prefect's server at {url} doesn't answer, so the run goes on without it.")
    run_pipeline(settings, keeper.cluster)
    return None


class _PrefectFailed(Exception):
    pass


def _report_to_prefect(keeper: Keeper, settings: RunSettings) -> None:
    import httpx
    from prefect import get_client, tags
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.states import Crashed

    from flows.pretrain import flow_for

    tag = f"controller-{fingerprint(keeper.order.run_dir)}"
    try:
        with get_client(sync_client=True) as client:
            left = FlowRunFilter.model_validate(
                {"tags": {"all_": [tag]}, "state": {"type": {"any_": ["RUNNING"]}}}
            )
            for flow_run in client.read_flow_runs(flow_run_filter=left):
                client.set_flow_run_state(
                    flow_run.id, Crashed(message="Its controller was replaced."), force=True
                )
        with tags(tag):
            flow_for(settings, keeper.cluster)
    except httpx.HTTPError as error:
        raise _PrefectFailed from error


def _conclude(
    keeper: Keeper,
    settings: RunSettings,
    say: Callable[[str], None],
    state: RunState | None,
    error: BaseException | None,
) -> int:
    if error and not isinstance(error, Exception):
        return _DIED
    keeper.ending.set()
    if error and not isinstance(error, PretrainError):
        traceback.print_exception(error)
    text = (state.error if state else "") or str(error or "")
    say(text or "The run is done.")
    if error and not (state and state.error) and not isinstance(error, Cancelled):
        _record_failure(keeper, settings, text)
    _patiently(lambda: keeper.end(text), say)
    return 0


def _record_failure(keeper: Keeper, settings: RunSettings, text: str) -> None:
    """Store a failure that no open run has reported. `--detach` itself reports one at the first start."""
    connection, run_dir = keeper.controller.connection, keeper.order.run_dir
    with suppress(PretrainError):
        if not keeper.controller.has(FOLLOWING):
            return
        state = last_account(connection, run_dir)
        if settings.notify:
            send_notification(settings.notify, f"{settings.name}: failed", text, Report(state, []))
        state.status, state.error, state.follower = "failed", text, None
        connection.files.write(f"{run_dir}/{RUN_FILE}", state.encode())
