import json
import subprocess
import sys

import pytest
import yaml

from deployments.nightly import load_schedules, nightly_deployment
from jobs.contract.errors import Mistake, PretrainError
from tests import prefect_api
from tests.conftest import wait_for

# They share that group's Prefect server.
pytestmark = pytest.mark.xdist_group("flows")


def schedules_file(folder, *schedules):
    (folder / "schedules.yaml").write_text(yaml.safe_dump({"schedules": list(schedules)}))
    return folder / "schedules.yaml"


@pytest.mark.slow
def test_a_schedule_fires_by_itself_publishes_artifacts_and_alerts(prefect_server, webhook, tmp_path):
    url, received = webhook
    cluster = {"kind": "mock", "faults": [{"node": "node-03", "kind": "slow_link"}]}
    (tmp_path / "lab.yaml").write_text(yaml.safe_dump(cluster))
    often = {"cron": "* * * * * */5", "timezone": "Asia/Tokyo", "notify": "custom-webhook/ops"}
    file = schedules_file(
        tmp_path,
        {"cluster": "lab.yaml", "validation": {"heartbeat": f"{url}/beat"}, **often},
        {"cluster": "mock", "cron": "0 0 29 2 *"},
    )

    def ask(what, **filters):
        return prefect_api.request("POST", f"{prefect_server}/{what}/filter", json=filters).json()

    log = tmp_path / "serve.log"
    with log.open("w") as output:
        argv = [sys.executable, "-m", "flows.cli", "serve", file]
        serving = subprocess.Popen(argv, cwd=tmp_path, stdout=output, stderr=output)
    try:
        wait_for(lambda: received["/beat"] or serving.poll() is not None, 400, "the heartbeat")
    finally:
        serving.terminate()
        serving.wait(120)
    assert received["/beat"], log.read_text()

    [alert] = map(json.loads, received["/alert"][:1])
    assert alert["subject"].startswith("nightly-lab: 7 of 8 nodes healthy")
    assert "node-03 is faulty" in alert["body"]
    artifacts = {
        found["key"]: found for found in ask("artifacts", artifacts={"key": {"like_": "nightly-lab"}})
    }
    assert json.loads(artifacts["nightly-lab-nodes"]["data"])[0]["verdict"] == "faulty"
    assert artifacts["nightly-lab-bandwidth"]["type"] == "image"
    served = {found["name"]: found for found in ask("deployments")}
    assert served["nightly-lab"]["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"
    assert served["nightly-mock"]["global_concurrency_limit"]["limit"] == 1
    assert (tmp_path / "runs/nightly-lab/validate/0001/result.json").exists()


@pytest.mark.slow
def test_a_check_that_fails_alerts_once_and_sends_no_heartbeat(webhook, tmp_path):
    from blocks.registered import KubernetesCluster, MockCluster
    from flows.validate import validate

    url, received = webhook
    settings = {"notify": "custom-webhook/ops", "validation": {"heartbeat": f"{url}/beat", "nccl": False}}
    no_dcgm = MockCluster(workdir=str(tmp_path), nodes=1, faults=[{"node": "node-00", "kind": "dcgm_down"}])
    unreachable = KubernetesCluster(
        kubeconfig=str(tmp_path / "gone"),
        workdir="/shared/runs",
        container={"image": "any"},
        volumes=[{"claim": "shared", "mount": "/shared"}],
    )
    for cluster in (no_dcgm, unreachable):
        with pytest.raises(PretrainError):
            validate(cluster, settings)
    assert [json.loads(alert)["subject"] for alert in received["/alert"]] == ["validation: failed"] * 2
    assert not received["/beat"]


@pytest.mark.slow
def test_clusters_that_share_a_workdir_have_their_own_names_and_histories(prefect_server, tmp_path):
    from blocks.registered import MockCluster
    from flows.validate import validate

    faults = [{"node": "node-01", "kind": "gpu_memory"}]
    sick, well = (MockCluster(workdir=str(tmp_path), nodes=2, faults=each) for each in (faults, []))
    sick.save("sick", overwrite=True)
    well.save("well", overwrite=True)
    settings = {"validation": {"nccl": False}}
    state = validate(sick, settings, return_state=True)
    flow_run = prefect_api.request(
        "GET", f"{prefect_server}/flow_runs/{state.state_details.flow_run_id}"
    ).json()
    assert (flow_run["name"], flow_run["state_name"]) == ("validation-sick", "FoundFault")
    assert "faulty: node-01" in state.message
    assert state.result().changes[0].startswith("node-01 is faulty")
    assert validate(well, settings).changes == []
    again = validate(sick, settings)
    assert (again.status, again.changes) == ("fail", [])


@pytest.mark.slow
def test_a_saved_cluster_stays_a_reference_and_a_bad_schedule_is_refused(prefect_server, tmp_path):
    from blocks.registered import MockCluster
    from flows.validate import validate

    MockCluster(workdir=str(tmp_path), nodes=3).save("saved", overwrite=True)
    wrong = [
        {"cluster": "mock", "cron": "nightly"},
        {"name": "b", "cluster": "mock", "notify": "slack-webhook/no"},
    ]
    good, *bad = load_schedules(schedules_file(tmp_path, {"cluster": "mock-cluster/saved"}, *wrong))
    stored = prefect_api.request(
        "GET", f"{prefect_server}/deployments/{nightly_deployment(good).apply()}"
    ).json()
    MockCluster.delete("saved")
    with pytest.raises(Mistake, match='no block "mock-cluster/saved"'):
        validate.validate_parameters(stored["parameters"])
    MockCluster(workdir=str(tmp_path), nodes=5).save("saved")
    assert validate.validate_parameters(stored["parameters"])["cluster"].nodes == 5
    for schedule, words in zip(bad, ["not a cron line", "no block"], strict=True):
        with pytest.raises(Mistake, match=words):
            nightly_deployment(schedule)


@pytest.mark.parametrize(
    ("schedules", "words"),
    [
        ([{"cluster": "mock", "timezone": "Europe/Pariss"}], 'Did you mean "Europe/Paris"'),
        ([{"cluster": "mock", "corn": "0 2 * * *"}], 'Did you mean "cron"'),
        ([{"cluster": "mock"}, {"cluster": "mock"}], "2 of them are called"),
        ([{"cluster": "gone.yaml"}], "gone.yaml"),
        ([{"cluster": "mock", "name": "../up"}], "names a folder"),
        ([{"cluster": "mock", "validation": {"nodelist": "n[1-"}}], "can't read"),
    ],
)
def test_a_wrong_schedules_file_is_refused_without_prefect(tmp_path, schedules, words):
    with pytest.raises(Mistake, match=words):
        load_schedules(schedules_file(tmp_path, *schedules))
