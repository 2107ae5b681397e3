"""HyperPod and the AWS prerequisites, against moto."""

import json
import os

import pytest

from blocks.provision.aws.account import Account
from blocks.provision.local import public_key
from jobs.contract.errors import Mistake
from tasks.provision.stage import inventory, locate, provision, teardown
from tests.provision.lab import WITH_MOTO

pytestmark = [*WITH_MOTO, pytest.mark.usefixtures("no_slurm")]
STORAGE = {"stacks": 2, "vpcs": 1, "subnets": 2, "buckets": 1, "file systems": 1}
WHOLE = STORAGE | {"stacks": 4, "gateways": 1, "addresses": 1, "roles": 1, "clusters": 1}
ROLE = "arn:aws:iam::123456789012:role/mine"


def test_a_cluster_is_made_once_found_again_and_removed_in_two_steps(aws, lab):
    cluster = lab.cluster("hyperpod", zone="use1-az4", tags={"team": "llm"})
    with pytest.raises(Mistake, match="isn't in us-east-1"):
        locate(cluster)
    (lab / "ssm-error").write_text("An error occurred (TargetNotConnected)")

    reached = provision(cluster, lab.report, dry=False)

    assert aws.contents() == WHOLE
    assert reached.partition == "gpu"
    assert "--target sagemaker-cluster:unit_login-login-0 " in reached.ssh.proxy_command
    parameters = json.loads(aws.objects()["pretrain-flows/unit/provisioning_parameters.json"])
    [system] = aws.client("fsx").describe_file_systems()["FileSystems"]
    assert (parameters["fsx_dns_name"], parameters["fsx_mountname"]) == (system["DNSName"], "abcd1234")
    assert parameters["worker_groups"] == [{"instance_group_name": "workers", "partition_name": "gpu"}]
    assert {"Key": "team", "Value": "llm"} in system["Tags"]

    assert provision(cluster, lab.report, dry=False) == reached == locate(cluster)
    assert aws.contents() == WHOLE
    assert (lab / "node-home/.ssh/authorized_keys").read_text().count(public_key(str(lab / "id"))) == 1

    for change, named in [
        ({"nodes": 3}, "workers is 2 x ml.p5.48xlarge, and the cluster file asks for 3 x"),
        ({"storage_gib": 2400}, "storage_gib is 1200"),
        ({"zone": "us-east-1f"}, "asks for us-east-1f"),
    ]:
        with pytest.raises(Mistake, match=named):
            provision(lab.cluster("hyperpod", **{"zone": "use1-az4"} | change), lab.report, dry=False)
    assert aws.contents() == WHOLE

    teardown(cluster, lab.report, delete_storage=False)
    assert aws.contents() == STORAGE
    assert system["FileSystemId"] in lab.report.notes[-1]

    provision(cluster, lab.report, dry=False)
    assert aws.client("fsx").describe_file_systems()["FileSystems"] == [system]

    teardown(cluster, lab.report, delete_storage=True)
    assert aws.contents() == {}
    assert inventory(cluster, storage=True) == []


def test_a_crash_after_each_change_leaves_nothing_to_be_made_twice(aws, lab, monkeypatch):
    call, survived = Account.call, set()

    def crashing(account, service, operation, **parameters):
        reply = call(account, service, operation, **parameters)
        change = (operation, parameters.get("StackName"))
        if operation.startswith(("create", "delete")) and change not in survived:
            survived.add(change)
            raise KeyboardInterrupt
        return reply

    def crashes_of(command):
        for crashes in range(20):
            try:
                command()
            except KeyboardInterrupt:
                continue
            return crashes

    monkeypatch.setattr(Account, "call", crashing)
    cluster = lab.cluster("hyperpod")
    provisioner = cluster.provision.provisioner(lab.login)
    assert crashes_of(lambda: provisioner.create(lab.report)) == 6
    assert aws.contents() == WHOLE
    assert crashes_of(lambda: provisioner.destroy(lab.report, storage=True)) == 7
    assert aws.contents() == {}


