"""Handing a run to a controller on its cluster."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import packages_distributions
from importlib.resources import files as packaged

from blocks.cluster import Connection
from blocks.job import JobSpec, State
from blocks.job_logs import last_lines
from blocks.settings import ControllerHost, Training
from jobs.contract.data import SHOWN
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from tasks.data.origins import DATA_STAGES, origins
from tasks.data.sources import SYNTHETIC, kind_of
from tasks.reporting.notify import pack_notifier
from tasks.runs.controller import (
    ENDED,
    FOLLOWING,
    ORDER,
    Carried,
    Controller,
    Job,
    Order,
    controllers,
    on_duty,
)
from tasks.runs.request import Request
from tasks.runtime import submission
from tasks.runtime.context import Context
from tasks.runtime.job_code import (
    controller_requirements,
    flow_archive,
    flow_environment_command,
    flow_python,
)
from tasks.runtime.packages import Environment, send_code
from tasks.runtime.retries import with_retries
from tasks.runtime.run import Run
from tasks.runtime.stage import context_of
from tasks.runtime.work import Work
from tasks.train.preflight import refuse_another_extent

_MOST_CARRIED_BYTES = 100_000
"""They travel as one variable, and Linux allows that 128 KiB."""


def detach(run: Run, connection: Connection, server: dict[str, str]) -> None:
    """Returns once a controller follows the run. `server` has the variables that reach Prefect's, if any."""
    ctx = context_of(run, "controller", exclusive=False)
    refuse_another_extent(run)
    training = Training(run.resources("train"), run.settings.train.nodes if run.selected("train") else 0)
    host = run.cluster.host_controller(connection, training)
    is_local = re.search(r"//(localhost|127\.|0\.0\.0\.0|\[::1\])", server.get("PREFECT_API_URL", ""))
    carried = _carried(run, {} if is_local and not host.is_this_machine else server)
    for warning in host.warnings:
        ctx.report.note(warning)
    if any(map(run.selected, DATA_STAGES)) and kind_of(run.settings.data) != SYNTHETIC:
        # The controller may not see the source as this machine does, and then goes by this.
        for corpus in run.settings.data.by_corpus():
            origins(run, corpus).keep(run)
    job = with_retries(lambda: _job(ctx, host), ctx.report, run.settings.retries, ctx.pause)
    order = Order(
        run_dir=run.dir,
        request=Request.of(run).store(run.files, run.dir),
        cluster=host.keys | {"kind": run.cluster.kind},
        job=job,
    )
    if (found := on_duty(connection, run.dir)) and carried == Carried() and _is_carrying_out(found[0], order):
        _await_following(ctx, connection, found[0])
    else:
        _await_following(ctx, connection, _start(ctx, connection, order, carried, host.where))


def _carried(run: Run, server: dict[str, str]) -> Carried:
    settings = run.settings
    places = {*settings.secrets.values(), run.cluster.ngc_key}
    places |= (
        {settings.train.wandb.api_key} if settings.train.wandb.project and run.selected("train") else set()
    )
    secrets = {place: run.secret(place).get_secret_value() for place in filter(None, places)}
    whole, shown = (
        settings.data.model_dump(include={"source", "mirror", "corpora"}, context=c) for c in (None, SHOWN)
    )
    named = [name for name in re.findall(r"\$\{(\w+)\}", str(whole)) if name in os.environ]
    carried = Carried(
        secrets=secrets | (pack_notifier(settings.notify) if settings.notify else {}),
        variables=server | {name: os.environ[name] for name in named},
        addresses={key: value for key, value in whole.items() if value != shown[key]},
    )
    if len(carried.model_dump_json()) > _MOST_CARRIED_BYTES:
        raise Mistake("--detach carries at most 100 kB of secrets and signed addresses, and these are more.")
    return carried


def _job(ctx: Context, host: ControllerHost) -> JobSpec:
    """Build the controller's job. Its command still lacks the order's folder, which goes first and last."""
    built = Environment(python=host.job.python) if ctx.run.cluster.simulated else _environment(ctx, host.job)
    python = (built.python,) if built.python else flow_python(host.job.python)
    keep = packaged("data").joinpath("controller", "keep.sh").read_text(encoding="utf-8")
    return replace(
        host.job,
        command=(*python, send_code(ctx.run, "flows", flow_archive())),
        inputs={"keep.sh": keep},
        python_path=(built.packages,) if built.packages else (),
    )


