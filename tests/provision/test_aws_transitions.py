"""What moto can't play: slow changes, failures, throttling and pages. Stubber checks their shapes."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from botocore.stub import ANY, Stubber

from blocks.provision.aws.account import Account
from blocks.provision.aws.lustre import Lustre
from blocks.provision.aws.prerequisites import Prerequisites
from blocks.provision.aws.stacks import Stack
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.validation import Health, NodeHealth
from tasks.provision.stage import replace_faulty

NOW = datetime(2026, 1, 1, tzinfo=UTC)
ARN = "arn:aws:sagemaker:us-east-1:123456789012:cluster/abcdef123456"
TAGS = [{"Key": "pretrain-flows:cluster", "Value": "hyperpod/unit"}]
FILE_SYSTEM = "fs-0123456789abcdef0"


@pytest.fixture(scope="module")
def clients():
    return {}


@pytest.fixture
def script(clients, monkeypatch):
    """Queues a service's replies, in order. A string is the code of an error."""
    stubbers, real = {}, Account.client

    def client(account, service):
        if service not in clients:
            clients[service] = real(account, service)
        if service not in stubbers:
            stubbers[service] = Stubber(clients[service])
            stubbers[service].activate()
        return clients[service]

    def add(account, service, *replies):
        account.client(service)
        for operation, reply, *expected in replies:
            if isinstance(reply, str):
                code, _, message = reply.partition(": ")
                stubbers[service].add_client_error(operation, code, message)
            else:
                stubbers[service].add_response(operation, reply, *expected)

    monkeypatch.setattr(Account, "client", client)
    yield add
    for stubber in stubbers.values():
        stubber.deactivate()
    for stubber in stubbers.values():
        stubber.assert_no_pending_responses()


@pytest.fixture
def hyperpod(lab, monkeypatch):
    monkeypatch.setattr(Prerequisites, "check", lambda _: "")
    monkeypatch.setattr(Prerequisites, "destroy", lambda *_: None)
    return lambda **settings: lab.cluster("hyperpod", login_type="", **settings).provision.provisioner(
        lab.login
    )


def cluster(status, current=0, **more):
    groups = [
        {
            "InstanceGroupName": "controller",
            "InstanceType": "ml.m5.4xlarge",
            "TargetCount": 1,
            "CurrentCount": 1,
        },
        {
            "InstanceGroupName": "workers",
            "InstanceType": "ml.p5.48xlarge",
            "TargetCount": 2,
            "CurrentCount": current,
        },
    ]
    return "describe_cluster", {"ClusterArn": ARN, "ClusterStatus": status, "InstanceGroups": groups, **more}


def ours(status):
    return cluster(status), ("list_tags", {"Tags": [], "NextToken": "more"}), ("list_tags", {"Tags": TAGS})


def node(number, status="Running", group="workers"):
    return {
        "InstanceGroupName": group,
        "InstanceId": f"i-{number:017d}",
        "InstanceType": "ml.p5.48xlarge",
        "LaunchTime": NOW,
        "InstanceStatus": {"Status": status, "Message": "No capacity."},
        "PrivateDnsHostname": f"ip-10-0-128-{number}.ec2.internal",
    }


def nodes(*summaries, **more):
    return "list_cluster_nodes", {"ClusterNodeSummaries": list(summaries), **more}


def test_a_slow_cluster_is_waited_for_through_throttling_and_pages(script, hyperpod, lab):
    provisioner = hyperpod()
    waiting = cluster("Creating"), ("describe_cluster", "ThrottlingException"), cluster("Creating", 1)
    pages = nodes(node(1), node(2), NextToken="more"), nodes(node(3, group="controller"))
    script(provisioner.account, "sagemaker", *ours("Creating"), *waiting, cluster("InService", 2), *pages)

    access = provisioner.create(lab.report)

    assert f"sagemaker-cluster:abcdef123456_controller-i-{3:017d}" in access.proxy_command
    assert access.new
    assert lab.report.states[::2] == [f"cluster unit: Creating, {count} of 3 nodes" for count in (1, 2)]


def test_a_wait_has_a_deadline(script, hyperpod, lab):
    provisioner = hyperpod(timeout=1e-9)
    script(provisioner.account, "sagemaker", *ours("Creating"), cluster("Creating"))
    with pytest.raises(Mistake, match=r"Gave up waiting for cluster unit.*1 of 3 nodes.*goes on waiting"):
        provisioner.create(lab.report)


