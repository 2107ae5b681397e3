"""What a cluster on AWS stands on: a network, a bucket, a role and a file system, ours or the user's."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlencode

from blocks.provision.aws import lustre
from blocks.provision.aws.account import TAG, Account, AwsRefusal, Reply
from blocks.provision.aws.lustre import FileSystem, Lustre
from blocks.provision.aws.stacks import Stack, outputs
from blocks.provision.local import as_yaml
from blocks.provision.provisioner import ProvisionReport
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.remote import split_s3

_DELETE_BATCH = 1000


@dataclass(frozen=True)
class Foundation:
    subnet: str
    public_subnet: str
    """Empty in the user's own network."""
    security_group: str
    bucket: str
    prefix: str
    """Where in the bucket the nodes' set-up scripts are."""
    role: str
    """Empty unless one was asked for."""
    file_system: FileSystem

    @property
    def scripts(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"


class Prerequisites:
    def __init__(self, account: Account, needs_role: bool) -> None:
        self._account, self._settings, self._needs_role = account, account.settings, needs_role
        self._network = Stack(account, "network", "a VPC, subnets and a security group, which cost nothing")
        self._gateway = Stack(account, "gateway", "a NAT gateway, paid by the hour")
        self._bucket = Stack(account, "bucket", "an S3 bucket, paid by its size")
        self._role = Stack(account, "role", "an IAM role, which costs nothing")
        self._lustre = Lustre(account)
        self._prefix = f"pretrain-flows/{self._settings.name}/"

    def placeholders(self) -> Foundation:
        settings = self._settings
        return Foundation(
            subnet=settings.subnet or "<private subnet>",
            public_subnet="" if settings.subnet else "<public subnet>",
            security_group=settings.security_group or "<security group>",
            bucket=settings.bucket or "<bucket>",
            prefix=self._prefix,
            role="<the ARN of the execution role>" if self._needs_role else "",
            file_system=FileSystem(settings.file_system or "<file system>", "<DNS name>", "<mount name>"),
        )

    def plan(self, report: ProvisionReport) -> None:
        settings, foundation = self._settings, self.placeholders()
        stacks = [] if settings.subnet else [self._network, self._gateway]
        stacks += [self._bucket] * (not settings.bucket) + [self._role] * self._needs_role
        for stack in stacks:
            where = f", in {settings.zone}" if stack is self._network else ""
            report.show(f"CloudFormation {stack}{where}", stack.body)
        if not settings.file_system:
            request = self._lustre.request(foundation.subnet, foundation.security_group)
            report.show("FSx for Lustre, paid by the hour", as_yaml(request))
        if settings.import_path:
            report.show("Import from S3", as_yaml(self._lustre.import_request(foundation.file_system.id)))

    def check(self) -> str:
        """Refuse what is missing or differs, while nothing has been created. Returns the zone's name."""
        settings = self._settings
        if settings.subnet:
            subnet, zone = settings.subnet, self._check_own_network()
        else:
            zone = self._zone_name()
            subnet = outputs(self._network.check(Zone=zone) or {}).get("PrivateSubnet", "")
            self._gateway.check()
        if settings.bucket:
            self._check_own_bucket()
        else:
            self._bucket.check()
        if self._needs_role:
            self._role.check()
        self._lustre.check(subnet)
        return zone

    def ensure(self, report: ProvisionReport, scripts: Mapping[str, bytes]) -> Foundation:
        settings = self._settings
        network = {} if settings.subnet else self._network.ensure(report, Zone=self._zone_name())
        subnet = settings.subnet or network["PrivateSubnet"]
        group = settings.security_group or network["SecurityGroup"]
        # The slowest by far, so the rest are made meanwhile.
        file_system = self._lustre.begin(subnet, group, report)
        if network:
            self._gateway.ensure(report, **{key: network[key] for key in ("PublicSubnet", "PrivateRoutes")})
        bucket = settings.bucket or self._bucket.ensure(report, Bucket=self._bucket_name())["Bucket"]
        place = split_s3(f"{settings.mirror.rstrip('/')}/*")
        mirror = {"MirrorBucket": place[0], "MirrorKeys": place[1]} if settings.mirror else {}
        role = (
            self._role.ensure(report, Bucket=bucket, Cluster=settings.name, **mirror)
            if self._needs_role
            else {}
        )
        self.upload(bucket, scripts)
        return Foundation(
            subnet=subnet,
            public_subnet=network.get("PublicSubnet", ""),
            security_group=group,
            bucket=bucket,
            prefix=self._prefix,
            role=role.get("Role", ""),
            file_system=self._lustre.finish(file_system, report),
        )

    def upload(self, bucket: str, scripts: Mapping[str, bytes]) -> None:
        tag = urlencode({TAG: self._account.mark})
        for name, body in scripts.items():
            self._account.call(
                "s3", "put_object", Bucket=bucket, Key=self._prefix + name, Body=body, Tagging=tag
            )

    def inventory(self, storage: bool) -> list[str]:
        found = [str(stack) for stack in (self._gateway, self._role) if stack.ours()]
        if next(self._scripts_in_own_bucket(), None):
            found.append(f"set-up scripts in s3://{self._settings.bucket}/{self._prefix}")
        if storage:
            found += [f"{lustre.describe(system)}, paid by the hour" for system in self._lustre.ours()]
            found += [str(stack) for stack in (self._bucket, self._network) if stack.ours()]
        return found

    def destroy(self, report: ProvisionReport, storage: bool) -> None:
        self._gateway.delete(report)
        self._role.delete(report)
        self._delete_objects(self._settings.bucket, list(self._scripts_in_own_bucket()))
        if storage:
            self._lustre.delete(report)
            self._empty_bucket()
            self._bucket.delete(report)
            self._network.delete(report)

    def _bucket_name(self) -> str:
        # AWS's own policy for HyperPod, which a user's role is likely to have, reads only sagemaker-*.
        start = "sagemaker" if self._settings.kind == "hyperpod" else "pretrain"
        return f"{start}-{self._settings.name}-{fingerprint(self._account.id, self._settings.region)}"

    def _zone_name(self) -> str:
        zones = self._account.call("ec2", "describe_availability_zones")["AvailabilityZones"]
        for zone in zones:
            if self._settings.zone in (zone["ZoneName"], zone["ZoneId"]):
                return zone["ZoneName"]
        known = ", ".join(f"{zone['ZoneName']} ({zone['ZoneId']})" for zone in zones)
        raise Mistake(f'{self._settings.region} has no zone "{self._settings.zone}". It has {known}.')

    def _check_own_network(self) -> str:
        name = self._settings.security_group
        [subnet] = self._account.call("ec2", "describe_subnets", SubnetIds=[self._settings.subnet])["Subnets"]
        [group] = self._account.call("ec2", "describe_security_groups", GroupIds=[name])["SecurityGroups"]
        if group["VpcId"] != subnet["VpcId"]:
            raise Mistake(
                f"{name} is in {group['VpcId']}, but {self._settings.subnet} is in {subnet['VpcId']}."
            )
        for rules, direction in (("IpPermissions", "inbound"), ("IpPermissionsEgress", "outbound")):
            if not any(_open_to(name, rule) for rule in group.get(rules, ())):
                raise Mistake(f"EFA needs an {direction} rule in {name} for all traffic with {name} itself.")
        return subnet["AvailabilityZone"]

    def _check_own_bucket(self) -> None:
        try:
            self._account.call("s3", "head_bucket", Bucket=self._settings.bucket)
        except AwsRefusal as refusal:
            raise Mistake(f'Can\'t use the bucket "{self._settings.bucket}". {refusal}') from refusal

    def _scripts_in_own_bucket(self) -> Iterator[Reply]:
        if not (bucket := self._settings.bucket):
            return
        try:
            for item in self._account.each(
                "s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=self._prefix
            ):
                tags = self._account.call("s3", "get_object_tagging", Bucket=bucket, Key=item["Key"])
                if self._account.owns(tags["TagSet"]):
                    yield {"Key": item["Key"]}
        except AwsRefusal as refusal:
            if refusal.code != "NoSuchBucket":
                raise

    def _empty_bucket(self) -> None:
        if bucket := outputs(self._bucket.ours() or {}).get("Bucket"):
            # A refusal shows again, with its reason, when the stack can't delete the bucket.
            with suppress(AwsRefusal):
                for kind in ("Versions", "DeleteMarkers"):
                    items = self._account.each("s3", "list_object_versions", kind, Bucket=bucket)
                    self._delete_objects(bucket, [{k: it[k] for k in ("Key", "VersionId")} for it in items])

    def _delete_objects(self, bucket: str, objects: list[Reply]) -> None:
        for start in range(0, len(objects), _DELETE_BATCH):
            batch = {"Objects": objects[start : start + _DELETE_BATCH]}
            if errors := self._account.call("s3", "delete_objects", Bucket=bucket, Delete=batch).get(
                "Errors"
            ):
                raise Mistake(f"Can't delete s3://{bucket}/{errors[0]['Key']}: {errors[0]['Message']}")


def _open_to(group: str, rule: Reply) -> bool:
    return rule["IpProtocol"] == "-1" and any(pair["GroupId"] == group for pair in rule["UserIdGroupPairs"])
