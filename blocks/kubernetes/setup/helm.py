"""The `helm` command, aimed at the cluster that the cluster file names and at no other."""

import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from blocks.kubernetes.fields import KubernetesFields
from blocks.provision.tools import Workshop, ask, require_tools, tail
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

_OURS = "pretrain-flows=setup"
"""The label of the releases that `setup` began."""
_OLDEST = (3, 14)
"""The first whose releases keep their labels through a rollback."""
_REDIRECTIONS = ("APISERVER", "ASGROUPS", "ASUSER", "CAFILE", "CONTEXT", "TOKEN")
_EVERY_STATE = ("--deployed", "--failed", "--pending", "--uninstalling")


class Release(NamedTuple):
    name: str
    namespace: str
    chart: str
    """With its version, as in `gpu-operator-v26.7.0`."""
    status: str
    revision: str
    is_ours: bool

    @property
    def is_unfinished(self) -> bool:
        """`setup` began it, and it failed or was stopped."""
        return self.is_ours and self.status.startswith(("failed", "pending"))


class Chart(NamedTuple):
    """All that one installation is told."""

    release: str
    namespace: str
    source: str
    repository: str
    version: str
    values: dict[str, Any]


class Helm:
    def __init__(self, settings: KubernetesFields) -> None:
        require_tools({"helm": "install Helm 3.14 or newer, from https://helm.sh"})
        paths = (settings.kubeconfig or os.environ.get("KUBECONFIG", "")).split(os.pathsep)
        self._env = {f"HELM_KUBE{name}": "" for name in _REDIRECTIONS} | {
            "KUBECONFIG": os.pathsep.join(str(Path(path).expanduser().absolute()) for path in paths if path),
            "HELM_KUBECONTEXT": settings.context,
        }
        self._wait = ("--wait", f"--timeout={math.ceil(settings.setup.timeout)}s")
        version = self._ask("version", "--short").strip()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            raise Mistake(f"`setup` needs Helm 3.14 or newer, and this is {version}.", Cause.MISSING_TOOL)

    def releases(self) -> list[Release]:
        ours = {(each["namespace"], each["name"]) for each in self._list(f"--selector={_OURS}")}
        keys = ("name", "namespace", "chart", "status", "revision")
        return [
            Release._make([*(each[key] for key in keys), (each["namespace"], each["name"]) in ours])
            for each in self._list()
        ]

    def install(self, shop: Workshop, chart: Chart, begun: Release | None) -> None:
        """Install the chart and wait for its pods, or finish the release that was `begun`."""
        where = (f"--namespace={chart.namespace}", *self._wait)
        if begun and begun.status.startswith("pending"):
            # Helm upgrades no release that it was killed in. Uninstalling it could take users' objects along.
            shop.run("helm", "rollback", chart.release, begun.revision, *where, forced=self._env)
            return
        # A plain install fails if someone else has taken the name since we looked.
        action = ("upgrade",) if begun else ("install", "--create-namespace")
        source = [f"--version={chart.version}", *[f"--repo={chart.repository}"] * bool(chart.repository)]
        with tempfile.NamedTemporaryFile("w", dir=shop.folder, suffix=".json") as values:
            json.dump(chart.values, values, default=str)
            values.flush()
            options = (*source, *where, f"--labels={_OURS}", f"--values={values.name}")
            shop.run("helm", *action, chart.release, chart.source, *options, forced=self._env)

    def _list(self, *options: str) -> list[dict[str, str]]:
        listed = self._ask(
            "list", "--all-namespaces", "--max=100000", "--output=json", *_EVERY_STATE, *options
        )
        return list(json.loads(listed))

    def _ask(self, *arguments: str) -> str:
        result = ask(["helm", *arguments], self._env)
        if result.returncode:
            raise Mistake(f"`helm {arguments[0]}` failed:\n{tail(result.stderr)}", Cause.TOOL)
        return result.stdout
