"""SageMaker HyperPod, through boto3."""

from contextlib import suppress

from blocks.provision import local
from blocks.provision.aws import lifecycle, ssm
from blocks.provision.aws.account import Account, AwsRefusal, Reply
from blocks.provision.aws.hyperpod_repair import list_nodes, repair_nodes
from blocks.provision.aws.hyperpod_request import (
    CONTROLLER,
    LOGIN,
    PARAMETERS_FILE,
    cluster_request,
    script_parameters,
    shape,
)
from blocks.provision.aws.prerequisites import Prerequisites
from blocks.provision.fields import HyperPodFields
from blocks.provision.provisioner import PARTITION, Access, Login, NotProvisioned, ProvisionReport
from blocks.provision.shapes import not_ours, require_same
from blocks.provision.tools import require_tools, tail
from blocks.provision.waiting import Pending, wait
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause

_SERVING = ("InService", "Updating", "SystemUpdating")
_LOGS_SHOWN, _LOGS_READ = 2, 20


class HyperPod:
    def __init__(self, settings: HyperPodFields, login: Login) -> None:
        self._settings, self._login, self._name = settings, login, settings.name
        self._user = login.user or "ubuntu"
        self.account = Account(settings)
        self._prerequisites = Prerequisites(self.account, needs_role=not settings.role)

    def plan(self, report: ProvisionReport) -> Access:
        foundation = self._prerequisites.placeholders()
        request = cluster_request(self._settings, foundation)
        self._prerequisites.plan(report)
        report.show(f"Lifecycle scripts, copied to {foundation.scripts}", lifecycle.source(self._settings))
        report.show(PARAMETERS_FILE, script_parameters(request, foundation))
        report.show(f"HyperPod cluster {self._name}, paid by the hour", local.as_yaml(request))
        session = ssm.SsmSession(self._settings, "sagemaker-cluster:<cluster id>_<group>-<instance id>")
        return Access(self._name, self._user, self._login.key_file, "", PARTITION, session.proxy_command)

    def create(self, report: ProvisionReport) -> Access:
        require_tools(ssm.TOOLS)
        key = local.public_key(self._login.key_file)
        wanted = cluster_request(self._settings, self._prerequisites.placeholders())
        cluster = self._adoptable(wanted)
        self._prerequisites.check()
        new = not cluster or cluster["ClusterStatus"] not in _SERVING
        if cluster and cluster["ClusterStatus"] == "Deleting":
            self._await_deletion(report)
            cluster = None
        if not cluster:
            self._create(report)
        cluster = wait(f"cluster {self._name}", self._serving, report, self._settings.timeout)
        session = self._session(cluster)
        wait(
            "your SSH key",
            lambda: session.authorize(self._user, key),
            report,
            min(600, self._settings.timeout),
        )
        return self._access(session, new)

    def find(self) -> Access:
        require_tools(ssm.TOOLS)
        cluster = self._ours()
        if not cluster:
            raise NotProvisioned(self._name, f"isn't in {self._settings.region}")
        if cluster["ClusterStatus"] not in _SERVING:
            raise NotProvisioned(self._name, f"is {cluster['ClusterStatus']}")
        return self._access(self._session(cluster), new=False)

    def repair(self, nodes: list[str], report: ProvisionReport) -> list[str]:
        if self._settings.faulty_nodes == "leave":
            return []
        return repair_nodes(self.account, self._settings, nodes, report)

    def inventory(self, storage: bool) -> list[str]:
        found = []
        if cluster := self._ours():
            groups = ", ".join(shape(cluster).values())
            found.append(
                f"HyperPod cluster {self._name} ({cluster['ClusterStatus']}; {groups}), paid by the hour"
            )
        return found + self._prerequisites.inventory(storage)

    def destroy(self, report: ProvisionReport, storage: bool) -> None:
        if self._ours():
            wait(f"cluster {self._name}", self._delete, report, self._settings.timeout)
            self._await_deletion(report)
        self._prerequisites.destroy(report, storage)

    def _describe(self) -> Reply | None:
        try:
            return self.account.call("sagemaker", "describe_cluster", ClusterName=self._name)
        except AwsRefusal as refusal:
            if refusal.code == "ResourceNotFound" or "Could not find cluster" in str(refusal):
                return None
            raise

    def _owned(self, cluster: Reply) -> bool:
        return self.account.owns(
            self.account.each("sagemaker", "list_tags", "Tags", ResourceArn=cluster["ClusterArn"])
        )

    def _ours(self) -> Reply | None:
        cluster = self._describe()
        return cluster if cluster and self._owned(cluster) else None

    def _adoptable(self, request: Reply) -> Reply | None:
        if cluster := self._describe():
            subject = f'The HyperPod cluster "{self._name}"'
            if not self._owned(cluster):
                raise not_ours(subject)
            if cluster["ClusterStatus"] in (*_SERVING, "Creating"):
                require_same(subject, shape(cluster), shape(request))
        return cluster

    def _create(self, report: ProvisionReport) -> None:
        foundation = self._prerequisites.ensure(report, lifecycle.load(self._settings))
        request = cluster_request(self._settings, foundation)
        parameters = script_parameters(request, foundation).encode()
        self._prerequisites.upload(foundation.bucket, {PARAMETERS_FILE: parameters})
        try:
            self.account.call("sagemaker", "create_cluster", **request)
            report.note(f"Creating the HyperPod cluster {self._name}.")
        except AwsRefusal as refusal:
            if refusal.code != "ResourceInUse" or not self._adoptable(request):
                raise

    def _serving(self) -> Reply | Pending:
        cluster = self._describe()
        if not cluster or cluster["ClusterStatus"] == "Deleting":
            raise Mistake(f'Someone deleted the cluster "{self._name}" while it was being made.')
        if cluster["ClusterStatus"] == "Failed":
            raise Mistake(self._failure(cluster), Cause.CLUSTER_FAILED)
        if cluster["ClusterStatus"] in _SERVING:
            return cluster
        have, want = (
            sum(g.get(key, 0) for g in cluster["InstanceGroups"]) for key in ("CurrentCount", "TargetCount")
        )
        return Pending(f"{cluster['ClusterStatus']}, {have} of {want} nodes")

    def _delete(self) -> Pending | None:
        cluster = self._ours()
        if not cluster or cluster["ClusterStatus"] == "Deleting":
            return None
        try:
            self.account.call("sagemaker", "delete_cluster", ClusterName=cluster["ClusterArn"])
        except AwsRefusal as refusal:
            if cluster["ClusterStatus"] in ("InService", "Failed") or "AccessDenied" in refusal.code:
                raise
            return Pending(f"can't be deleted while it is {cluster['ClusterStatus']}")
        return None

    def _await_deletion(self, report: ProvisionReport) -> None:
        seen = set()

        def look() -> Pending | None:
            if not (cluster := self._describe()):
                return None
            seen.add(status := cluster["ClusterStatus"])
            # Before Deleting, Failed is what it was already.
            if status == "Failed" and "Deleting" in seen:
                raise Mistake(f'HyperPod couldn\'t delete "{self._name}": {cluster.get("FailureMessage")}')
            return Pending(status)

        wait(f"cluster {self._name} to go", look, report, self._settings.timeout)

    def _failure(self, cluster: Reply) -> str:
        reason = cluster.get("FailureMessage") or "HyperPod gave no reason."
        lines = [f'The HyperPod cluster "{self._name}" failed: {reason}']
        # The reason stands without the logs, which may be missing or forbidden.
        with suppress(PretrainError):
            lines += self._lifecycle_logs(f"/aws/sagemaker/Clusters/{self._name}/{_cluster_id(cluster)}")
        return "\n".join(
            [*lines, "A failed cluster keeps its name until `pretrain-flows teardown` removes it."]
        )

    def _lifecycle_logs(self, group: str) -> list[str]:
        """The ends of the logs that tell of an error, or else of the first nodes'."""
        ends = {}
        streams = self.account.call(
            "logs",
            "describe_log_streams",
            logGroupName=group,
            logStreamNamePrefix="LifecycleConfig/",
            limit=_LOGS_READ,
        )
        for name in (stream["logStreamName"] for stream in streams["logStreams"]):
            reply = self.account.call(
                "logs", "get_log_events", logGroupName=group, logStreamName=name, limit=50
            )
            ends[name] = tail("\n".join(event["message"] for event in reply["events"]))
        telling = [name for name, end in ends.items() if "error" in end.lower() or "failed" in end.lower()]
        return [
            f"The end of {name}, in {group}:\n{ends[name]}" for name in (telling or list(ends))[:_LOGS_SHOWN]
        ]

    def _session(self, cluster: Reply) -> ssm.SsmSession:
        running = {
            node["InstanceGroupName"]: node["InstanceId"]
            for node in list_nodes(self.account, self._name)
            if node["InstanceStatus"]["Status"] == "Running"
        }
        for group in (LOGIN, CONTROLLER):
            if group in running:
                target = f"sagemaker-cluster:{_cluster_id(cluster)}_{group}-{running[group]}"
                return ssm.SsmSession(self._settings, target)
        raise NotProvisioned(self._name, "has no login node or controller that is running")

    def _access(self, session: ssm.SsmSession, new: bool) -> Access:
        key_file, pins = (
            local.private_key(self._login.key_file),
            local.known_hosts(self._name, session.target),
        )
        return Access(self._name, self._user, key_file, pins, PARTITION, session.proxy_command, new)


def _cluster_id(cluster: Reply) -> str:
    return cluster["ClusterArn"].rpartition("/")[2]
