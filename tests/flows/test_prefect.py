"""What a run looks like in a real Prefect server."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from blocks.kinds import load_cluster
from blocks.mock.settings import MockSettings
from jobs.contract.errors import Cancelled, Mistake
from tasks.reporting.views import LineChart, Table, Text
from tasks.runs.opening import open_run
from tasks.settings import RunSettings
from tests import prefect_api
from tests.conftest import wait_for
from tests.runtime.shell_work import FIRST_TRY, download, shell_work, starts

pytestmark = pytest.mark.slow


@pytest.fixture
def in_flow(prefect_server, tmp_path):
    """Calls `body(run)` in a flow. Returns its state, and a reader of what the server holds of it."""
    from prefect import flow

    def call(body, **settings):
        @flow(name="test")
        def with_run():
            with open_run(RunSettings(**settings), MockSettings(workdir=str(tmp_path / "runs"))) as run:
                body(run)

        state = with_run(return_state=True)
        selection = {"flow_runs": {"id": {"any_": [str(state.state_details.flow_run_id)]}}}

        def read(what, **more):
            query = {"logs": {"flow_run_id": selection["flow_runs"]["id"]}} if what == "logs" else selection
            return prefect_api.request("POST", f"{prefect_server}/{what}/filter", json=query | more).json()

        return state, read

    return call


def ended_task(read):
    tasks = wait_for(
        lambda: [task for task in read("task_runs") if task["state_type"] in ("COMPLETED", "FAILED")]
    )
    assert len(tasks) == 1
    return tasks[0]


def test_a_transient_failure_is_a_prefect_retry_and_job_logs_arrive_without_a_flood(in_flow):
    script = f"{FIRST_TRY} && exit 75\nseq -f 'line %g' 5000"
    state, read = in_flow(lambda run: download(run, shell_work(run, script)), name="{retried}")
    task = ended_task(read)
    assert state.is_completed()
    assert (task["name"], task["run_count"]) == ("download {retried}", 2)
    logs = wait_for(lambda: [log for log in read("logs") if log["message"].startswith("line ")])
    assert logs[0]["task_run_id"] == task["id"]
    assert not read("logs", offset=400)


def test_a_mistake_is_not_retried(in_flow):
    works = []

    def body(run):
        works.append(shell_work(run, "exit 2"))
        download(run, works[0])

    state, read = in_flow(body)
    assert isinstance(state.result(raise_on_failure=False), Mistake)
    assert ended_task(read)["run_count"] == 1
    assert starts(works[0]) == [0]


def test_views_become_artifacts(in_flow):
    def body(run):
        run.report.publish(Table(key="counts", title="Counts", rows=[{"shard": "00", "tokens": 5}]))
        run.report.publish(Text(key="words", title="Words", text="# not a heading"))
        for steps in range(1, 4):
            series = {f"up to {steps}": [(step, 1) for step in range(steps)]}
            run.report.publish(LineChart(key="loss", title="Loss", x_label="", y_label="", series=series))

    _, read = in_flow(body, name="Ünusual name!")
    artifacts = {artifact["key"]: artifact["data"] for artifact in read("artifacts")}
    assert json.loads(artifacts["nusual-name-counts"]) == [{"shard": "00", "tokens": 5}]
    assert artifacts["nusual-name-words"] == "    # not a heading\n"
    [chart] = [each["data"] for each in read("artifacts") if each["key"] == "nusual-name-loss"]
    assert b"up to 3" in base64.b64decode(chart.partition(",")[2])


def test_a_planted_secret_is_in_no_log_artifact_or_report(in_flow, tmp_path):
    from prefect.blocks.system import Secret

    Secret(value="hunter2-planted").save("planted", overwrite=True)

    def body(run):
        run.report.publish(Table(key="echo", title="Echo", rows=[{"said": "hunter2-planted"}]))
        download(run, shell_work(run, 'echo "refused $HF_TOKEN"; exit 1'))

    state, read = in_flow(body, secrets={"HF_TOKEN": "block:planted"})
    ended_task(read)
    wait_for(lambda: "refused [secret]" in json.dumps(read("logs")))
    assert "hunter2" not in json.dumps(
        [state.message, *map(read, ("logs", "artifacts", "task_runs", "flow_runs"))]
    )
    [report] = tmp_path.glob("runs/*/report.html")
    assert "refused [secret]" in report.read_text()
    assert "hunter2" not in report.read_text()


def test_a_saved_cluster_is_the_same_as_its_file(cli, prefect_server, tmp_path):
    (tmp_path / "lab.yaml").write_text(
        "kind: slurm\nworkdir: /fsx/a\nssh: {host: login}\nenv: {A: null}\ntime_limit: 1h"
    )
    assert "slurm-cluster/lab" in cli("save-cluster", "lab.yaml").stdout
    written, saved = load_cluster("lab.yaml", tmp_path), load_cluster("slurm-cluster/lab")
    assert {name: getattr(saved, name) for name in type(written).model_fields} == dict(written)
    with pytest.raises(Mistake, match="no block"):
        load_cluster("slurm-cluster/other")


def test_a_saved_block_with_a_typo_is_named_with_its_fix(prefect_server):
    from blocks.registered import MockCluster
    from flows.pretrain import pretrain

    saved = MockCluster().save("typo", overwrite=True)
    typo = {"data": {"faults": [{"kind": "slow_link", "node": "node-3"}]}}
    prefect_api.request("PATCH", f"{prefect_server}/block_documents/{saved}", json=typo)
    state = pretrain({"$ref": {"block_document_id": str(saved)}}, return_state=True)
    assert state.is_failed()
    assert re.search('mock-cluster/typo: faults: .* Did you mean "node-03"', state.message)
    with pytest.raises(Mistake, match='Did you mean "node-03"'):
        load_cluster("mock-cluster/typo")


def test_a_flow_that_is_cancelled_from_outside_says_so_and_raises(prefect_server):
    from flows.own_flow import own_flow

    @own_flow("stopped")
    def stopped():
        raise Cancelled("The run was cancelled.")

    assert stopped(return_state=True).is_cancelled()
    for call in (stopped, stopped.fn):
        with pytest.raises(Cancelled):
            call()


@pytest.mark.thorough
def test_a_work_pool_runs_a_deployment_that_holds_its_block_as_a_reference(cli, prefect_server, tmp_path):
    def post(path, body):
        return prefect_api.request("POST", f"{prefect_server}/{path}", json=body).json()

    post("work_pools/", {"name": "pool", "type": "process"})
    assert cli("serve", "--work-pool", "pool").returncode == 0
    deployment = prefect_api.request(
        "GET", f"{prefect_server}/deployments/name/prepare-data/prepare-data"
    ).json()
    assert list(deployment["parameters"]["cluster"]) == ["$ref"]
    flow_run = post(f"deployments/{deployment['id']}/create_flow_run", {})
    worker = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "pool", "--run-once"]
    done = subprocess.run(worker, cwd=tmp_path, capture_output=True, text=True)
    state = prefect_api.request("GET", f"{prefect_server}/flow_runs/{flow_run['id']}").json()["state"]
    assert state["type"] == "COMPLETED", done.stderr
    # An earlier test's `serve` may have saved this block, with its own folder.
    assert list(Path(load_cluster("mock-cluster/mock").workdir).glob("data/**/*.idx"))
