"""ParallelCluster: the real `pcluster` judges our configs, and a stand-in plays the rest of its commands."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from blocks.provision.aws.pcluster import Pcluster
from blocks.provision.aws.pcluster_config import image_config, image_id
from blocks.provision.aws.prerequisites import Prerequisites
from jobs.contract.errors import Mistake
from tasks.provision.stage import inventory, locate, provision, teardown
from tests.clusters.slurm.fixtures import unavailable
from tests.provision.lab import REGION, STAND_INS, WITH_MOTO

pytestmark = [*WITH_MOTO, pytest.mark.usefixtures("no_slurm")]
RESERVATION = "cr-0123456789abcdef0"
# These try a launch with instance-store volumes, which moto's EC2 doesn't know.
BEYOND_MOTO = ("type:HeadNodeLaunchTemplateValidator", "type:ComputeResourceLaunchTemplateValidator")


@pytest.fixture
def real_pcluster(lab, monkeypatch):
    python = Path(__file__).parents[2] / ".tools/pcluster/bin/python"
    if not (python.exists() and shutil.which("node")):
        unavailable("Needs Node.js, and pcluster: run .ci/install-pcluster.")
    monkeypatch.setenv("HOME", str(lab.folder))
    monkeypatch.setenv("MOTO_IAM_LOAD_MANAGED_POLICIES", "true")
    command = lab / "real-pcluster"
    command.write_text(
        f'#!/bin/sh\nexec {shlex.join(map(str, [python, STAND_INS / "real-pcluster"]))} "$@"\n'
    )
    command.chmod(0o755)
    return Pcluster(lab.cluster("parallelcluster", pcluster=str(command)).provision)


def _register_ami(aws, tags):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.ec2.models import ec2_backends

    ec2 = aws.client("ec2")
    ami = ec2.register_image(Name="nodes", Architecture="x86_64", RootDeviceName="/dev/sda1")["ImageId"]
    ec2_backends[DEFAULT_ACCOUNT_ID][REGION].amis[ami].architecture = "x86_64"
    ec2.create_tags(Resources=[ami], Tags=[{"Key": key, "Value": value} for key, value in tags.items()])
    return ami


@pytest.mark.thorough
def test_the_real_pcluster_accepts_our_configs_and_we_read_its_answers(aws, lab, real_pcluster):
    ami = _register_ami(
        aws, {"parallelcluster:version": "3.16.1", "parallelcluster:build_status": "available"}
    )
    assert real_pcluster.describe("describe-cluster", "--cluster-name", "absent") is None
    assert real_pcluster.describe("describe-image", "--image-id", "absent") is None
    cluster = lab.cluster("parallelcluster", ami=ami, capacity_reservation=RESERVATION, idle_teardown="1h")
    provision(cluster, lab.report, dry=False)
    config = yaml.safe_load((lab / "cluster.yaml").read_text())
    off = ["--suppress-validators", *BEYOND_MOTO]
    dry = ["--rollback-on-failure", "false", "--dryrun", "true"]
    create = ["create-cluster", "--cluster-name", "dry", *off, *dry, "--cluster-configuration"]

    with pytest.raises(Mistake, match="Request would have succeeded"):
        real_pcluster.submit(*create, config=config)

    config["Scheduling"]["SlurmQueues"][0]["ComputeResources"][0]["Eta"] = {}
    with pytest.raises(Mistake, match=r"Eta.*Unknown field"):
        real_pcluster.submit(*create, config=config)

    building = lab.cluster("parallelcluster", parent_ami=ami).provision
    foundation = Prerequisites(building.provisioner(lab.login).account, False).ensure(lab.report, {})
    build = ["build-image", "--image-id", image_id(building), *dry, "--image-configuration"]
    with pytest.raises(Mistake, match="Request would have succeeded"):
        real_pcluster.submit(*build, config=image_config(building, foundation))


def test_a_cluster_and_its_ami_are_made_once_and_removed(aws, lab):
    queue = {"Name": "gpu", "ComputeResources": [{"Name": "node", "DisableSimultaneousMultithreading": True}]}
    settings = {
        "parent_ami": "ami-0aaaaaaaaaaaaaaaa",
        "rollback": False,
        "overrides": {"Scheduling": {"SlurmQueues": [queue]}},
    }
    cluster = lab.cluster("parallelcluster", **settings)

    reached = provision(cluster, lab.report, dry=False)

    assert (reached.ssh.host, reached.ssh.user, reached.partition) == ("127.0.0.1", "ubuntu", "gpu")
    assert "pcluster warns: SomeValidator: Mind the gap." in lab.report.notes
    config = yaml.safe_load((lab / "cluster.yaml").read_text())
    [queue] = config["Scheduling"]["SlurmQueues"]
    assert config["Image"]["CustomAmi"] == "ami-0123456789abcdef0"
    assert queue["ComputeResources"][0]["Efa"] == queue["Networking"]["PlacementGroup"] == {"Enabled": True}
    assert queue["ComputeResources"][0]["DisableSimultaneousMultithreading"]
    assert config["HeadNode"]["Networking"]["SubnetId"] not in queue["Networking"]["SubnetIds"]

    made = aws.contents()
    assert provision(cluster, lab.report, dry=False) == reached == locate(cluster)
    with pytest.raises(Mistake, match="nodes is 2, and the cluster file asks for 4"):
        provision(lab.cluster("parallelcluster", nodes=4, **settings), lab.report, dry=False)
    assert aws.contents() == made
    [creation], [_] = lab.calls("pcluster create-cluster"), lab.calls("pcluster build-image")
    assert "--rollback-on-failure false" in creation

    tags = {
        "parallelcluster:image_id": image_id(cluster.provision),
        "pretrain-flows:cluster": "parallelcluster/unit",
    }
    ami = _register_ami(aws, tags)
    teardown(cluster, lab.report, delete_storage=False)
    assert aws.contents() == {"stacks": 2, "vpcs": 1, "subnets": 2, "buckets": 1, "file systems": 1}
    assert ami in inventory(cluster, storage=True)[0]
    assert not lab.calls("pcluster delete-image")
    teardown(cluster, lab.report, delete_storage=True)
    assert aws.contents() == {}
    assert len(lab.calls("pcluster delete-image")) == 1


def test_failures_give_the_clouds_reason(aws, lab):
    with pytest.raises(Mistake, match=r"has no p99.48xlarge"):
        provision(lab.cluster("parallelcluster", instance_type="p99.48xlarge"), lab.report, dry=False)
    with pytest.raises(Mistake, match="is in us-east-1a, but the cluster would be in us-east-1b"):
        provision(
            lab.cluster("parallelcluster", zone="us-east-1b", capacity_reservation=RESERVATION),
            lab.report,
            False,
        )
    assert aws.contents() == {}

    own = aws.own_prerequisites()
    build = {"imageBuildStatus": "BUILD_FAILED", "imagebuilderImageStatusReason": "The kernel is too new."}
    (lab / "describe-image.json").write_text(json.dumps(build))
    with pytest.raises(Mistake, match="BUILD_FAILED: The kernel is too new"):
        provision(lab.cluster("parallelcluster", **own, parent_ami="ami-1"), lab.report, dry=False)

    failure = {"failureCode": "StaticNodeBootstrapFailure", "failureReason": "InsufficientInstanceCapacity"}
    (lab / "describe-cluster.json").write_text(
        json.dumps({"clusterStatus": "CREATE_FAILED", "failures": [failure]})
    )
    with pytest.raises(Mistake, match=r"(?s)InsufficientInstanceCapacity.*2 x p5.48xlarge.*paid by the hour"):
        provision(lab.cluster("parallelcluster", **own), lab.report, dry=False)


def test_a_head_node_that_anyone_could_reach_is_refused_before_anything_is_made(lab, aws):
    before = aws.contents()
    with pytest.raises(Mistake, match="ssh_from isn't set"):
        provision(lab.cluster("parallelcluster", ssh_from=""), lab.report, dry=False)
    assert aws.contents() == before