def test_a_failed_cluster_gives_its_reason_and_the_lifecycle_log_that_failed(script, hyperpod, lab):
    provisioner = hyperpod()
    failed = cluster("Failed", FailureMessage="Lifecycle scripts did not run successfully.")
    script(provisioner.account, "sagemaker", *ours("Creating"), cluster("RollingBack"), failed)
    streams = [{"logStreamName": f"LifecycleConfig/{group}/i-1"} for group in ("controller", "workers")]
    where = {
        "logGroupName": "/aws/sagemaker/Clusters/unit/abcdef123456",
        "logStreamNamePrefix": ANY,
        "limit": ANY,
    }
    script(
        provisioner.account,
        "logs",
        ("describe_log_streams", {"logStreams": streams}, where),
        ("get_log_events", {"events": [{"message": "All is well"}]}),
        ("get_log_events", {"events": [{"message": "mount.lustre: mount /fsx failed"}]}),
    )
    with pytest.raises(
        Mistake, match=r"(?s)did not run successfully.*workers/i-1.*mount /fsx failed"
    ) as error:
        provisioner.create(lab.report)
    assert "All is well" not in str(error.value)


def test_a_teardown_outwaits_a_cluster_that_is_changing(script, hyperpod, lab):
    provisioner = hyperpod()
    refused = *ours("Creating"), ("delete_cluster", "ConflictException")
    accepted = *ours("Failed"), ("delete_cluster", {"ClusterArn": ARN})
    going = cluster("Failed"), cluster("Deleting"), ("describe_cluster", "ResourceNotFound")
    script(provisioner.account, "sagemaker", *ours("Creating"), *refused, *accepted, *going)
    provisioner.destroy(lab.report, storage=False)
    assert lab.report.states[-1] == "cluster unit to go: Deleting"


@pytest.mark.parametrize(
    ("reply", "kind", "said"),
    [
        ("ExpiredTokenException: The token has expired", Mistake, "credentials are missing or have expired"),
        ("ResourceLimitExceeded: The limit for ml.p5.48xlarge is 0", Mistake, "(?s)is 0.*Service Quotas"),
        ("ThrottlingException: Rate exceeded", TransientError, "Rate exceeded"),
    ],
)
def test_errors_have_kinds(script, hyperpod, lab, reply, kind, said):
    provisioner = hyperpod()
    script(provisioner.account, "sagemaker", ("describe_cluster", reply))
    with pytest.raises(kind, match=said):
        provisioner.create(lab.report)


def test_a_throttled_call_is_repeated(lab, monkeypatch):
    replies = [(400, {"__type": "ThrottlingException"}), (200, {"FileSystems": []})]

    class Throttling(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = replies.pop(0)
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Throttling) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        assert Lustre(Account(lab.cluster("hyperpod").provision)).ours() == []
        server.shutdown()
    assert not replies


def _stack(status):
    stack = {"StackName": "s", "StackId": "id", "CreationTime": NOW, "StackStatus": status, "Tags": TAGS}
    return "describe_stacks", {"Stacks": [stack]}


def _events(resource, reason, **more):
    event = {
        "StackId": "id",
        "EventId": "e",
        "StackName": "s",
        "Timestamp": NOW,
        "ResourceStatus": "CREATE_FAILED",
    }
    event |= {"LogicalResourceId": resource, "ResourceStatusReason": reason}
    return "describe_stack_events", {"StackEvents": [event], **more}


def test_a_failed_stack_names_its_first_cause_and_is_replaced_next_time(script, lab):
    account = Account(lab.cluster("hyperpod").provision)
    stack, absent = Stack(account, "gateway", "NAT"), ("describe_stacks", "ValidationError: s does not exist")
    failing = map(_stack, ["CREATE_IN_PROGRESS", "ROLLBACK_IN_PROGRESS", "ROLLBACK_COMPLETE"])
    events = (
        _events("NatGateway", "Resource creation cancelled", NextToken="more"),
        _events("Address", "Too many."),
    )
    script(account, "cloudformation", absent, ("create_stack", {}), *failing, *events)
    with pytest.raises(Mistake, match=r"ROLLBACK_COMPLETE:\n  Address: Too many.$"):
        stack.ensure(lab.report)

    clearing = *[_stack("ROLLBACK_COMPLETE")] * 2, ("delete_stack", {}), _stack("DELETE_IN_PROGRESS"), absent
    rival = (
        ("create_stack", "AlreadyExistsException"),
        _stack("CREATE_IN_PROGRESS"),
        _stack("CREATE_COMPLETE"),
    )
    script(account, "cloudformation", *clearing, *rival)
    assert stack.ensure(lab.report) == {}


