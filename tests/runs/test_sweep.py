import json
import re
import subprocess
import sys

import pytest

from jobs.contract.errors import Cancelled, Mistake
from tasks.runs.grid import members_of
from tasks.settings import RunSettings
from tests import prefect_api
from tests.conftest import wait_for
from tests.runs.study import TRAINING

TRAIN = ("stages=download,extract,tokenize,train", "train.max_steps=10")
NAMES = ["gpt-lr-0.0003", "gpt-lr-0.001", "gpt-lr-0.003"]


@pytest.mark.slow
def test_a_sweep_that_is_killed_tokenizes_once_and_runs_no_job_twice(study, prefect_server, cli, command):
    (study.folder / "run.yaml").write_text(json.dumps(study.keys(*TRAIN) | {"cluster": "cluster.yaml"}))
    words = ["sweep", "run.yaml", "--vary", "train.optimizer.lr=3e-4,1e-3,3e-3", "--json"]
    study.hold(TRAINING)
    with subprocess.Popen([sys.executable, "-m", "flows.cli", *words], cwd=study.folder) as flow:
        try:
            wait_for(lambda: len(study.starts(TRAINING)) == 2, 300, "two runs that train")
            assert not (study.workdir / NAMES[2]).exists()
        finally:
            flow.kill()
    study.hold()
    done = cli(*words)
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [(run["name"], run["status"]) for run in runs] == [(name, "done") for name in NAMES]
    assert [run["settings"] for run in runs] == [{"train.optimizer.lr": lr} for lr in (3e-4, 1e-3, 3e-3)]
    assert runs[0]["final_loss"] > runs[1]["final_loss"] > runs[2]["final_loss"]
    assert len(study.starts(TRAINING)) == 3
    assert len(study.starts("jobs.data")) == len({line.split()[0] for line in study.starts("jobs.data")}) == 2
    assert [run["name"] for run in command("compare", "gpt-sweep", "--json")["runs"]] == NAMES

    report = (study.workdir / "gpt-sweep/report.html").read_text()
    assert f"{NAMES[2]}, with a validation loss of" in report
    assert int(re.search(r", in (\d+) jobs<", report)[1]) >= 5

    # Another test's nightly runs may be scheduled, and would sort first.
    latest = {"flow_runs": {"start_time": {"is_null_": False}}, "sort": "START_TIME_DESC", "limit": 4}
    flows = prefect_api.request("POST", f"{prefect_server}/flow_runs/filter", json=latest).json()
    assert sorted(bool(each["parent_task_run_id"]) for each in flows) == [False, True, True, True]
    own = {
        "logs": {"flow_run_id": {"any_": [each["id"] for each in flows if not each["parent_task_run_id"]]}}
    }
    assert (
        f"{NAMES[2]}: train: done"
        in prefect_api.request("POST", f"{prefect_server}/logs/filter", json=own).text
    )
    assert (
        study.run(*TRAIN, "sweep.vary={train.optimizer.lr: [3e-4, 1e-3]}").stages["train"].status == "cached"
    )


@pytest.mark.slow
def test_one_runs_failure_leaves_the_others(study, stand_in_trainer):
    (study.workdir / "gpt-seed-1").mkdir(parents=True)
    (study.workdir / "gpt-seed-1/script.json").write_text(json.dumps([[0, "network", [0.01]]] * 3))
    with pytest.raises(Mistake, match=r"1 of the sweep's 2 runs didn't finish:\s+gpt-seed-1"):
        study.run(*TRAIN, "retries=0", "sweep={vary: {train.seed: [1, 2]}, at_once: 1}")
    assert study.steps("gpt-seed-2") == [10]


@pytest.mark.slow
def test_cancel_stops_all_its_runs_and_a_controller_carries_them_on(study, command, cli):
    study.hold(TRAINING)
    with study.running(*TRAIN, "sweep={vary: {train.seed: [1, 2]}, at_once: 1}") as ended:
        wait_for(lambda: study.starts(TRAINING), 300)
        command("cancel", "gpt-sweep")
        assert not study.cluster.connect().scheduler.live_jobs("pf-")
    assert (type(ended[0]), len(study.starts(TRAINING))) == (Cancelled, 1)

    started = cli("resume", "gpt-sweep", "--cluster=cluster.yaml", "--detach")
    assert started.returncode == 0, started.stderr
    wait_for(lambda: list(study.workdir.glob("gpt-sweep/controller/*/ended")), 300, "the controller's end")
    assert [run["status"] for run in command("status", "gpt-sweep", "--json")["runs"]] == ["done", "done"]


def grid(**vary):
    return members_of(RunSettings(name="gpt", sweep={"vary": vary}))


def test_a_runs_name_follows_from_its_own_values():
    assert [each.name for each in grid(**{"train.optimizer.lr": ["3e-4", 0.001]})] == NAMES[:2]
    names = [each.name for each in grid(**{"train.seed": [1, 2], "data.source": ["a/b", "a_b"]})]
    assert (len(set(names)), any("/" in name for name in names)) == (4, False)


@pytest.mark.parametrize(
    ("vary", "said"),
    [
        ({"train.optimizer.lr": ["3e-4", 0.0003]}, "given twice"),
        ({"train.sead": [1]}, "seed"),
        ({"train.seed": ["many"]}, "train.seed"),
    ],
)
def test_a_bad_grid_is_refused(vary, said):
    with pytest.raises(Mistake, match=said):
        grid(**vary)
