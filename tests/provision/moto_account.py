"""An AWS account in moto, with the fields and calls that its FSx and EC2 leave out."""

from functools import cache

import boto3

from tests.provision.lab import REGION


def complete_moto(patch):
    _complete_fsx(patch)
    _add_reservation(patch)
    _let_stacks_delete(patch)


def _let_stacks_delete(patch):
    """Its CloudFormation creates these, and passes over them when their stack is deleted."""
    from moto.ec2.models import ec2_backends, elastic_ip_addresses, nat_gateways, route_tables

    deletions = {
        nat_gateways.NatGateway: lambda ec2, it: ec2.delete_nat_gateway(it.id),
        elastic_ip_addresses.ElasticAddress: lambda ec2, it: ec2.addresses.remove(it),
        # It deletes in no fixed order, so these mustn't depend on each other.
        route_tables.Route: lambda ec2, it: it.route_table._routes.pop(it.id),
        route_tables.RouteTable: lambda ec2, it: ec2.route_tables.pop(it.id),
    }
    for model, deletion in deletions.items():

        def delete(it, account, region, deletion=deletion):
            deletion(ec2_backends[account][region], it)

        patch.setattr(model, "delete", delete, raising=False)


def _complete_fsx(patch):
    from moto.ec2.models import ec2_backends
    from moto.fsx.models import FileSystem, FSxBackend

    create = FSxBackend.create_file_system

    def create_file_system(backend, **arguments):
        # pcluster insists on an id of the real length.
        system = backend.file_systems.pop(create(backend, **arguments).file_system_id)
        system.file_system_id += "0" * 9
        backend.file_systems[system.file_system_id] = system
        return system

    as_moto_has_it = FileSystem.to_dict

    def to_dict(system):
        ec2 = ec2_backends[system.backend.account_id][system.backend.region_name]
        subnet = ec2.get_subnet(system.subnet_ids[0])
        if not hasattr(system, "interface"):
            groups = system.security_group_ids
            system.interface = ec2.create_network_interface(subnet, None, group_ids=groups).id
        lustre = {**system.lustre_configuration, "MountName": "abcd1234"}
        more = {"VpcId": subnet.vpc_id, "NetworkInterfaceIds": [system.interface], "Lifecycle": "AVAILABLE"}
        return as_moto_has_it(system) | more | {"LustreConfiguration": lustre}

    patch.setattr(FSxBackend, "create_file_system", create_file_system)
    patch.setattr(FileSystem, "to_dict", to_dict)


def _add_reservation(patch):
    from moto.core.responses import ActionResult
    from moto.ec2.responses import EC2Response

    def describe_capacity_reservations(response):
        reservation = {
            "CapacityReservationId": "cr-0123456789abcdef0",
            "InstanceType": "p5.48xlarge",
            "InstancePlatform": "Linux/UNIX",
            "AvailabilityZone": f"{REGION}a",
            "TotalInstanceCount": 8,
            "State": "active",
        }
        return ActionResult({"CapacityReservations": [reservation]})

    patch.setattr(
        EC2Response, "describe_capacity_reservations", describe_capacity_reservations, raising=False
    )


class MotoAccount:
    def __init__(self, url):
        self.url = url
        self.client = cache(lambda service: boto3.client(service, region_name=REGION, endpoint_url=url))

    def contents(self):
        """Everything that provisioning could leave behind, found without its tags."""
        ec2, live = (
            self.client("ec2"),
            lambda items, key: [i for i in items if "DELETE" not in i[key].upper()],
        )
        found = {
            "stacks": live(self.client("cloudformation").describe_stacks()["Stacks"], "StackStatus"),
            "vpcs": [vpc for vpc in ec2.describe_vpcs()["Vpcs"] if not vpc["IsDefault"]],
            "subnets": [subnet for subnet in ec2.describe_subnets()["Subnets"] if not subnet["DefaultForAz"]],
            "gateways": live(ec2.describe_nat_gateways()["NatGateways"], "State"),
            "addresses": ec2.describe_addresses()["Addresses"],
            "key pairs": ec2.describe_key_pairs()["KeyPairs"],
            "roles": self.client("iam").list_roles()["Roles"],
            "buckets": self.client("s3").list_buckets()["Buckets"],
            "file systems": self.client("fsx").describe_file_systems()["FileSystems"],
            "clusters": self.client("sagemaker").list_clusters()["ClusterSummaries"],
        }
        return {kind: len(items) for kind, items in found.items() if items}

    def objects(self):
        s3 = self.client("s3")
        return {
            item["Key"]: s3.get_object(Bucket=bucket["Name"], Key=item["Key"])["Body"].read()
            for bucket in s3.list_buckets()["Buckets"]
            for item in s3.list_objects_v2(Bucket=bucket["Name"]).get("Contents", ())
        }

    def own_prerequisites(self):
        """What a user might have made before, as the settings that name it."""
        ec2 = self.client("ec2")
        vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
        subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.9.0.0/24", AvailabilityZone=f"{REGION}a")[
            "Subnet"
        ]
        group = ec2.create_security_group(VpcId=vpc, GroupName="mine", Description="mine")["GroupId"]
        rules = [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}]
        ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=rules)
        ec2.authorize_security_group_egress(GroupId=group, IpPermissions=rules)
        self.client("s3").create_bucket(Bucket="sagemaker-mine")
        system = self.client("fsx").create_file_system(
            FileSystemType="LUSTRE",
            StorageCapacity=1200,
            SubnetIds=[subnet["SubnetId"]],
            SecurityGroupIds=[group],
            LustreConfiguration={"DeploymentType": "SCRATCH_2"},
        )["FileSystem"]
        names = {"subnet": subnet["SubnetId"], "security_group": group, "bucket": "sagemaker-mine"}
        return names | {"file_system": system["FileSystemId"]}
