"""Slurm on Google Cloud, through the Cluster Toolkit's `gcluster`, with SSH through Identity-Aware Proxy."""

import shlex

from blocks.provision import local
from blocks.provision.fields import GcpToolkitFields
from blocks.provision.gcp_blueprint import (
    LABEL,
    Blueprint,
    render,
    slurm_names,
    with_own_slurm_name,
)
from blocks.provision.gcp_deployment import GCLOUD, TOOLS, Deployment
from blocks.provision.provisioner import PARTITION, Access, Login, NotProvisioned, ProvisionReport
from blocks.provision.tools import require_tools, workshop
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause


class GcpToolkit(Deployment):
    _settings: GcpToolkitFields

    def __init__(self, settings: GcpToolkitFields, login: Login) -> None:
        super().__init__(settings)
        self._login = login

    def plan(self, report: ProvisionReport) -> Access:
        report.show(
            f"Cluster Toolkit blueprint {self._name}, paid by the hour",
            local.as_yaml(with_own_slurm_name(render(self._settings))),
        )
        return Access(
            "<login node>", "<user>", self._login.key_file, "", PARTITION, self._tunnel("<login node>")
        )

    def create(self, report: ProvisionReport) -> Access:
        require_tools(TOOLS)
        plain, key = render(self._settings), local.public_key(self._login.key_file)
        self._gcloud("auth", "application-default", "print-access-token")
        with workshop(self._folder, report, self._settings.timeout) as shop:
            machines = self._machines()
            # Machines that the first release made keep their name, since another would replace them all.
            saved = self._saved() if machines else None
            unnamed = saved and slurm_names(saved) == slurm_names(plain)
            blueprint = plain if unnamed else with_own_slurm_name(plain)
            self._check(blueprint, machines)
            new = not self._is_deployed(machines)
            if new:
                self._refuse_namesakes(blueprint, "Choose another provision.name.")
                self._deploy(shop, blueprint)
        self._gcloud("compute", "os-login", "ssh-keys", "add", f"--key={key}")
        return self._access(new)

    def find(self) -> Access:
        require_tools(GCLOUD)
        return self._access(new=False)

    def _before_destroying(self, saved: Blueprint, command: str) -> None:
        self._refuse_namesakes(saved, f"Once the other's nodes may go too, run in {self._folder}: {command}")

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
