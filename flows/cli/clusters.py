"""The commands for a cluster itself: `check`, `provision` and `teardown`."""

import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from blocks.cluster import Finding
from blocks.settings import ClusterSettings
from flows.cli.common import Cluster, DryRunFlag, JsonFlag, RunFile, named_cluster, named_run
from flows.cli.output import fail, print_json
from flows.cli.running import on_console, print_dry_run
from flows.cluster_lifecycle import SETTINGS, bring_up, finish_bringing_up
from jobs.contract.errors import Mistake
from jobs.contract.settings import parse_duration
from tasks.check.cluster import check_cluster
from tasks.provision.stage import check_teardown, inventory, locate, provisioned_name, wanted
from tasks.reporting.console import printable
from tasks.runs import opening
from tasks.runs.unmirrored import storage_warning
from tasks.settings import RunSettings

Wait = Annotated[str, Parameter(help="How long a test job may wait in the queue. 5m by default.")]
_INDENT = " " * 22
_GPU_HELP = (
    "Also train a tiny model, in training's image, on two nodes' GPUs, or on their CPUs if there are none."
)


def check(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    wait: Wait = "5m",
    gpu: Annotated[bool, Parameter(help=_GPU_HELP, negative=())] = False,
    as_json: JsonFlag = False,
) -> int:
    """Try a cluster's connection, scheduler, shared folder, container and interpreter, with short CPU jobs.

    Example: pretrain-flows check --cluster cluster.yaml
    """
    start_within = waiting_time(wait)
    settings, named = named_run(run_file, cluster, ())
    result = checked(locate(named), start_within, settings if gpu else None, quiet=as_json)
    if as_json:
        print_json(result)
    return 0 if result["status"] == "pass" else 1


def waiting_time(wait: str) -> float:
    try:
        return parse_duration(wait)
    except ValueError as error:
        raise Mistake(f"--wait: {error}.") from error


def checked(
    cluster: ClusterSettings, start_within: float, training: RunSettings | None, quiet: bool
) -> dict[str, Any]:
    """Print each finding as it is made, and return all as `--json` has them."""
    # As after Ctrl-C, the test job is then cancelled and its folder removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    findings = []
    for finding in check_cluster(cluster.relative_to(Path.cwd()), start_within, training):
        findings.append(finding)
        if not quiet:
            print(printable(_line(finding)), flush=True)
    passed = all(finding.ok for finding in findings)
    return {"status": "pass" if passed else "fail", "findings": [asdict(finding) for finding in findings]}


def _line(finding: Finding) -> str:
    text = "\n".join(filter(None, [finding.detail, finding.fix and f"Fix: {finding.fix}"]))
    label = f"{'ok' if finding.ok else 'FAIL':<6}{finding.subject} "
    return label.ljust(len(_INDENT)) + text.replace("\n", f"\n{_INDENT}")


_STOPPED = (
    "Stopped. What the cloud has begun goes on, and is paid for.\n"
    "The same command carries on, and `pretrain-flows teardown` removes it."
)


def provision(*, cluster: Cluster, dry_run: DryRunFlag = False, as_json: JsonFlag = False) -> int:
    """Create a cloud cluster and its training image, or adopt them if they exist."""
    named = named_cluster(cluster)
    if not (wanted(named) or named.simulated):
        raise Mistake(
            f"{cluster} has no `provision` or `build_image` section, so there is nothing to create."
        )
    if dry_run:
        print_dry_run(lambda: _show(named), {"cluster": named.model_dump(mode="json")}, as_json)
        return 0
    try:
        with on_console():
            from blocks.registered import as_block
            from flows.provision import provision as flow

            result = flow(as_block(named))
    except (KeyboardInterrupt, SystemExit):
        return fail(_STOPPED, as_json)
    if as_json:
        print_json(result)
    else:
        print(printable("\n".join(f"{key + ':':<10} {value}" for key, value in result.items() if value)))
    return 0


def _show(cluster: ClusterSettings) -> None:
    report = opening.new_report(SETTINGS)
    finish_bringing_up(opening.dry_run(SETTINGS, bring_up(SETTINGS, cluster, report, dry=True), (), report))


def teardown(
    *,
    cluster: Cluster,
    yes: Annotated[bool, Parameter(help="Don't ask first.")] = False,
    delete_storage: Annotated[
        bool, Parameter(help="Also delete the file system and the bucket, with all that is on them.")
    ] = False,
) -> int:
    """Remove what `provision` created. The file system and the bucket are kept."""
    named = named_cluster(cluster)
    name = provisioned_name(named)
    check_teardown(named, delete_storage)
    if delete_storage:
        print(printable(storage_warning(named)), file=sys.stderr)
    if not yes and (doomed := inventory(named, delete_storage)):
        _confirm(name, doomed, delete_storage)
    try:
        with on_console():
            from blocks.registered import KubernetesCluster, SlurmCluster, as_block
            from flows.provision import teardown as flow

            block = as_block(named)
            assert isinstance(block, SlurmCluster | KubernetesCluster)
            flow(block, name, delete_storage, even_if_busy=True)
    except (KeyboardInterrupt, SystemExit):
        return fail("Stopped, and some of the cluster may be left. The same command carries on.")
    return 0


def _confirm(name: str, doomed: list[str], delete_storage: bool) -> None:
    storage = "Every checkpoint and model on it will be lost." if delete_storage else "Its storage is kept."
    print(
        "\n  ".join([f"This ends any jobs on the cluster. {storage} It removes:", *doomed]), file=sys.stderr
    )
    if not sys.stdin.isatty():
        raise Mistake("Nothing was removed: there is no terminal to ask on. Add --yes.")
    print(f'Type "{name}" to go on: ', end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip() != name:
        raise Mistake("Nothing was removed.")
