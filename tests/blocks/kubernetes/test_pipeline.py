"""The command line on a real cluster, under the shipped Role."""

import base64
import json
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from jobs.contract.events import parse_event
from tests.clusters.kubernetes.kubeflow import pytorchjob_crd, stand_in_operator
from tests.clusters.kubernetes.lab import until
from tests.conftest import free_port

pytestmark = [pytest.mark.kubernetes, pytest.mark.slow, pytest.mark.usefixtures("prefect_server")]

STEPS = 120
STAGES = ["download", "extract", "tokenize", "train", "convert", "evaluate", "export"]


class Flow:
    """`pretrain-flows pretrain --json` in the background."""

    def __init__(self, run_file):
        self._out, self._err = run_file.with_suffix(".out"), run_file.with_suffix(".err")
        command = [sys.executable, "-m", "flows.cli", "pretrain", run_file, "--json"]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(command, cwd=run_file.parent, stdout=out, stderr=err)

    def said(self):
        return self._err.read_text()

    def until(self, condition):
        def met():
            assert self.process.poll() is None, self.said()
            return condition()

        return until(met, 600)

    def result(self, code):
        assert self.process.wait() == code, self.said()
        return json.loads(self._out.read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start():
    with ExitStack() as stack:

        def started(run_file):
            flow = Flow(run_file)
            stack.callback(flow.kill)
            return flow

        yield started


def run_file(kubernetes, name, cluster=None, **keys):
    (kubernetes.folder / f"{name}.cluster.yaml").write_text(
        yaml.safe_dump(kubernetes.cluster(**cluster or {}))
    )
    path = kubernetes.folder / f"{name}.yaml"
    path.write_text(
        yaml.safe_dump({"name": name, "cluster": f"{name}.cluster.yaml", "stages": STAGES} | keys)
    )
    return path


def training_pods(kubernetes):
    return [pod for pod in kubernetes.get("pods") if "train" in pod["metadata"]["name"]]


def jobs_ever_made(kubernetes):
    made = kubernetes.get("events", "--field-selector=reason=SuccessfulCreate")
    return {event["involvedObject"]["uid"]: event["involvedObject"]["name"] for event in made}.values()


@pytest.mark.thorough
def test_the_pipeline_outlives_an_eviction_a_killed_flow_and_a_broken_connection(kubernetes, start, cli):
    run = run_file(kubernetes, "gpt", train={"nodes": 2, "max_steps": STEPS, "checkpoint_every": 10})
    port = free_port()
    kubernetes.write_kubeconfig(kubernetes.kubeconfig, port=port)
    with ExitStack() as cordon:
        with kubernetes.lab.relay(port):
            flow = start(run)
            flow.until(lambda: list(kubernetes.volume.glob("runs/gpt/checkpoints/step-*/checkpoint.json")))
            # With one node left, the second attempt waits for as long as this test needs.
            kubernetes.kubectl("cordon", "n1", "n2", "n3")
            cordon.callback(kubernetes.kubectl, "uncordon", "n1", "n2", "n3")
            first = training_pods(kubernetes)
            assert len({pod["spec"]["nodeName"] for pod in first}) == 2
            kubernetes.evict(first[1]["metadata"]["name"])
            flow.until(lambda: any(not pod["spec"].get("nodeName") for pod in training_pods(kubernetes)))
            flow.kill()

            status = json.loads(cli("status", run, "--json").stdout)
            assert status["status"] == status["stages"]["train"]["status"] == "running"
            flow = start(run)
            flow.until(lambda: re.search("tokenize +cached", flow.said()))
        flow.until(lambda: re.search("Can't reach|broke", flow.said()))

    with kubernetes.lab.relay(port):
        stages = flow.result(0)["stages"]
        train = stages["train"]
        assert (train["attempts"], train["outputs"]["steps"]) == (2, STEPS)
        assert train["outputs"]["final_loss"] < train["outputs"]["first_loss"] - 2
        assert [stages[name]["status"] for name in STAGES[3:]] == ["done"] * 4
        assert sorted(name for name in jobs_ever_made(kubernetes) if "train" in name) == sorted(train["jobs"])
        assert kubernetes.leftovers() == []
        assert str(STEPS) in cli("logs", run, "--stage", "train").stdout
    (log,) = kubernetes.volume.glob("runs/gpt/train/ledger/0002-*/0.0.log")
    events = list(filter(None, map(parse_event, log.read_text().splitlines())))
    (resumed,) = (event["step"] for event in events if event["kind"] == "resumed")
    assert 10 <= resumed < min(event["step"] for event in events if event["kind"] == "step")


@pytest.mark.thorough
def test_a_pytorchjob_trains_to_the_end(kubernetes, start):
    keys = {"stages": ["train"], "data": {"source": "synthetic"}, "train": {"nodes": 2, "max_steps": 10}}
    run = run_file(kubernetes, "kubeflow", {"train_as": "pytorchjob"}, **keys)
    with pytorchjob_crd(kubernetes.lab, "v1.9.4"), stand_in_operator(kubernetes):
        train = start(run).result(0)["stages"]["train"]
        assert (train["attempts"], train["outputs"]["steps"]) == (1, 10)
        assert train["jobs"][0].startswith("pt-")
        until(lambda: not kubernetes.leftovers() and not kubernetes.get("pytorchjobs"))


def test_cancel_stops_the_flow_and_leaves_nothing(kubernetes, start, cli):
    from prefect.blocks.system import Secret

    (kubernetes.folder / "token").write_text("hunter2")
    python = kubernetes.volume / "slow-python"
    python.write_text("#!/bin/sh\necho busy\nexec sleep 3600\n")
    python.chmod(0o755)
    secrets = {"TOKEN": f"file:{kubernetes.folder}/token"}
    Secret(value="nvapi-key").save(kubernetes.name)
    cluster = {"python": str(python), "ngc_key": f"block:{kubernetes.name}"}
    run = run_file(kubernetes, "slow", cluster, secrets=secrets)
    flow = start(run)
    flow.until(lambda: any("busy" in log.read_text() for log in kubernetes.volume.rglob("0.log")))
    stored = b"".join(
        base64.b64decode(v) for secret in kubernetes.get("secrets") for v in secret["data"].values()
    )
    assert b"nvapi-key" in stored

    assert "Cancelled job pf-" in cli("cancel", run).stdout
    assert flow.result(1)["status"] == "cancelled"
    assert kubernetes.leftovers() == []


def test_kubectl_accepts_a_dry_run(kubernetes, cli):
    run = run_file(kubernetes, "dry", {"kubeconfig": "/nowhere", "gpus_per_node": 4})
    shown = cli("pretrain", run, "--dry-run")
    assert shown.returncode == 0, shown.stderr
    made = kubernetes.kubectl("apply", "--dry-run=server", "-f", "-", stdin=shown.stdout)
    assert all(stage in made for stage in (*STAGES, "service/")), made


def test_what_can_never_work_stops_the_flow_with_its_cause(kubernetes, start):
    kubernetes.kubectl("create", "serviceaccount", "powerless")
    kubernetes.write_kubeconfig(kubernetes.folder / "powerless", account="powerless")
    clusters = {
        "is forbidden": {"kubeconfig": "powerless"},
        "image can't be pulled": {"container": {"image": "lab.local/absent:1"}},
        "where it asks for 900Gi": {"memory": "900G"},
        "OOMKilled": {"memory": "16M"},
    }
    # Training with so little memory would be refused before any job.
    stages = {"OOMKilled": {"stages": ["download"]}}
    flows = {
        cause: start(
            run_file(
                kubernetes, f"run{n}", keys | {"workdir": f"{kubernetes.volume}/{n}"}, **stages.get(cause, {})
            )
        )
        for n, (cause, keys) in enumerate(clusters.items())
    }
    for cause, flow in flows.items():
        assert flow.result(1)["status"] == "failed"
        assert cause in flow.said()
        assert "Traceback" not in flow.said()

    assert kubernetes.leftovers() == []
