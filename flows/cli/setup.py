"""The `setup` command."""

import sys
from typing import Annotated, Any

from cyclopts import Parameter

from blocks.kubernetes.settings import KubernetesSettings
from blocks.kubernetes.setup.steps import Step, setting_up
from blocks.provision.local import as_yaml
from flows.cli.clusters import Wait, checked, waiting_time
from flows.cli.common import Cluster, JsonFlag, named_cluster
from flows.cli.output import fail, print_json
from jobs.contract.errors import Mistake
from tasks.provision.stage import locate
from tasks.reporting.console import printable


def setup(
    *,
    cluster: Cluster,
    dry_run: Annotated[
        bool, Parameter(help="Look at the cluster, show what would be done, and stop.")
    ] = False,
    yes: Annotated[bool, Parameter(help="Don't ask first.")] = False,
    wait: Wait = "5m",
    as_json: JsonFlag = False,
) -> int:
    """Install the operators, role and pull secret that a Kubernetes cluster lacks, and check it."""
    start_within, named = waiting_time(wait), named_cluster(cluster)
    if not isinstance(named, KubernetesSettings):
        raise Mistake(f"`setup` is for Kubernetes, and {cluster} is a {named.kind} cluster. Run `check`.")
    located = locate(named)
    assert isinstance(located, KubernetesSettings)
    with setting_up(located) as work:
        steps = work.steps()
        shown = {"steps": [_as_json(step) for step in steps]}
        print(
            printable(_as_text(work.target, steps, dry_run)),
            file=sys.stderr if as_json else sys.stdout,
            flush=True,
        )
        if dry_run:
            if as_json:
                print_json({"status": "dry-run"} | shown)
            return 0
        if not yes and any(step.act for step in steps):
            _confirm()
        try:
            work.apply(steps, progress := _Progress())
            work.await_devices(progress)
        except KeyboardInterrupt:
            return fail("Stopped. The same command carries on.", as_json)
    result = checked(located, start_within, None, quiet=as_json)
    if as_json:
        print_json(result | shown)
    return 0 if result["status"] == "pass" else 1


def _as_json(step: Step) -> dict[str, Any]:
    chart = step.chart and step.chart._asdict()
    return {"subject": step.subject, "detail": step.detail, "changes": bool(step.act), "chart": chart}


def _as_text(target: str, steps: list[Step], with_values: bool) -> str:
    lines = [f"Kubernetes at {target}"]
    for step in steps:
        lines.append(f"{'to do' if step.act else 'ok':<6}{step.subject}: {step.detail}")
        if with_values and step.chart:
            lines += [f"        {line}" for line in as_yaml(step.chart.values).splitlines()]
    return "\n".join(lines)


def _confirm() -> None:
    if not sys.stdin.isatty():
        raise Mistake("Nothing was changed: there is no terminal to ask on. Add --yes.")
    print("Make these changes? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Mistake("Nothing was changed.")


class _Progress:
    """Tells each new state once, on standard error."""

    def __init__(self) -> None:
        self._last = ""

    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def progress(self, fraction: float | None, text: str) -> None:
        if text != self._last:
            self._last = text
            self.note(f"  {text}")

    def show(self, title: str, text: str) -> None:
        self.note(f"{title}\n{text}")
