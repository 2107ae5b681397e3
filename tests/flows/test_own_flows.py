"""Flows of a user's own, against a real Prefect server."""

import json
import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from blocks.mock.settings import MockSettings
from tests import prefect_api
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.conftest import wait_for
from tests.train.samples import small_training

pytestmark = pytest.mark.slow
PROJECT = Path(__file__).parents[2]
PROBE = """import os, shutil, sys
shutil.copy(sys.argv[1] + "/config.json", os.environ["PF_OUTPUT"])
"""
MAIN = """
import json, sys
state = study(sys.argv[1], return_state=True)
print(json.dumps([str(state.state_details.flow_run_id), *state.result()]))
"""


class Seen:
    """What the server holds of one flow run."""

    def __init__(self, api, flow_run_id):
        self.api, self.id = api, str(flow_run_id)

    def post(self, path, body):
        return prefect_api.request("POST", f"{self.api}/{path}", json=body).json()

    def tasks(self, count):
        """By name, once this many have ended."""

        def ended():
            found = self.post("task_runs/filter", {"flow_runs": {"id": {"any_": [self.id]}}})
            found = {task["name"]: task for task in found if task["end_time"]}
            return len(found) >= count and found

        return wait_for(ended)

    def states(self, task):
        states = prefect_api.request(
            "GET", f"{self.api}/task_run_states/", params={"task_run_id": task["id"]}
        ).json()
        return sorted(states, key=lambda state: state["timestamp"])

    def events(self, name):
        selection = {"event": {"name": [name]}, "related": {"id": [f"prefect.flow-run.{self.id}"]}}
        return wait_for(lambda: self.post("events/filter", {"filter": selection})["events"], what=name)

    def logs(self):
        def whole():
            logs = self.post("logs/filter", {"logs": {"flow_run_id": {"any_": [self.id]}}})
            last = [log for log in logs if not log["task_run_id"] and "Finished in state" in log["message"]]
            return last and "\n".join(log["message"] for log in logs)

        return wait_for(whole)


@pytest.fixture
def pf(prefect_server, tmp_path, monkeypatch):
    import pretrain_flows

    monkeypatch.chdir(tmp_path)
    return pretrain_flows


@pytest.fixture
def as_flow(prefect_server):
    def call(body):
        from prefect import flow

        state = flow(body, name="own")(return_state=True)
        return state, Seen(prefect_server, state.state_details.flow_run_id)

    return call


def edges(tasks):
    names = {task["id"]: name.split()[0] for name, task in tasks.items()}
    return {
        (names[source["id"]], names[task["id"]])
        for task in tasks.values()
        for sources in task["task_inputs"].values()
        for source in sources
    }


def overlap(*tasks):
    starts, ends = (
        [datetime.fromisoformat(task[key]) for task in tasks] for key in ("start_time", "end_time")
    )
    return max(starts) < min(ends)


