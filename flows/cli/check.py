"""`pretrain-flows check`."""

import signal
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from blocks.cluster import Finding
from flows.cli.common import Cluster, JsonFlag, RunFile, named_run
from flows.cli.output import print_json
from jobs.contract.errors import Mistake
from jobs.contract.settings import parse_duration
from tasks.check.cluster import check_cluster
from tasks.provision.stage import locate
from tasks.reporting.console import printable

_INDENT = " " * 22
_GPU_HELP = (
    "Also train a tiny model, in training's image, on two nodes' GPUs, or on their CPUs if there are none."
)


def check(
    run_file: RunFile = None,
    /,
    *,
    cluster: Cluster = "",
    wait: Annotated[str, Parameter(help="How long a test job may wait in the queue. 5m by default.")] = "5m",
    gpu: Annotated[bool, Parameter(help=_GPU_HELP, negative=())] = False,
    as_json: JsonFlag = False,
) -> int:
    """Try a cluster's connection, scheduler, shared folder, container and interpreter, with short CPU jobs.

    Example: pretrain-flows check --cluster cluster.yaml
    """
    try:
        start_within = parse_duration(wait)
    except ValueError as error:
        raise Mistake(f"--wait: {error}.") from error
    settings, named = named_run(run_file, cluster, ())
    # As after Ctrl-C, the test job is then cancelled and its folder removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    findings = []
    for finding in check_cluster(
        locate(named).relative_to(Path.cwd()), start_within, settings if gpu else None
    ):
        findings.append(finding)
        if not as_json:
            print(printable(_line(finding)), flush=True)
    passed = all(finding.ok for finding in findings)
    if as_json:
        print_json({"status": "pass" if passed else "fail", "findings": [asdict(f) for f in findings]})
    return 0 if passed else 1


def _line(finding: Finding) -> str:
    text = "\n".join(filter(None, [finding.detail, finding.fix and f"Fix: {finding.fix}"]))
    label = f"{'ok' if finding.ok else 'FAIL':<6}{finding.subject} "
    return label.ljust(len(_INDENT)) + text.replace("\n", f"\n{_INDENT}")