def _environment(ctx: Context, job: JobSpec) -> Environment:
    """Built once for all runs in the workdir, where the controller will run or else on the login node."""
    run, wanted = ctx.run, controller_requirements(ctx.run.cluster.kind)
    if run.settings.notify and (package := type(run.notifier()).__module__.partition(".")[0]) != "prefect":
        wanted += packages_distributions().get(package, [])
    image = job.container.image if job.container else ""
    folder = f"{run.cluster.workdir}/environments/{fingerprint('controller', job.python, image, wanted)}"
    command = flow_environment_command(job.python, "add" if image else "plain", folder, wanted)
    builder = replace(job, command=command, service=False, needs_internet=True)
    return ctx.execute(Work(builder, folder, Environment, lambda _: Environment()))[0]


def _placed(order: Order, folder: str) -> Order:
    command = ("sh", "keep.sh", folder, *order.job.command, folder)
    return order.model_copy(update={"job": replace(order.job, command=command)})


def _is_carrying_out(controller: Controller, order: Order) -> bool:
    stored = controller.order()
    return stored is not None and stored.encode() == _placed(order, controller.folder).encode()


def _start(ctx: Context, connection: Connection, order: Order, carried: Carried, where: str) -> Controller:
    """An earlier controller is dismissed only once the scheduler has taken the new one."""
    run = ctx.run
    number = max(
        (int(each.folder.rpartition("/")[2]) for each in controllers(connection, run.dir)), default=0
    )
    while True:
        controller = Controller(connection, f"{run.dir}/controller/{(number := number + 1):04d}")
        if run.files.create(f"{controller.folder}/{ORDER}", _placed(order, controller.folder).encode()):
            break
    with _withdrawn_on_error(ctx, controller):
        attempt = controller.submit(_placed(order, controller.folder), carried)
        _yield_to_a_later_one(connection, run.dir, controller)
        for other in controllers(connection, run.dir):
            if other.folder < controller.folder:
                if other.dismiss():
                    ctx.report.note(
                        "Taking over from the run's controller. A running job keeps its settings."
                    )
                other.clear(run.cluster.poll_seconds[0])
        submission.release(connection, attempt)
    ctx.report.note(f"Started {attempt.job.id} {where}.")
    return controller


def _yield_to_a_later_one(connection: Connection, run_dir: str, own: Controller) -> None:
    if any(
        each.folder > own.folder and each.ledger.is_claimed(1) for each in controllers(connection, run_dir)
    ):
        raise Mistake(
            "Another --detach came at the same time, and its controller has the run. "
            "`pretrain-flows status` shows it."
        )


@contextmanager
def _withdrawn_on_error(ctx: Context, controller: Controller) -> Iterator[None]:
    try:
        yield
    except BaseException:
        controller.clear(ctx.run.cluster.poll_seconds[0])
        raise


def _await_following(ctx: Context, connection: Connection, controller: Controller) -> None:
    run = ctx.run
    while True:
        # In this order, so that a run that is over in a moment isn't taken for one that never began.
        jobs, ended = run.patiently(controller.jobs), controller.has(ENDED)
        live = [job for job in jobs if job.status.state.live]
        if controller.has(FOLLOWING):
            return
        if ended or not live or run.dispatcher.markers.cancelled():
            with _withdrawn_on_error(ctx, controller):
                run.dispatcher.raise_if_stopping()
                _yield_to_a_later_one(connection, run.dir, controller)
                raise Mistake(_why_not(ctx, controller, jobs))
        status = live[0].status
        waits = f"job {live[0].attempt.job.id} is waiting: {status.reason}"
        ctx.report.progress(None, waits if status.state is State.WAITING else "starting")
        time.sleep(run.cluster.poll_seconds[0])


def _why_not(ctx: Context, controller: Controller, jobs: list[Job]) -> str:
    why = controller.text(ENDED) or next(
        (job.status.reason for job in jobs if job.status.reason), "It has ended."
    )
    log = f"{controller.ledger.attempts()[0].job.folder}/0.log"
    lines = [line for line in last_lines(ctx.run.files, log, ctx.report.redact) if line not in why]
    shown = f"\nThe end of {log}:\n" + "\n".join(f"  {line}" for line in lines) if lines else ""
    return f"The controller didn't start: {why}{shown}"