@pytest.mark.parametrize(
    "kind", ["mock", pytest.param("slurm", marks=[pytest.mark.slurm, pytest.mark.thorough])]
)
def test_the_manuals_flow_has_edges_and_its_submitted_tasks_overlap(
    kind, request, prefect_server, preloaded_python, tmp_path
):
    example = re.search(r"```python\n(.*?)```", (PROJECT / "docs/own-flows.md").read_text(), re.DOTALL)[1]
    (tmp_path / "study.py").write_text(example + MAIN)
    (tmp_path / "probe.py").write_text(PROBE)
    if kind == "slurm":
        request.getfixturevalue("slurm").cluster_file(tmp_path / "cluster.yaml", python=preloaded_python)
    else:
        (tmp_path / "cluster.yaml").write_text(json.dumps({"kind": "mock", "python": preloaded_python}))
    argv = [sys.executable, "study.py", "cluster.yaml"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    flow_run, loss, folder = json.loads(done.stdout)
    assert 0 < loss < 7.5
    assert json.loads(Path(folder, "config.json").read_text())["vocab_size"] == 2048

    seen = Seen(prefect_server, flow_run)
    tasks = seen.tasks(6)
    chain = {("download", "tokenize"), ("tokenize", "train"), ("train", "convert"), ("convert", "evaluate")}
    assert edges(tasks) == chain | {("convert", "probe")}
    assert overlap(tasks["evaluate a"], tasks["probe a"])
    assets = wait_for(
        lambda: len(found := seen.events("prefect.asset.materialization.succeeded")) >= 4 and found
    )
    names = {event["resource"]["prefect.resource.name"] for event in assets}
    assert names >= {"tokenize a", "train a", "convert a", "probe a"}


def test_each_retry_waits_in_prefect_with_the_ledgers_count(pf, as_flow, tmp_path):
    def body():
        with pf.open_run("mock", {"retries": 1}) as run:
            pf.job.with_options(tags=["mine"])(run, "flaky", ["sh", "-c", "exit 75"])

    state, seen = as_flow(body)
    assert isinstance(state.result(raise_on_failure=False), pf.GaveUp)
    [task] = seen.tasks(1).values()
    states = wait_for(lambda: len(found := seen.states(task)) == 5 and found)
    assert [state["name"] for state in states] == [
        "Pending",
        "Running",
        "AwaitingRetry",
        "Retrying",
        "Failed",
    ]
    assert "1 of 1" in states[2]["message"]
    assert (task["run_count"], task["tags"]) == (2, ["mine"])


def test_a_users_error_is_one_message(pf, as_flow):
    def body():
        with pf.open_run("mock") as run:
            pf.job(run, "broken", ["sh", "-c", "exit 3"])

    state, seen = as_flow(body)
    assert isinstance(state.result(raise_on_failure=False), pf.Mistake)
    assert "Traceback" not in seen.logs()
    assert seen.logs().count("failed with exit code 3") == 1


def test_a_failure_that_nothing_waited_for_fails_the_flow(pf, as_flow):
    def body():
        with pf.open_run("mock") as run:
            pf.job.submit(run, "broken", ["false"])

    assert isinstance(as_flow(body)[0].result(raise_on_failure=False), pf.Mistake)


def test_two_runs_are_open_at_once_on_one_connection(pf, as_flow, monkeypatch, tmp_path):
    connect, connections = MockSettings.connect, []
    monkeypatch.setattr(MockSettings, "connect", lambda self: connections.append(self) or connect(self))
    meet = ["sh", "-c", 'touch "$0/$1"; until [ -e "$0/$2" ]; do sleep 0.05; done', str(tmp_path)]

    def body():
        with pf.open_run("mock", {"name": "a"}) as a, pf.open_run("mock", {"name": "b"}) as b:
            futures = [
                pf.job.submit(a, "meet", [*meet, "a", "b"]),
                pf.job.submit(b, "meet", [*meet, "b", "a"]),
            ]
            return [future.result().folder for future in futures]

    folders = as_flow(body)[0].result()
    assert [Path(folder).relative_to(tmp_path).parts[1] for folder in folders] == ["a", "b"]
    assert len(connections) == 1


@pytest.mark.usefixtures("stand_in_trainer")
def test_automations_can_trigger_on_what_happens_to_a_run(pf, as_flow, preloaded_python, tmp_path):
    cluster = pf.MockCluster(
        nodes=3, python=preloaded_python, faults=[{"node": "node-00", "kind": "gpu_memory"}]
    )
    settings = {"data": {"source": "synthetic"}, "train": small_training(nodes=1, checkpoint_every=2)}

    def body():
        with pf.open_run(cluster, {"name": "Eventful", **settings}) as run:
            Path(run.dir, "script.json").write_text('[[3, "preempted", [0.01]]]')
            pf.train(run, pf.tokenize(run, pf.download(run)), pf.validate.submit(run))

    state, seen = as_flow(body)
    state.result()

    def payloads(name):
        events = seen.events(f"pretrain-flows.{name}")
        assert {event["resource"]["prefect.resource.id"] for event in events} == {
            "pretrain-flows.run.eventful"
        }
        return [event["payload"] for event in events]

    assert wait_for(lambda: sorted(each["step"] for each in payloads("checkpoint.saved")) == [2, 4, 6])
    assert [list(each["nodes"]) for each in payloads("validation.found-fault")] == [["node-00"]]
    assert [each["node"] for each in payloads("node.excluded")] == ["node-00"]
    assert [(each["cause"], each["step"]) for each in payloads("training.restarted")] == [("preempted", 2)]
    assert edges(seen.tasks(4)) == {("download", "tokenize"), ("tokenize", "train"), ("validate", "train")}


def test_a_signed_address_is_not_among_the_flows_parameters(prefect_server, tmp_path):
    from flows.pretrain import pretrain

    settings = {"data": {"source": "https://me:hunter2@127.0.0.1:9/a.jsonl?sig=hunter2"}, "stages": "export"}
    state = pretrain({"kind": "mock", "workdir": str(tmp_path)}, settings, return_state=True)
    flow_run = prefect_api.request(
        "GET", f"{prefect_server}/flow_runs/{state.state_details.flow_run_id}"
    ).text
    assert "127.0.0.1:9/a.jsonl" in flow_run
    assert "hunter2" not in flow_run + Seen(prefect_server, state.state_details.flow_run_id).logs()


@pytest.mark.parametrize("name", ["tasks.py", "data.py", "flows.py", "jobs/__init__.py"])
def test_a_file_that_hides_a_package_of_ours_is_named(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    argv, env = [sys.executable, "-c", "import pretrain_flows"], os.environ | {"PYTHONPATH": str(PROJECT)}
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert f"{tmp_path / name} hides pretrain-flows' own package" in done.stderr


def test_a_flow_plans_a_run_and_tunes_it(pf, as_flow, preloaded_python):
    def body():
        planned = pf.plan("mock", {"data": {"source": "synthetic"}}, gpus=64, days=10)
        cluster = MockSettings(python=preloaded_python)
        with pf.open_run(cluster, {"data": {"source": "synthetic"}, "train": small_training()}) as run:
            return planned, pf.tune(run, pf.tokenize(run, pf.download(run)), trials=1)

    planned, tuning = as_flow(body)[0].result()
    assert planned["settings"]["budget"] == {"gpu_hours": 64 * 240}
    assert tuning.best == tuning.trials[0].settings
    assert tuning.mfu > 0
