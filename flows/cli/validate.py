"""The commands that judge nodes: `validate` and `read-log`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from blocks.parsing import parse_settings, with_assignments
from blocks.settings import ClusterSettings
from flows.cli.common import Assignments, Cluster, DryRunFlag, JsonFlag, named_cluster
from flows.cli.local_prefect import use_prefect
from flows.cli.output import fail, print_json
from flows.cli.running import on_console, print_dry_run
from flows.validation_run import ValidationRun, check_offline, show_validation
from jobs.contract.errors import Mistake
from jobs.contract.validation import Health
from jobs.validate import logs
from tasks.provision.stage import locate
from tasks.reporting.console import printable, shortened
from tasks.reporting.notify import load_notifier
from tasks.runs.opening import admitted
from tasks.validate.plan import make_plan
from tasks.validate.stage import Unfit
from tasks.validate.views import headline

_EXIT_CODES = {"pass": 0, "incomplete": 0, "fail": 2, "error": 1}


def validate(
    *,
    cluster: Cluster,
    nodelist: Annotated[str, Parameter(help="The nodes, as sinfo writes them: gpu-[01-08].")] = "",
    nodes: Annotated[int, Parameter(help="How many nodes to test, idle ones first.")] = 0,
    partition: Annotated[str, Parameter(help="The Slurm partition, in place of the cluster's.")] = "",
    dcgm: Annotated[bool, Parameter(help="Run only the GPU diagnostic.")] = False,
    nccl: Annotated[bool, Parameter(help="Run only all_reduce.")] = False,
    drain: Annotated[bool, Parameter(help="Drain faulty nodes, and resume those that now pass.")] = False,
    assignments: Assignments = (),
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Test the nodes. Exits with 2 if any is bad, and with 1 if the test itself failed."""
    values = with_assignments({}, assignments)
    flags: dict[str, Any] = {"nodelist": nodelist, "nodes": nodes, "drain": drain}
    flags = {name: value for name, value in flags.items() if value}
    _put(
        values,
        ["validation"],
        flags | ({"dcgm": dcgm, "nccl": nccl, "compute": dcgm == nccl} if dcgm or nccl else {}),
    )
    _put(values, ["resources", "validate"], {"partition": partition} if partition else {})
    settings, named = parse_settings(ValidationRun, values), named_cluster(cluster)
    settings = settings.of_cluster(Path(cluster).stem)
    if dry_run:
        resolved = {"settings": settings.model_dump(mode="json"), "cluster": named.model_dump(mode="json")}
        print_dry_run(lambda: show_validation(settings, named), resolved, as_json)
        return 0
    try:
        health = _run(settings, named)
    except Unfit as error:
        health = error.health
        fail(str(error))
    except (KeyboardInterrupt, SystemExit) as stop:
        raise Mistake(_parting_words(cluster, settings.name)) from stop
    if as_json:
        print_json(health.model_dump(mode="json", exclude={"format", "method"}))
    else:
        _print(health)
    return _EXIT_CODES[health.status]


def _put(values: Any, path: list[str], flags: dict[str, Any]) -> None:
    """A section that `--set` gave a wrong type is left for the settings' own check to name."""
    for key in path if flags else ():
        values = values.setdefault(key, {}) if isinstance(values, dict) else None
    if isinstance(values, dict):
        values.update(flags)


def _run(settings: ValidationRun, cluster: ClusterSettings) -> Health:
    check_offline(settings, cluster)
    if settings.notify:
        # With someone to tell, every failure must happen inside the flow, which tells them.
        use_prefect()
        load_notifier(settings.notify)
        return _run_flow(settings, cluster)
    if "block:" in cluster.model_dump_json():
        use_prefect()
    located = locate(cluster)
    with admitted(settings.as_run(), located, ()) as run:
        # Refuses an unknown node or partition without waiting for Prefect.
        make_plan(run, settings.validation, {})
        return _run_flow(settings, cluster)


def _run_flow(settings: ValidationRun, cluster: ClusterSettings) -> Health:
    with on_console():
        from blocks.registered import as_block
        from flows.validate import validate as flow

        return flow(as_block(cluster), settings)


def _parting_words(cluster: str, name: str) -> str:
    cancel = shlex.join(["pretrain-flows", "cancel", "--cluster", cluster, "--set", f"name={name}"])
    return f"The flow was stopped. The same command carries on. To end its jobs on a cluster:\n  {cancel}"


def _print(health: Health) -> None:
    width = max(map(len, ["node", *health.nodes]))
    print(f"\n{'node':<{width}}  {'verdict':<13}  {'GB/s':>7}  reason")
    for name, node in health.nodes.items():
        speed = "" if node.bandwidth is None else f"{node.bandwidth:.4g}"
        print(printable(f"{name:<{width}}  {node.verdict:<13}  {speed:>7}  {node.reason}".rstrip()))
    print(printable(f"\n{health.status}: {headline(health)}\nLogs: {shortened(health.folder)}"))


def read_log(
    file: Annotated[Path, Parameter(help="What dcgmi diag or all_reduce_perf printed, as text or JSON.")],
    /,
    *,
    as_json: Annotated[bool, Parameter(name="--json", help="Print the result as one JSON document.")] = False,
) -> int:
    """Judge a saved dcgmi or all_reduce_perf output. Exits with 0 for pass, 2 for fail and 1 for error."""
    try:
        with file.expanduser().open("rb") as opened:
            result = logs.read_log(opened.read(logs.MAX_BYTES + 1))
    except OSError as error:
        raise Mistake(f"Can't read {file}: {error.strerror}.") from error
    if as_json:
        print_json(result)
    else:
        shown = result if result["tool"] else {key: result[key] for key in ("verdict", "reason")}
        for key, value in shown.items():
            if value not in (None, "", [], {}):
                print(printable(f"{key:<20}{_plain(value)}"))
    return _EXIT_CODES[result["verdict"]]


def _plain(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {item}" for key, item in value.items()]
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
