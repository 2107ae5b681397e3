"""What only Kubernetes does to a job, on a real cluster and under the shipped Role."""

import base64
import json
import sys
from pathlib import Path

import pytest
from pydantic import SecretStr

from blocks.job import Container, Resources, State
from jobs.contract.errors import Mistake
from tests.blocks.kubernetes.driver import FOR_EVER
from tests.clusters.kubernetes.images import BUSYBOX
from tests.clusters.kubernetes.lab import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.slow]

SAVES = "trap 'sleep 1; echo saved; exit 1' TERM; echo started; sleep 3600 & wait"
WHOLE_NODE = {"uses_gpus": True, "resources": Resources(gpus_per_node=8)}


def test_a_lost_pod_is_a_transient_failure_and_a_deleted_job_is_cancelled(kubernetes, drive):
    driver = drive(grace_period=60)
    evicted, deleted, removed = (driver.running(SAVES, nodes=2) for _ in range(3))
    array = driver.running(SAVES, elements=(3, 7))

    kubernetes.evict(driver.pods(evicted)[1])
    kubernetes.kubectl("delete", "pod", driver.pods(deleted)[0], driver.pods(array)[1], "--wait=false")
    kubernetes.kubectl("delete", "job", removed.id, "--wait=false")

    for job, state in ((evicted, State.PREEMPTED), (deleted, State.PREEMPTED), (removed, State.CANCELLED)):
        status = driver.ended(job)[0]
        assert status.state is state
        assert len(set(status.nodes)) == 2
        # It was live until both nodes had saved, and neither program was started again.
        assert list(driver.logs(job).values()) == ["started\nsaved\n"] * 2
        assert driver.exits(job) == {}
    until(lambda: driver.poll(array)[7].state is State.PREEMPTED)
    assert driver.poll(array)[3].state is State.RUNNING


def test_what_can_never_work_ends_with_its_cause(drive, impatient):
    driver = drive()
    hog = f"{sys.executable} -c 'bytearray(1 << 30)'"
    small = Resources(memory="64M")
    absent = "lab.local/absent:1"
    cases = [
        (State.OUT_OF_MEMORY, "OOMKilled", driver.start(hog, resources=small)),
        (
            State.OUT_OF_MEMORY,
            "OOMKilled",
            driver.start(f"[ $PF_NODE_RANK = 0 ] && sleep 3600; {hog}", resources=small, nodes=2),
        ),
    ]
    cannot_start = {
        "ErrImageNeverPull": {"container": Container(image=absent, pull_policy="Never")},
        "can't be pulled": {"container": Container(image=absent)},
        "8 nvidia.com/gpu where it asks for 9": {"uses_gpus": True, "resources": Resources(gpus_per_node=9)},
        "it needs 5 of the cluster's 4 nodes": {"nodes": 5},
        "without the label pool=none": {"resources": Resources(node_selector={"pool": "none"})},
        "not among the nodes": {"pinned": {0: ("n9",)}},
        "and 1 could hold": {"nodes": 2, "excluded": ("n1", "n2", "n3")},
    }
    cases += [(State.CANNOT_START, why, driver.start("true", **keys)) for why, keys in cannot_start.items()]
    driver.scheduler.poll([job for _, _, job in cases])

    for state, cause, job in cases:
        status = driver.ended(job)[0]
        assert (status.state, cause in status.reason) == (state, True), status
        assert state is State.OUT_OF_MEMORY or not driver.logs(job)


def test_a_job_waits_for_capacity_and_its_nodes_start_together(drive, monkeypatch):
    monkeypatch.setattr("blocks.kubernetes.waiting.PATIENCE_SECONDS", 0.0)
    driver = drive(devices={"vpc.amazonaws.com/efa": 4})
    blocker = driver.running(pinned={0: ("n1",)}, **WHOLE_NODE)
    job = driver.start("echo $PF_NODE", nodes=2, excluded=("n3", "n4"), **WHOLE_NODE)

    until(lambda: list(Path(job.folder, ".kubernetes").glob("*.claim")))
    until(lambda: "Insufficient" in driver.poll(job)[0].reason)
    assert driver.poll(job)[0].state is State.WAITING
    assert not driver.logs(job)

    driver.scheduler.cancel(blocker)
    assert driver.ended(job)[0].exit_code == 0
    assert sorted(driver.logs(job).values()) == ["n1\n", "n2\n"]


def test_a_quota_is_waited_for_unless_the_job_is_larger_than_it(kubernetes, drive, impatient):
    driver = drive()
    kubernetes.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=2")
    until(lambda: kubernetes.get("quota")[0].get("status"))
    asking = {count: {"uses_gpus": True, "resources": Resources(gpus_per_node=count)} for count in (2, 3)}
    driver.running(**asking[2])
    patient, hopeless = driver.start("true", **asking[2]), driver.start("true", **asking[3])

    until(lambda: "exceeded quota" in driver.poll(patient)[0].reason)
    assert "exceeded quota" in driver.ended(hopeless)[0].reason
    assert driver.poll(patient)[0].state is State.WAITING


