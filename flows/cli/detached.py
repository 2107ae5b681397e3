"""The client's side of a controller: starting one, and watching it."""

import sys

from blocks.cluster import Connection
from blocks.connecting import connected
from blocks.settings import ClusterSettings
from flows import cluster_lifecycle
from flows.cli.output import fail, print_json
from flows.cli.runs import print_standing
from flows.pipeline import all_stages, check_offline, warn
from jobs.contract.errors import Mistake
from tasks.controller.detaching import detach
from tasks.provision.stage import repairs
from tasks.reporting.console import ConsoleDisplay, printable
from tasks.reporting.redaction import Redactor
from tasks.reporting.report import Report
from tasks.reporting.state import RunState
from tasks.runs.controller import on_duty
from tasks.runs.log_view import controller_log
from tasks.runs.opening import admitted, dry_run
from tasks.runs.request import Request, read_request
from tasks.runs.status import standing
from tasks.settings import RunSettings

_RECENT_BYTES = 4096


def start_detached(
    settings: RunSettings, cluster: ClusterSettings, server: dict[str, str], arguments: str, as_json: bool
) -> int:
    if settings.teardown:
        raise Mistake(
            "teardown: a controller lives on the cluster, and so can't delete it.\n"
            "Leave that out and run `pretrain-flows teardown` afterwards, or run without --detach."
        )
    check_offline(settings, cluster)
    report = Report(RunState(name=settings.name), [ConsoleDisplay()])
    warn(report, settings, cluster)
    reached = cluster_lifecycle.bring_up(settings, cluster, report)
    if repairs(cluster):
        report.of("controller").note("It has no cloud credentials, so it asks for no node's repair.")
    with connected(reached) as connection, admitted(settings, reached, all_stages()) as run:
        run.report.displays.extend(report.displays)
        try:
            detach(run, connection, server)
        except KeyboardInterrupt:
            return fail(
                f"Stopped. To see if a controller has the run:\n  pretrain-flows status {arguments}", as_json
            )
        state = standing(connection, run.dir)
    if as_json:
        print_json(state.summary())
    boss = (
        f"Controller {state.controller.id} is following"
        if state.controller
        else "A controller has been through"
    )
    print(f'{boss} "{printable(settings.name)}". This machine isn\'t needed.', file=sys.stderr)
    for label, command in {"watch": "logs --follow", "look": "status", "stop": "cancel"}.items():
        print(f"  To {label + ':':<7} pretrain-flows {command} {arguments}".rstrip(), file=sys.stderr)
    return 0


def is_to_watch(connection: Connection, cluster: ClusterSettings, settings: RunSettings) -> bool:
    """Whether a controller is doing what these settings ask. Raises `Mistake` if it trains under others."""
    found = on_duty(connection, f"{cluster.workdir}/{settings.name}")
    order = found[0].order() if found else None
    if not (found and order and (theirs := read_request(connection.files, order.request))):
        return False
    changes = theirs.differences(Request.of(dry_run(settings, cluster, ())))
    # Converting or evaluating a checkpoint meanwhile is another matter, and gets a flow of its own.
    if changes and settings.selects("train"):
        raise Mistake(
            f"Controller {found[1].attempt.job.id} has this run, with other settings: "
            f"{'; '.join(changes[:5])}.\n"
            "Add --detach to hand these over, or watch it with `pretrain-flows logs --follow`."
        )
    return not changes


def watch(cluster: ClusterSettings, name: str, arguments: str, as_json: bool) -> int:
    run_dir = f"{cluster.workdir}/{name}"
    print("A controller has this run. Ctrl-C stops only the watching.", file=sys.stderr)
    with connected(cluster) as connection:
        try:
            # The controller has redacted its own words.
            for line in controller_log(cluster, connection, run_dir, True, Redactor(), _RECENT_BYTES):
                print(printable(line), file=sys.stderr)
        except KeyboardInterrupt:
            return fail(
                f"\nThe run goes on. To stop it: pretrain-flows cancel {arguments}".rstrip(),
                as_json,
                "running",
            )
        state = standing(connection, run_dir)
    print_standing(state, as_json)
    return int(state.status != "done")
