"""AWS ParallelCluster, through its `pcluster` command."""

from contextlib import suppress

from blocks.provision import local
from blocks.provision.aws.account import Account, AwsRefusal, Reply
from blocks.provision.aws.pcluster import Pcluster
from blocks.provision.aws.pcluster_ami import CustomAmi
from blocks.provision.aws.pcluster_config import (
    NODE_SCRIPT,
    SHAPE_TAG,
    cluster_config,
    image_config,
    image_id,
    is_open_to_all,
    shape,
)
from blocks.provision.aws.prerequisites import Prerequisites
from blocks.provision.aws.stacks import describe_stack, failed_events
from blocks.provision.fields import ParallelClusterFields
from blocks.provision.provisioner import PARTITION, Access, Login, NotProvisioned, ProvisionReport
from blocks.provision.shapes import not_ours, require_same
from blocks.provision.waiting import Pending, wait
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint

_SERVING = ("CREATE_COMPLETE", "UPDATE_IN_PROGRESS", "UPDATE_COMPLETE", "UPDATE_FAILED")
_OPEN_TO_ALL = (
    "provision.ssh_from isn't set, and the head node would take SSH from the whole internet.\n"
    "Set it to your network's addresses, such as 203.0.113.0/24."
)


class ParallelCluster:
    def __init__(self, settings: ParallelClusterFields, login: Login) -> None:
        self._settings, self._login, self._name = settings, login, settings.name
        self._user = login.user or "ubuntu"
        self.account = Account(settings)
        self._prerequisites = Prerequisites(self.account, needs_role=False)
        self._pcluster = Pcluster(settings)
        self._ami = CustomAmi(settings, self.account)

    def plan(self, report: ProvisionReport) -> Access:
        settings, foundation = self._settings, self._prerequisites.placeholders()
        if is_open_to_all(settings):
            report.show("A new cluster would be refused", _OPEN_TO_ALL)
        self._prerequisites.plan(report)
        report.show(
            foundation.scripts + NODE_SCRIPT, local.with_controller_python(local.template(NODE_SCRIPT))
        )
        if not settings.key_pair:
            report.show("EC2 key pair", f"The public half of {self._login.key_file or 'your usual SSH key'}")
        if settings.parent_ami:
            report.show(f"AMI {image_id(settings)}", local.as_yaml(image_config(settings, foundation)))
        ami = "<AMI>" if settings.parent_ami else settings.ami
        config = cluster_config(settings, foundation, settings.key_pair or "<key pair>", ami)
        report.show(f"ParallelCluster {self._name}, paid by the hour", local.as_yaml(config))
        return Access("<head node>", self._user, self._login.key_file, "", PARTITION)

    def create(self, report: ProvisionReport) -> Access:
        self._pcluster.require(to_create=True)
        key = local.public_key(self._login.key_file)
        stack = self._adoptable()
        if is_open_to_all(self._settings) and (not stack or stack["StackStatus"] == "DELETE_IN_PROGRESS"):
            raise Mistake(_OPEN_TO_ALL)
        zone = self._prerequisites.check()
        new = not stack or stack["StackStatus"] not in _SERVING
        if stack and stack["StackStatus"] == "DELETE_IN_PROGRESS":
            self._await_deletion(report)
            stack = None
        if not stack:
            self._check_supply(zone, key)
            self._create(report, key)
        return self._access(wait(f"cluster {self._name}", self._serving, report, self._settings.timeout), new)

    def find(self) -> Access:
        self._pcluster.require(to_create=False)
        cluster = self._describe() if self._ours() else None
        if not cluster:
            raise NotProvisioned(self._name, f"isn't in {self._settings.region}")
        if cluster["clusterStatus"] not in _SERVING:
            raise NotProvisioned(self._name, f"is {cluster['clusterStatus']}")
        return self._access(cluster, new=False)

    def inventory(self, storage: bool) -> list[str]:
        found = []
        if stack := self._ours():
            made = _shape_of(stack)
            nodes = f"{made.get('nodes')} x {made.get('instance_type')}, 1 x {made.get('head_type')}"
            found.append(f"ParallelCluster {self._name} ({stack['StackStatus']}; {nodes}), paid by the hour")
        found += self._ami.inventory(storage).values()
        found += [f"key pair {name}, which costs nothing" for name in self._key_pairs()]
        return found + self._prerequisites.inventory(storage)

    def destroy(self, report: ProvisionReport, storage: bool) -> None:
        if self._ours():
            self._pcluster.require(to_create=False)
            self._pcluster.call("delete-cluster", "--cluster-name", self._name)
            self._await_deletion(report)
        self._ami.delete(report, storage)
        for name in self._key_pairs():
            self.account.call("ec2", "delete_key_pair", KeyName=name)
        self._prerequisites.destroy(report, storage)

    def _describe(self) -> Reply | None:
        return self._pcluster.describe("describe-cluster", "--cluster-name", self._name)

    def _ours(self) -> Reply | None:
        """A cluster is a stack of its own name, which boto3 reads in a fraction of pcluster's time."""
        stack = describe_stack(self.account, self._name)
        return stack if stack and self.account.owns(stack.get("Tags")) else None

    def _adoptable(self) -> Reply | None:
        if stack := describe_stack(self.account, self._name):
            subject = f'The ParallelCluster or stack "{self._name}"'
            if not self.account.owns(stack.get("Tags")):
                raise not_ours(subject)
            if stack["StackStatus"] != "DELETE_IN_PROGRESS":
                require_same(subject, _shape_of(stack), shape(self._settings))
        return stack

    def _check_supply(self, zone: str, key: str) -> None:
        """What pcluster would refuse only after the file system has been made."""
        settings = self._settings
        for instance_type in (settings.instance_type, settings.head_type):
            offers = self.account.each(
                "ec2",
                "describe_instance_type_offerings",
                "InstanceTypeOfferings",
                LocationType="availability-zone",
                Filters=[{"Name": "instance-type", "Values": [instance_type]}],
            )
            if zone not in (zones := sorted(offer["Location"] for offer in offers)):
                others = ", ".join(zones) or f"no zone of {settings.region}"
                raise Mistake(f"{zone} has no {instance_type}. It is offered in {others}.")
        if settings.capacity_reservation:
            ids = [settings.capacity_reservation]
            reply = self.account.call("ec2", "describe_capacity_reservations", CapacityReservationIds=ids)
            if (reserved := reply["CapacityReservations"][0]["AvailabilityZone"]) != zone:
                raise Mistake(f"{ids[0]} is in {reserved}, but the cluster would be in {zone}.")
        if settings.key_pair:
            self.account.call("ec2", "describe_key_pairs", KeyNames=[settings.key_pair])
        elif not key.startswith(("ssh-ed25519 ", "ssh-rsa ")):
            raise Mistake("EC2 takes only ed25519 and RSA keys. Name one in ssh.key_file.")

    def _create(self, report: ProvisionReport, key: str) -> None:
        settings = self._settings
        foundation = self._prerequisites.ensure(
            report, {NODE_SCRIPT: local.with_controller_python(local.template(NODE_SCRIPT)).encode()}
        )
        ami = self._ami.ensure(foundation, report) if settings.parent_ami else settings.ami
        config = cluster_config(settings, foundation, settings.key_pair or self._import_key(key), ami)
        options = ("--cluster-name", self._name, "--rollback-on-failure", str(settings.rollback).lower())
        for warning in self._pcluster.submit(
            "create-cluster", *options, "--cluster-configuration", config=config
        ):
            report.note(f"pcluster warns: {warning}")
        self._adoptable()
        report.note(f"Creating the ParallelCluster {self._name}.")

    def _import_key(self, key: str) -> str:
        name = f"pretrain-flows-{self._name}-{fingerprint(key)}"
        tags = [{"ResourceType": "key-pair", "Tags": self.account.tags}]
        try:
            self.account.call(
                "ec2", "import_key_pair", KeyName=name, PublicKeyMaterial=key, TagSpecifications=tags
            )
        except AwsRefusal as refusal:
            if refusal.code != "InvalidKeyPair.Duplicate":
                raise
        return name

    def _key_pairs(self) -> list[str]:
        pairs = self.account.call("ec2", "describe_key_pairs")["KeyPairs"]
        return [pair["KeyName"] for pair in pairs if self.account.owns(pair.get("Tags"))]

    def _serving(self) -> Reply | Pending:
        stack = self._ours()
        if stack and stack["StackStatus"] == "CREATE_IN_PROGRESS":
            return Pending(stack["StackStatus"])
        cluster = self._describe()
        if not stack or not cluster:
            raise Mistake(f'Someone deleted the cluster "{self._name}" while it was being made.')
        if cluster["clusterStatus"] not in _SERVING:
            raise Mistake(self._failure(cluster, stack), Cause.CLUSTER_FAILED)
        return cluster

    def _failure(self, cluster: Reply, stack: Reply) -> str:
        lines = [f'The ParallelCluster "{self._name}" is {cluster["clusterStatus"]}:']
        lines += [f"  {each['failureCode']}: {each['failureReason']}" for each in cluster.get("failures", ())]
        with suppress(PretrainError):
            lines.append(failed_events(self.account, stack))
        logs = (
            f"pcluster list-cluster-log-streams --cluster-name {self._name} --region {self._settings.region}"
        )
        advice = (
            f"`{logs}` finds its nodes' logs. It keeps its name until `pretrain-flows teardown` removes it."
        )
        return "\n".join([*lines, advice])

    def _await_deletion(self, report: ProvisionReport) -> None:
        def look() -> Pending | None:
            stack = self._ours()
            if stack and stack["StackStatus"] == "DELETE_FAILED":
                raise Mistake(
                    f'Can\'t delete the cluster "{self._name}":\n{failed_events(self.account, stack)}'
                )
            return Pending(stack["StackStatus"]) if stack else None

        wait(f"cluster {self._name} to go", look, report, self._settings.timeout)

    def _access(self, cluster: Reply, new: bool) -> Access:
        head = cluster.get("headNode", {})
        if head.get("state") != "running":
            raise Mistake(f'The head node of "{self._name}" is {head.get("state", "gone")}. Start it in EC2.')
        address = head.get("publicIpAddress") or head["privateIpAddress"]
        pins = local.known_hosts(self._name, head["instanceId"])
        return Access(address, self._user, local.private_key(self._login.key_file), pins, PARTITION, new=new)


def _shape_of(stack: Reply) -> dict[str, str]:
    tags = (tag for tag in stack["Tags"] if tag["Key"].startswith(SHAPE_TAG))
    return {tag["Key"].removeprefix(SHAPE_TAG): tag["Value"] for tag in tags}