def _system(state, **more):
    system = {"FileSystemId": FILE_SYSTEM, "Lifecycle": state, "DNSName": "fs.fsx.example.com", **more}
    return "describe_file_systems", {
        "FileSystems": [system | {"LustreConfiguration": {"MountName": "abcd1234"}}]
    }


def _links(*states, path="s3://corpus/pile", **more):
    links = [
        {"FileSystemPath": "/import", "DataRepositoryPath": path, "Lifecycle": state} for state in states
    ]
    return "describe_data_repository_associations", {"Associations": links, **more}


def test_a_file_system_and_its_import_are_waited_for_and_linked_once(script, lab):
    account = Account(lab.cluster("hyperpod", import_path="s3://corpus/pile/").provision)
    lustre, ready = Lustre(account), _system("AVAILABLE")
    linking = _links(), ("create_data_repository_association", {}), _links("CREATING"), _links("AVAILABLE")
    script(
        account,
        "fsx",
        _system("CREATING"),
        ready,
        *linking,
        ready,
        _links(NextToken="more"),
        *[_links("AVAILABLE")] * 2,
    )
    assert lustre.finish(FILE_SYSTEM, lab.report) == lustre.finish(FILE_SYSTEM, lab.report)

    failed = _system("FAILED", FailureDetails={"Message": "No room in the zone."})
    script(account, "fsx", ready, _links("AVAILABLE", path="s3://other"), failed)
    for said in ("import_path is s3://other", "FAILED: No room in the zone"):
        with pytest.raises(Mistake, match=said):
            lustre.finish(FILE_SYSTEM, lab.report)


def _repair(lab, action, faulty):
    verdicts = {f"ip-10-0-128-{number}": NodeHealth(verdict="faulty") for number in faulty}
    verdicts["ip-10-0-128-90"] = NodeHealth(verdict="misconfigured")
    cluster = lab.cluster("hyperpod", faulty_nodes=action)
    report = SimpleNamespace(of=lambda stage: lab.report)
    run = SimpleNamespace(cluster=cluster, report=report, nodes=SimpleNamespace(list=list))
    return replace_faulty(run, Health(nodes=verdicts))


def test_faulty_nodes_are_replaced_in_batches_and_waited_for(script, lab):
    old, new, spared = [node(n) for n in range(27)], [node(n) for n in range(30, 56)], node(90)
    ids = [each["InstanceId"] for each in old]
    refusal = {"NodeId": ids[26], "ErrorCode": "InstanceIdInUse", "Message": "It is being updated."}
    script(
        Account(lab.cluster("hyperpod").provision),
        "sagemaker",
        nodes(*old, spared),
        (
            "batch_replace_cluster_nodes",
            {"Successful": ids[:25]},
            {"ClusterName": "unit", "NodeIds": ids[:25]},
        ),
        ("batch_replace_cluster_nodes", {"Successful": ids[25:26], "Failed": [refusal]}),
        nodes(*old, spared),
        nodes(*new[1:], node(30, "Pending"), old[26], spared),
        nodes(*new, old[26], spared),
    )
    assert _repair(lab, "replace", range(27))
    assert lab.report.states == [f"the faulty nodes: {count} of 26 are back" for count in (0, 25)]
    assert "HyperPod won't replace ip-10-0-128-26: It is being updated." in lab.report.notes


def test_a_reboot_is_seen_through_and_a_failed_repair_doesnt_stop_the_run(script, lab):
    account = Account(lab.cluster("hyperpod").provision)
    asked = nodes(node(1)), ("batch_reboot_cluster_nodes", {"Successful": [node(1)["InstanceId"]]})
    script(account, "sagemaker", *asked, nodes(node(1)), nodes(node(1, "Pending")), nodes(node(1)))
    assert _repair(lab, "reboot", [1])

    script(account, "sagemaker", *asked, nodes(node(1, "Failure")))
    assert not _repair(lab, "reboot", [1])
    assert lab.report.notes[-1].endswith("didn't come back: No capacity.")

    assert not _repair(lab, "leave", [1])
    assert not _repair(lab, "replace", [])
