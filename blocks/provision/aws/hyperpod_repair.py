"""Reboot or replace HyperPod's nodes, given their names in Slurm."""

import time

from blocks.provision.aws.account import Account, Reply
from blocks.provision.aws.hyperpod_request import CONTROLLER, LOGIN
from blocks.provision.fields import HyperPodFields
from blocks.provision.provisioner import ProvisionReport
from blocks.provision.waiting import Pending, wait
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

_BATCH = 25
_REBOOT_SHOWS_WITHIN = 180
"""A node reads Running both before its reboot and after, and a quick one may fall between two looks."""


def list_nodes(account: Account, cluster: str) -> list[Reply]:
    return list(account.each("sagemaker", "list_cluster_nodes", "ClusterNodeSummaries", ClusterName=cluster))


def repair_nodes(
    account: Account, settings: HyperPodFields, names: list[str], report: ProvisionReport
) -> list[str]:
    def workers() -> dict[str, Reply]:
        nodes = list_nodes(account, settings.name)
        return {n["InstanceId"]: n for n in nodes if n["InstanceGroupName"] not in (CONTROLLER, LOGIN)}

    before = workers()
    name_of = {id_: name for id_, node in before.items() if (name := _slurm_name(node)) in names}
    if unknown := [name for name in names if name not in name_of.values()]:
        report.note(f"HyperPod has no worker named {', '.join(unknown)}.")
    accepted = _request(account, settings, name_of, report)
    if not accepted:
        return []
    repaired = [name_of[id_] for id_ in accepted]
    report.note(f"HyperPod was asked to {settings.faulty_nodes} {', '.join(repaired)}.")
    started, unchanged = time.monotonic(), set(accepted)

    def look() -> Pending | None:
        now = {id_: node for id_, node in workers().items() if id_ in accepted or id_ not in before}
        states = {id_: node["InstanceStatus"] for id_, node in now.items()}
        if settings.faulty_nodes == "replace":
            states = {id_: status for id_, status in states.items() if id_ not in before}
        _refuse_failures(states)
        running = {id_ for id_, status in states.items() if status["Status"] == "Running"}
        unchanged.intersection_update(running)
        back = running if time.monotonic() - started > _REBOOT_SHOWS_WITHIN else running - unchanged
        return None if len(back) >= len(accepted) else Pending(f"{len(back)} of {len(accepted)} are back")

    wait("the faulty nodes", look, report, settings.timeout)
    return repaired


def _request(
    account: Account, settings: HyperPodFields, name_of: dict[str, str], report: ProvisionReport
) -> list[str]:
    ids, accepted = list(name_of), []
    for start in range(0, len(ids), _BATCH):
        reply = account.call(
            "sagemaker",
            f"batch_{settings.faulty_nodes}_cluster_nodes",
            ClusterName=settings.name,
            NodeIds=ids[start : start + _BATCH],
        )
        accepted += reply.get("Successful", [])
        for failure in reply.get("Failed", ()):
            report.note(
                f"HyperPod won't {settings.faulty_nodes} {name_of[failure['NodeId']]}: {failure['Message']}"
            )
    return accepted


def _refuse_failures(states: dict[str, Reply]) -> None:
    for id_, status in states.items():
        if status["Status"] == "Failure":
            raise Mistake(
                f"The node {id_} didn't come back: {status.get('Message', 'no reason given')}", Cause.REPAIR
            )


def _slurm_name(node: Reply) -> str:
    return node.get("PrivateDnsHostname", "").partition(".")[0]
