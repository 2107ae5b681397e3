"""A deployment of Google's Cluster Toolkit, of any kind: made by `gcluster`, and found through `gcloud`."""

import json
import shlex
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import yaml

from blocks.provision import local
from blocks.provision.fields import GcpSettings
from blocks.provision.gcp_blueprint import LABEL, Blueprint, split_groups
from blocks.provision.provisioner import ProvisionReport
from blocks.provision.shapes import not_ours, require_same
from blocks.provision.tools import Workshop, ask, require_tools, tail, workshop
from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause

GCLOUD = {"gcloud": "install the Google Cloud CLI"}
TOOLS = GCLOUD | {"gcluster": "install Google's Cluster Toolkit", "terraform": "install Terraform"}
_BLUEPRINT, _DEPLOYED, _STOPPED = "blueprint.yaml", "deployed", "stopped"


class Deployment(ABC):
    """Its folder holds Terraform's state, the blueprint as deployed, and a marker of how far that got."""

    def __init__(self, settings: GcpSettings) -> None:
        self._settings, self._name = settings, settings.name

    @abstractmethod
    def _machines(self) -> list[Blueprint]:
        """What runs in the cloud under the deployment's name, each with its `labels`."""

    def _shape(self, blueprint: Blueprint) -> Blueprint:
        """The part of a blueprint that can't change while its machines exist."""
        return blueprint

    def _before_destroying(self, saved: Blueprint, command: str) -> None:
        """Raises `Mistake` if the command would remove what isn't the deployment's."""
        return

    def _is_deployed(self, machines: list[Blueprint]) -> bool:
        return bool(machines) and (self._folder / _DEPLOYED).exists()

    def _deploy(self, shop: Workshop, blueprint: Blueprint) -> None:
        self._mark("")
        write_atomically(self._folder / _BLUEPRINT, local.as_yaml(blueprint).encode())
        shop.run("gcluster", "deploy", _BLUEPRINT, "-o", ".", "-w", "--auto-approve")
        self._mark(_DEPLOYED)

    def inventory(self, storage: bool) -> list[str]:
        if not (saved := self._saved()):
            require_tools(GCLOUD)
            if any(LABEL in machine["labels"] for machine in self._machines()):
                raise self._elsewhere()
            return []
        return [
            f'group {group["group"]} of "{self._name}" ({", ".join(m["id"] for m in group["modules"])}), '
            "paid by the hour"
            for group in self._groups(saved, storage)
        ]

    def destroy(self, report: ProvisionReport, storage: bool) -> None:
        require_tools(TOOLS)
        with workshop(self._folder, report, self._settings.timeout) as shop:
            if not (saved := self._saved()):
                return
            if (groups := self._groups(saved, storage)) and (self._folder / self._name).is_dir():
                only = ",".join(group["group"] for group in groups)
                destroy = ("gcluster", "destroy", self._name, "--only", only)
                if not (self._folder / _STOPPED).exists():
                    self._before_destroying(saved, shlex.join(destroy))
                self._mark("")
                shop.run(*destroy, "--auto-approve")
            self._mark(_STOPPED)
            if storage:
                (self._folder / _BLUEPRINT).unlink()

    @property
    def _folder(self) -> Path:
        return local.state_folder(self._settings.kind, self._settings.project, self._name)

    def _mark(self, state: str) -> None:
        for marker in (_DEPLOYED, _STOPPED):
            (self._folder / marker).unlink(missing_ok=True)
        if state:
            (self._folder / state).touch()

    def _saved(self) -> Blueprint | None:
        """The blueprint of what may exist. `gcluster` makes its folder before it creates anything."""
        path = self._folder / _BLUEPRINT
        return (
            yaml.safe_load(path.read_bytes())
            if path.exists() and (self._folder / self._name).is_dir()
            else None
        )

    def _groups(self, saved: Blueprint, storage: bool) -> list[Blueprint]:
        """Return the blueprint's groups that a teardown removes."""
        kept, others = split_groups(saved)
        if not storage and not others:
            raise Mistake(
                "The blueprint has its file system in its last group, so the machines can't go without it. "
                "Copy your results off, and run teardown with --delete-storage."
            )
        return (kept if storage else []) + ([] if (self._folder / _STOPPED).exists() else others)

    def _check(self, blueprint: Blueprint, machines: list[Blueprint]) -> None:
        if machines and not any(LABEL in machine["labels"] for machine in machines):
            raise not_ours(f'The deployment "{self._name}"')
        saved = self._saved()
        if machines and not saved:
            raise self._elsewhere()
        if saved and machines:
            require_same(f'The deployment "{self._name}"', self._shape(saved), self._shape(blueprint))
        elif saved:
            # Terraform would replace a file system that differs, and its files with it.
            have, want = ({"zone": it["vars"]["zone"], "": split_groups(it)[0]} for it in (saved, blueprint))
            require_same(f'The storage of "{self._name}"', have, want)

    def _elsewhere(self) -> Mistake:
        return Mistake(
            f'The deployment "{self._name}" exists, but its Terraform state isn\'t in {self._folder}. '
            "Copy that folder from the machine that made it."
        )

    def _gcloud(self, *arguments: str) -> Any:
        result = ask(
            ["gcloud", *arguments, f"--project={self._settings.project}", "--format=json", "--quiet"]
        )
        if result.returncode != 0:
            said = f"`gcloud {' '.join(arguments[:3])}` failed:\n{tail(result.stderr)}"
            if arguments[0] == "auth":
                raise Mistake(
                    f"{said}\nLog in with `gcloud auth application-default login`.", Cause.CREDENTIALS
                )
            is_transient = any(
                words in said for words in ("ConnectionError", "Rate Limit", "timed out", "503")
            )
            raise (TransientError if is_transient else Mistake)(said, Cause.GCLOUD)
        return None if arguments[0] == "auth" else json.loads(result.stdout or "{}")