def test_the_users_own_prerequisites_are_used_and_never_removed(aws, lab):
    own = aws.own_prerequisites()
    aws.client("s3").put_object(Bucket=own["bucket"], Key="pretrain-flows/unit/notes.txt", Body=b"mine")
    before = aws.contents()
    cluster = lab.cluster("hyperpod", **own, role=ROLE, login_type="")

    reached = provision(cluster, lab.report, dry=False)

    assert aws.contents() == before | {"clusters": 1}
    assert "unit_controller-" in reached.ssh.proxy_command
    teardown(cluster, lab.report, delete_storage=True)
    assert aws.contents() == before
    assert aws.objects() == {"pretrain-flows/unit/notes.txt": b"mine"}


def test_namesakes_without_our_tag_are_neither_adopted_nor_removed(aws, lab):
    cluster = lab.cluster("hyperpod")
    stack = {"StackName": "pretrain-flows-unit-gateway", "TemplateBody": '{"Resources": {}}'}
    aws.client("cloudformation").create_stack(**stack)
    with pytest.raises(Mistake, match="pretrain-flows-unit-gateway exists, but wasn't made"):
        provision(cluster, lab.report, dry=False)
    group = {
        "InstanceGroupName": "theirs",
        "InstanceType": "ml.m5.large",
        "InstanceCount": 1,
        "ThreadsPerCore": 1,
        "ExecutionRole": ROLE,
        "LifeCycleConfig": {"SourceS3Uri": "s3://sagemaker-theirs", "OnCreate": "go.sh"},
    }
    aws.client("sagemaker").create_cluster(ClusterName="unit", InstanceGroups=[group])
    with pytest.raises(Mistake, match='cluster "unit" exists, but wasn\'t made'):
        provision(cluster, lab.report, dry=False)

    teardown(cluster, lab.report, delete_storage=True)

    assert aws.contents() == {"stacks": 1, "clusters": 1}


def test_what_is_wrong_is_named_before_anything_is_created(aws, lab, monkeypatch):
    own = aws.own_prerequisites()
    vpc = aws.client("ec2").describe_subnets(SubnetIds=[own["subnet"]])["Subnets"][0]["VpcId"]
    closed = aws.client("ec2").create_security_group(VpcId=vpc, GroupName="closed", Description="closed")
    before = aws.contents()
    for settings, named in [
        ({"zone": "use1-az9"}, r"no zone \"use1-az9\". It has us-east-1a \(use1-az"),
        ({"bucket": "sagemaker-absent"}, "Can't use the bucket"),
        (own | {"file_system": "fs-0123456789abcdef0"}, "no FSx for Lustre file system"),
        (own | {"security_group": closed["GroupId"]}, "EFA needs an inbound rule"),
        ({"lifecycle_scripts": str(lab / "node-home")}, "no on_create.sh"),
        ({"ssh": {"key_file": str(lab / "absent")}}, "no SSH key at"),
        ({"overrides": {"NodeRecover": "None"}}, 'Unknown parameter in input: "NodeRecover"'),
    ]:
        with pytest.raises(Mistake, match=f"(?s){named}.*nothing is being paid for"):
            provision(lab.cluster("hyperpod", **settings), lab.report, dry=False)
    with pytest.raises(Mistake, match="env:NO_SUCH_KEY is missing"):
        provision(
            lab.cluster("hyperpod").model_copy(update={"ngc_key": "env:NO_SUCH_KEY"}), lab.report, False
        )
    with pytest.raises(Mistake, match=r"credentials are missing.*aws sso login --profile absent"):
        provision(lab.cluster("hyperpod", profile="absent"), lab.report, dry=False)
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(Mistake, match=r"aws: install.*\n.*session-manager-plugin: install"):
        provision(lab.cluster("hyperpod"), lab.report, dry=False)
    with pytest.raises(Mistake, match=r"pcluster: `pip install.*\n.*node: install Node.js"):
        provision(lab.cluster("parallelcluster"), lab.report, dry=False)
    assert aws.contents() == before


def test_a_refusal_gives_the_clouds_reason_and_what_is_being_paid_for(aws, lab):
    with pytest.raises(Mistake, match=r"ml\.p99\.48xlarge") as refusal:
        provision(lab.cluster("hyperpod", instance_type="ml.p99.48xlarge"), lab.report, dry=False)
    assert "NAT gateway, paid by the hour" in str(refusal.value)
    assert "FSx for Lustre, 1200 GiB), paid by the hour" in str(refusal.value)

    with pytest.raises(Mistake, match=r"(?s)There is no user nobody-here.*HyperPod cluster unit"):
        provision(lab.cluster("hyperpod", ssh={"user": "nobody-here"}), lab.report, dry=False)
