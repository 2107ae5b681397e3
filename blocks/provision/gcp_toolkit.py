"""Google Cloud, through the Cluster Toolkit's `gcluster`, with SSH through Identity-Aware Proxy."""

import json
import shlex
from pathlib import Path
from typing import Any

import yaml

from blocks.provision import local
from blocks.provision.fields import GcpToolkitFields
from blocks.provision.gcp_blueprint import (
    LABEL,
    Blueprint,
    render,
    slurm_names,
    split_groups,
    with_own_slurm_name,
)
from blocks.provision.provisioner import PARTITION, Access, Login, NotProvisioned, ProvisionReport
from blocks.provision.shapes import not_ours, require_same
from blocks.provision.tools import ask, require_tools, tail, workshop
from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause

_GCLOUD = {"gcloud": "install the Google Cloud CLI"}
_TOOLS = _GCLOUD | {"gcluster": "install Google's Cluster Toolkit", "terraform": "install Terraform"}
_BLUEPRINT, _DEPLOYED, _STOPPED = "blueprint.yaml", "deployed", "stopped"


class GcpToolkit:
    """Its folder holds Terraform's state, the blueprint as deployed, and a marker of how far that got."""

    def __init__(self, settings: GcpToolkitFields, login: Login) -> None:
        self._settings, self._login, self._name = settings, login, settings.name

    def plan(self, report: ProvisionReport) -> Access:
        report.show(
            f"Cluster Toolkit blueprint {self._name}, paid by the hour",
            local.as_yaml(with_own_slurm_name(render(self._settings))),
        )
        return Access(
            "<login node>", "<user>", self._login.key_file, "", PARTITION, self._tunnel("<login node>")
        )

    def create(self, report: ProvisionReport) -> Access:
        require_tools(_TOOLS)
        plain, key = render(self._settings), local.public_key(self._login.key_file)
        self._gcloud("auth", "application-default", "print-access-token")
        with workshop(self._folder, report, self._settings.timeout) as shop:
            machines = self._machines()
            # Machines that the first release made keep their name, since another would replace them all.
            saved = self._saved() if machines else None
            unnamed = saved and slurm_names(saved) == slurm_names(plain)
            blueprint = plain if unnamed else with_own_slurm_name(plain)
            self._check(blueprint, machines)
            new = not (machines and (self._folder / _DEPLOYED).exists())
            if new:
                self._refuse_namesakes(blueprint, "Choose another provision.name.")
                self._mark("")
                write_atomically(self._folder / _BLUEPRINT, local.as_yaml(blueprint).encode())
                shop.run("gcluster", "deploy", _BLUEPRINT, "-o", ".", "-w", "--auto-approve")
                self._mark(_DEPLOYED)
        self._gcloud("compute", "os-login", "ssh-keys", "add", f"--key={key}")
        return self._access(new)

    def find(self) -> Access:
        require_tools(_GCLOUD)
        return self._access(new=False)

    def inventory(self, storage: bool) -> list[str]:
        if not (saved := self._saved()):
            require_tools(_GCLOUD)
            if any(LABEL in machine["labels"] for machine in self._machines()):
                raise self._elsewhere()
            return []
        return [
            f'group {group["group"]} of "{self._name}" ({", ".join(m["id"] for m in group["modules"])}), '
            "paid by the hour"
            for group in self._groups(saved, storage)
        ]

    def destroy(self, report: ProvisionReport, storage: bool) -> None:
        require_tools(_TOOLS)
        with workshop(self._folder, report, self._settings.timeout) as shop:
            if not (saved := self._saved()):
                return
            if (groups := self._groups(saved, storage)) and (self._folder / self._name).is_dir():
                only = ",".join(group["group"] for group in groups)
                destroy = ("gcluster", "destroy", self._name, "--only", only)
                if not (self._folder / _STOPPED).exists():
                    fix = f"Once the other's nodes may go too, run in {self._folder}: {shlex.join(destroy)}"
                    self._refuse_namesakes(saved, fix)
                self._mark("")
                shop.run(*destroy, "--auto-approve")
            self._mark(_STOPPED)
            if storage:
                (self._folder / _BLUEPRINT).unlink()

    @property
    def _folder(self) -> Path:
        return local.state_folder("gcp-toolkit", self._settings.project, self._name)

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
            require_same(f'The deployment "{self._name}"', saved, blueprint)
        elif saved:
            # Terraform would replace a file system that differs, and its files with it.
            have, want = ({"zone": it["vars"]["zone"], "": split_groups(it)[0]} for it in (saved, blueprint))
            require_same(f'The storage of "{self._name}"', have, want)

    def _refuse_namesakes(self, blueprint: Blueprint, fix: str) -> None:
        for name in slurm_names(blueprint):
            machines = self._gcloud(
                "compute", "instances", "list", f"--filter=labels.slurm_cluster_name={name}"
            )
            for labels in (machine["labels"] for machine in machines):
                other = labels.get("ghpc_deployment", self._name)
                if labels.get("slurm_cluster_name") == name and other != self._name:
                    raise Mistake(
                        f'"{self._name}" and "{other}" are both the Slurm cluster "{name}", so a teardown of '
                        f"one deletes the other's nodes. Nothing was changed.\n{fix}",
                        Cause.NAMESAKE,
                    )

    def _elsewhere(self) -> Mistake:
        return Mistake(
            f'The deployment "{self._name}" exists, but its Terraform state isn\'t in {self._folder}. '
            "Copy that folder from the machine that made it."
        )

    def _machines(self) -> list[Blueprint]:
        return self._gcloud("compute", "instances", "list", f"--filter=labels.ghpc_deployment~^{self._name}$")

    def _access(self, new: bool) -> Access:
        running = {
            machine["labels"].get("slurm_instance_role"): machine
            for machine in self._machines()
            if machine["status"] == "RUNNING" and LABEL in machine["labels"]
        }
        if not (machine := running.get("login") or running.get("controller")):
            raise NotProvisioned(self._name, f"has no running login node in {self._settings.project}")
        accounts = self._gcloud("compute", "os-login", "describe-profile").get("posixAccounts")
        if not (self._login.user or accounts):
            raise Mistake("Your Google account has no OS Login user. Name one in ssh.user.")
        return Access(
            host=machine["name"],
            user=self._login.user or accounts[0]["username"],
            key_file=local.private_key(self._login.key_file),
            known_hosts=local.known_hosts(self._name, machine["id"]),
            partition="" if self._settings.blueprint else PARTITION,
            proxy_command=self._tunnel(machine["name"]),
            new=new,
        )

    def _tunnel(self, machine: str) -> str:
        where = [
            f"--project={self._settings.project}",
            f"--zone={self._settings.zone}",
            "--verbosity=warning",
        ]
        return shlex.join(
            ["gcloud", "compute", "start-iap-tunnel", machine, "%p", "--listen-on-stdin", *where]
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
