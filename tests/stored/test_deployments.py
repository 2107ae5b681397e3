"""The deployments and blocks that the first release left on a Prefect server work with today's code."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests import prefect_api
from tests.conftest import free_port, wait_for

pytestmark = pytest.mark.slow
PROJECT = Path(__file__).parents[2]
OLD_DEPLOYMENTS = """
import json, tasks
from blocks.kinds import load_cluster
from blocks.registered import as_block
from deployments.catalog import on_demand
from deployments.nightly import Schedule, nightly_deployment
from tasks.settings import RunSettings
from tasks.validate.standalone import ValidationRun
assert "/release/" in tasks.__file__

def sent(model):
    return model.model_dump(mode="json")

# The form sends every field.
mock, cloud = (as_block(load_cluster(each)) for each in ("mock", "data/examples/hyperpod.cluster.yaml"))
run = RunSettings(name="old", train={"max_steps": 7})
forms = {
    "pretrain": {"cluster": sent(mock), "settings": sent(run)},
    "prepare-data": {"cluster": sent(mock), "data": sent(run.data)},
    "validate": {"cluster": sent(mock), "settings": sent(ValidationRun(name="old"))},
    "provision": {"cluster": sent(cloud)},
    "teardown": {"cluster": sent(cloud), "confirm": "a", "delete_storage": False, "even_if_busy": False},
}
found = [*on_demand(None), nightly_deployment(Schedule(cluster="mock"))]
print(json.dumps({d.name: [d.flow_name, d.entrypoint, forms.get(d.name, d.parameters)] for d in found}))
"""


def python(code, *arguments, cwd, **env):
    env = os.environ | {"PYTHONPATH": str(code)} | env
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_deployment_finds_its_flow_which_takes_what_its_form_sent(release):
    from prefect.flows import load_flow_from_entrypoint

    stored = json.loads(python(release, "-c", OLD_DEPLOYMENTS, cwd=release))
    taken = {}
    for name, (flow_name, entrypoint, parameters) in stored.items():
        flow = load_flow_from_entrypoint(entrypoint, use_placeholder_flow=False)
        assert flow.name == flow_name
        taken[name] = flow.validate_parameters(parameters)
        assert taken[name].keys() >= parameters.keys()
    assert len(taken) == 6
    assert (taken["pretrain"]["settings"].name, taken["pretrain"]["settings"].train.max_steps) == ("old", 7)
    assert taken["teardown"]["cluster"].provision.kind == "hyperpod"
    assert taken["nightly-mock"]["cluster"].kind == "mock"
    assert taken["nightly-mock"]["settings"].name == "nightly-mock"


@pytest.fixture
def own_server(tmp_path):
    """Not the one that tests share, where the old blocks and deployments would stand in for today's."""
    api = f"http://127.0.0.1:{(port := free_port())}/api"
    argv = [sys.executable, "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
    env = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_UI_ENABLED": "false"}

    def answers():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{api}/health").is_success

    with subprocess.Popen([*argv, f"--port={port}", "--no-access-log"], env=env) as server:
        try:
            wait_for(answers, 400, "the Prefect server")
            yield api
        finally:
            server.kill()


@pytest.mark.thorough
def test_a_worker_of_today_runs_them_with_the_blocks_that_were_saved(release, own_server, tmp_path):
    def post(path, body):
        return prefect_api.request("POST", f"{own_server}/{path}", json=body).json()

    def run(code, *arguments):
        return python(code, "-m", *arguments, cwd=tmp_path, PREFECT_API_URL=own_server)

    (tmp_path / "prod.yaml").write_text("kind: mock\nworkdir: prod\nnodes: 3\n")
    schedules = [{"cluster": each, "cron": "0 0 29 2 *"} for each in ("mock-cluster/prod", "mock")]
    (tmp_path / "schedules.yaml").write_text(json.dumps({"schedules": schedules}))
    post("work_pools/", {"name": "pool", "type": "process"})
    run(release, "flows.cli", "save-cluster", "prod.yaml")
    run(release, "flows.cli", "save-cluster", release / "data/examples/hyperpod.cluster.yaml", "cloud")
    run(release, "flows.cli", "serve", "schedules.yaml", "--work-pool", "pool")

    assert "pretrain" in run(PROJECT, "flows.cli", "provision", "--cluster=slurm-cluster/cloud", "--dry-run")
    deployments = {each["name"]: each["id"] for each in post("deployments/filter", {})}
    assert "sweep" not in deployments
    asked = {
        "nightly-prod": {},
        "nightly-mock": {},
        "pretrain": {"settings": {"name": "old", "stages": ["download", "tokenize"]}},
    }
    for name, parameters in asked.items():
        flow_run = post(f"deployments/{deployments[name]}/create_flow_run", {"parameters": parameters})
        run(PROJECT, "prefect", "worker", "start", "--pool", "pool", "--run-once")
        state = prefect_api.request("GET", f"{own_server}/flow_runs/{flow_run['id']}").json()["state"]
        assert state["type"] == "COMPLETED", (name, state["message"])
    [result] = tmp_path.glob("prod/*/validate/*/result.json")
    assert len(json.loads(result.read_text())["health"]["nodes"]) == 3
    assert list(tmp_path.glob("runs/data/**/*.idx"))