def test_pinned_pairs_keep_their_rank_order_and_find_each_other(drive):
    driver = drive()
    reach = (
        'if [ $PF_NODE_RANK = 0 ]; then echo "$PF_NODE" | /busybox nc -l -p $PF_MASTER_PORT; '
        "else until /busybox nc $PF_MASTER_ADDR $PF_MASTER_PORT 2>/dev/null | grep .; do sleep .2; done; fi"
    )
    pairs = {0: ("n4", "n1"), 5: ("n2", "n3")}
    pinned = driver.start(reach, elements=(0, 5), pinned=pairs, container=Container(image=BUSYBOX))
    free = driver.start(reach, nodes=2)
    on_host_network = drive(host_network=True).start(reach, nodes=2)

    assert {element: status.nodes for element, status in driver.ended(pinned).items()} == pairs
    assert driver.logs(pinned) == {"0.0.log": "", "0.1.log": "n4\n", "5.0.log": "", "5.1.log": "n2\n"}
    named = driver.start(
        'peer=$(hostname | sed "s/.$/$((1 - PF_NODE_RANK))/").$(hostname -d); '
        "until getent hosts $peer; do sleep .5; done; "
        "touch seen$PF_NODE_RANK; until [ -e seen0 ] && [ -e seen1 ]; do sleep .2; done",
        nodes=2,
    )
    assert driver.ended(named)[0].exit_code == 0
    for job in (free, on_host_network):
        master = driver.ended(job)[0].nodes[0]
        assert driver.logs(job)["0.1.log"] == f"{master}\n"


def test_a_job_that_its_queue_takes_back_is_preempted(kubernetes, drive):
    driver = drive()
    job = driver.running(resources=Resources(queue="research"))
    assert kubernetes.get("jobs")[0]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    kubernetes.kubectl("patch", "job", job.id, "-p", '{"spec": {"suspend": true}}')
    assert driver.ended(job)[0].state is State.PREEMPTED


def test_objects_made_again_run_nothing_twice(kubernetes, drive):
    driver = drive()
    job = driver.start("echo ran")
    driver.ended(job)
    kubernetes.kubectl("delete", "job", job.id, "--cascade=foreground")
    assert driver.poll(job)[0].exit_code == 0

    kubernetes.apply(*json.loads(Path(job.folder, ".kubernetes/manifests.json").read_text()))
    kubernetes.kubectl("wait", "--for=condition=Failed", f"job/{job.id}", "--timeout=200s")
    assert driver.logs(job) == {"0.log": "ran\n"}
    assert driver.poll(job)[0].exit_code == 0


def test_secrets_travel_as_secrets_and_nothing_is_left(kubernetes, drive, monkeypatch):
    monkeypatch.setenv("NGC", "nvapi-key")
    driver = drive(ngc_key="env:NGC", env={"TEXT": "$(HOME) $$ 'a'"})
    options = {"name": "shared", "nodes": 2, "secrets": {"TOKEN": SecretStr("hunter2")}}
    script = f'echo "$TEXT"; echo $TOKEN | tr 2 3; grep -c "^tmpfs /dev/shm" /proc/mounts; {FOR_EVER}'
    rival, job = driver.submit(script, **options), driver.running(script, **options)
    driver.scheduler.cancel_namesakes(job)

    assert driver.logs(job)["0.0.log"] == "$(HOME) $$ 'a'\nhunter3\n1\nstarted\n"
    stored = {secret["metadata"]["name"]: secret["data"] for secret in kubernetes.get("secrets")}
    assert not [name for name in stored if rival.id in name]
    login = json.loads(base64.b64decode(stored[f"{job.id}-pull"][".dockerconfigjson"]))["auths"]["nvcr.io"]
    assert base64.b64decode(login["auth"]) == b"$oauthtoken:nvapi-key"
    shown = json.dumps(kubernetes.get("pods,jobs"))
    shown += "".join(path.read_text() for path in kubernetes.volume.rglob("*") if path.is_file())
    assert f'"name": "{job.id}-pull"' in shown
    assert "hunter2" not in shown
    assert "nvapi-key" not in shown

    driver.scheduler.cancel(job)
    assert driver.ended(job)[0].state is State.CANCELLED
    driver.scheduler.clean_up(job)
    driver.connection.close()
    assert kubernetes.leftovers() == []
    assert b"started" in drive().files.read(f"{job.folder}/0.1.log")


def test_what_the_server_refuses_is_refused_before_anything_is_made(kubernetes, drive):
    driver = drive()
    with pytest.raises(Mistake, match="nodeSelector"):
        driver.submit("true", resources=Resources(node_selector={"not a label": "x"}))
    forbid = '[{"op": "replace", "path": "/rules/0/verbs", "value": ["list"]}]'
    kubernetes.kubectl("patch", "role", "pretrain-flows", "--type=json", "-p", forbid)
    with pytest.raises(Mistake, match=r'cannot create resource "jobs"(.|\n)*role\.yaml'):
        driver.submit("true")
    assert kubernetes.leftovers() == []


def test_a_pod_on_a_silent_node_ends_as_a_lost_node(kubernetes, drive, monkeypatch):
    monkeypatch.setattr("blocks.kubernetes.objects._SILENCE_SECONDS", 0)
    driver = drive(grace_period=1, scheduler_name="by-hand")
    job = driver.start("true")
    pod = until(lambda: driver.pods(job))[0]
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod},
        "target": {"name": "unplugged"},
    }
    kubernetes.kubectl("create", "-f", "-", stdin=json.dumps(binding))
    kubernetes.kubectl("delete", "pod", pod, "--wait=false")

    status = driver.ended(job)[0]
    assert (status.state, status.nodes) == (State.NODE_FAILED, ("unplugged",))
    driver.scheduler.clean_up(job)
    until(lambda: not driver.pods(job))


def test_a_volume_that_nodes_dont_share_is_named(kubernetes, drive):
    # Each of the test cluster's nodes has a /var/lib of its own.
    volume = {"host_path": f"/var/lib/{kubernetes.name}", "mount": "/local"}
    driver = drive(volumes=[volume], workdir="/local/runs")
    status = driver.ended(driver.start("true", nodes=4))[0]
    assert (status.state, "Every node must see the same volume" in status.reason) == (
        State.CANNOT_START,
        True,
    )
