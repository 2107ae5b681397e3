"""Azure and OCI, through a checkout of NVIDIA's Nephele, which keeps the cluster's state and keys."""

import json
import os
import secrets
import shlex
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

import paramiko
import yaml

from blocks.provision.fields import NepheleFields
from blocks.provision.provisioner import Access, NotProvisioned, ProvisionReport
from blocks.provision.shapes import not_ours, require_same
from blocks.provision.tools import Workshop, require_tools, workshop
from blocks.secrets import resolve_secret
from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake

_LOGIN = "login-0000"
_AZURE_VARIABLES = ("ARM_CLIENT_ID", "ARM_CLIENT_SECRET", "ARM_TENANT_ID", "ARM_SUBSCRIPTION_ID")
_TOOLS = {
    "terraform": "install Terraform 1.x",
    "ansible": "install Ansible",
    "make": "install make, with which Nephele builds its packages",
    "enroot": "install enroot, in which Nephele builds its packages",
}


class Nephele:
    def __init__(self, settings: NepheleFields) -> None:
        self._settings = settings
        self._checkout = Path(settings.checkout).expanduser().absolute()
        self._conf = self._checkout / "nephele.conf"
        self._initialised = self._checkout / f".pretrain-flows.initialised-{settings.cloud}"
        self._created = self._checkout / ".pretrain-flows.created"

    def plan(self, report: ProvisionReport) -> Access:
        report.show(str(self._conf), self._render())
        report.show(
            f"Nephele cluster {self._settings.name}, paid by the hour", "./nephele init\n./nephele create -y"
        )
        return Access(
            "<login node>", "<user>", str(self._checkout / "ssh/id_rsa"), "", self._settings.node_type
        )

    def create(self, report: ProvisionReport) -> Access:
        with self._workshop(report) as shop:
            if self._has_resources():
                if not self._is_ours():
                    raise not_ours(f"A cluster in {self._checkout}")
                require_same(f'The cluster "{self._settings.name}"', self._written(), self._variables())
                if self._created.exists():
                    return self.find()
            self._created.unlink(missing_ok=True)
            self._write_conf()
            self._raise_driver()
            # `init` replaces the SSH keys, which would lock us out of machines that exist.
            if not self._initialised.exists():
                password = secrets.token_urlsafe()
                shop.run("./nephele", "init", answer=f"{password}\n", env={"CONTAINERIZED_BUILD": "1"})
                self._initialised.touch()
            shop.run("./nephele", "create", "-y")
            self._created.touch()
        return self._access(new=True)

    def find(self) -> Access:
        if not (self._created.exists() and self._is_ours() and self._has_resources()):
            raise NotProvisioned(self._settings.name, f"hasn't been made in {self._checkout}")
        return self._access(new=False)

    def inventory(self, storage: bool) -> list[str]:
        if not (self._is_ours() and self._has_resources()):
            return []
        where = f"{self._settings.cloud}, {self._written()['CLOUD_REGION']}"
        return [f"Nephele cluster {self._settings.name} ({where}) with its /nfs, paid by the hour"]

    def destroy(self, report: ProvisionReport, storage: bool) -> None:
        with self._workshop(report) as shop:
            if self.inventory(storage):
                self._created.unlink(missing_ok=True)
                shop.run("./nephele", "destroy", "-y")

    def _workshop(self, report: ProvisionReport) -> AbstractContextManager[Workshop]:
        cloud = self._settings.cloud
        if not os.access(self._checkout / "nephele", os.X_OK):
            raise Mistake(
                f"{self._checkout} is no checkout of Nephele. Clone NVIDIA/nephele with --recursive."
            )
        if not (self._checkout / "terraform" / cloud).is_dir():
            raise Mistake(f"This checkout of Nephele doesn't support {cloud}: it has no terraform/{cloud}.")
        require_tools(_TOOLS | ({"az": "install the Azure CLI"} if cloud == "azure" else {}))
        given = {
            name: resolve_secret(at).get_secret_value()
            for name, at in self._settings.credentials.items()
            if at
        }
        needed = _AZURE_VARIABLES if cloud == "azure" else ()
        values = {name: os.environ.get(name, "") for name in needed} | given
        if missing := [name for name in needed if not values[name]]:
            raise Mistake(f"Azure needs {', '.join(missing)}, in the environment or provision.credentials.")
        return workshop(self._checkout, report, self._settings.timeout, values)

    def _variables(self) -> dict[str, str]:
        settings = self._settings
        replicas = dict.fromkeys(("x4v100", "x8v100", "x8a100"), 0) | {settings.node_type: settings.nodes}
        return {
            "PRETRAIN_FLOWS_CLUSTER": settings.name,
            "CLOUD_PROVIDER": settings.cloud,
            "CLOUD_REGION": settings.region,
            "CLOUD_ZONE": settings.zone,
            "PARALLELISM": "36",
            **{f"REPLICAS_{node_type}": str(count) for node_type, count in replicas.items()},
        }

    def _render(self) -> str:
        return "".join(f"{name}={shlex.quote(value)}\n" for name, value in self._variables().items())

    def _written(self) -> dict[str, str]:
        """What nephele.conf says, if we wrote it."""
        text = self._conf.read_text(encoding="utf-8", errors="replace") if self._conf.exists() else ""
        words = shlex.split(text, comments=True) if text.startswith("PRETRAIN_FLOWS_CLUSTER=") else []
        return {name: value for name, _, value in (word.partition("=") for word in words)}

    def _is_ours(self) -> bool:
        return self._written().get("PRETRAIN_FLOWS_CLUSTER") == self._settings.name

    def _write_conf(self) -> None:
        if self._conf.exists() and not self._written():
            self._conf.replace(self._conf.with_suffix(".conf.orig"))
        self._conf.write_text(self._render(), encoding="utf-8")

    def _raise_driver(self) -> None:
        """Nephele pins 470, on which no torch for CUDA 12 runs."""
        path, version = self._checkout / "ansible/vars/nvidia.yml", self._settings.driver
        if not (version and path.exists()):
            return
        variables, branch = yaml.safe_load(path.read_bytes()), version.partition(".")[0]
        if int(variables.get("nvidia_driver_branch", 0)) < int(branch):
            packages = ("nvidia_driver_package_version", "nvidia_fabric_manager_package_version")
            variables |= dict.fromkeys(packages, f"{version}-1") | {"nvidia_driver_branch": branch}
            shutil.copy(path, path.with_suffix(".yml.orig"))
            write_atomically(path, yaml.safe_dump(variables, sort_keys=False).encode())

    def _has_resources(self) -> bool:
        for state in self._checkout.glob("terraform/*/terraform.tfstate"):
            try:
                if json.loads(state.read_bytes() or b"{}").get("resources"):
                    return True
            except ValueError as error:
                raise Mistake(f"{state} is damaged. Terraform keeps a backup beside it.") from error
        return False

    def _access(self, new: bool) -> Access:
        path = self._checkout / "ssh/config"
        try:
            host = paramiko.SSHConfig.from_path(str(path)).lookup(_LOGIN)
            key, pins = host["identityfile"][0], host["userknownhostsfile"]
            if host["hostname"] != _LOGIN:
                return Access(host["hostname"], host["user"], key, pins, self._settings.node_type, new=new)
        except (OSError, KeyError):
            pass
        raise Mistake(f"Nephele left no entry for {_LOGIN} in {path}.")
