"""The main job as a user meets it: from an installed wheel, outside the checkout, with no Prefect server."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.pipeline, pytest.mark.xdist_group("pipeline")]
PROJECT = Path(__file__).parents[2]
WORK = ("download", "extract", "tokenize", "train", "convert", "evaluate", "export")


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("user"), tmp_path_factory.mktemp("site")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    # pip builds the wheel, and installs that.
    subprocess.run([sys.executable, "-m", "pip", *install, PROJECT], check=True)
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    env |= {"PYTHONPATH": str(site), "PREFECT_HOME": str(folder / "prefect"), "HF_HUB_OFFLINE": "1"}
    options = {"cwd": folder, "env": env, "capture_output": True, "text": True}
    where = subprocess.run([sys.executable, "-c", "import data; print(data.__file__)"], **options)
    assert where.stdout.startswith(str(site))
    done = subprocess.run([sys.executable, "-m", "flows.pretrain"], **options)
    return folder, done, shutil.copytree(folder / "runs", site / "runs", symlinks=True)


@pytest.fixture
def first_run(default_run):
    """Its folder, as the run left it, and its process."""
    folder, done, copy = default_run
    shutil.rmtree(folder / "runs")
    shutil.copytree(copy, folder / "runs", symlinks=True)
    return folder, done


@pytest.fixture
def quick_mock(first_run, preloaded_python):
    """The option for the same cluster, with jobs that start sooner."""
    (first_run[0] / "quick.yaml").write_text(json.dumps({"kind": "mock", "python": preloaded_python}))
    return "--cluster=quick.yaml"


@pytest.fixture
def again(first_run, cli, prefect_server):
    def command(*args, code=0):
        done = cli(*args, "--json", cwd=first_run[0])
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    return command


def statuses(summary):
    return {name: summary["stages"][name]["status"] for name in WORK}


def test_the_default_run_ends_with_a_table_and_no_chatter(first_run):
    _, done = first_run
    assert done.returncode == 0, done.stderr
    for stage in ("validate", *WORK):
        assert re.search(rf"^{stage} +done ", done.stdout, re.MULTILINE)
    assert "simulated" in done.stdout
    assert all(
        re.match(r"(provision|validate|" + "|".join(WORK) + r"| ) +\S", line)
        for line in done.stderr.splitlines()
    )
    assert not re.search("traceback|warning", done.stderr, re.IGNORECASE)


def test_the_loss_falls_and_the_model_loads_with_none_of_our_code(again):
    stages = again("status")["stages"]
    train = stages["train"]["outputs"]
    assert train["first_loss"] - train["final_loss"] >= 2
    assert stages["evaluate"]["outputs"]["loss"] < train["first_loss"] - 1.5
    assert list(Path(stages["export"]["outputs"]["onnx"]).parent.rglob("*.onnx"))
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = stages["convert"]["outputs"]["model_dir"]
    ids = AutoTokenizer.from_pretrained(folder)("import os\n\ndef main(self):", return_tensors="pt").input_ids
    assert AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss < train["first_loss"]


def test_a_second_run_is_cached_and_repeats_its_outputs(again):
    before, second = again("status"), again("pretrain")
    assert statuses(second) == dict.fromkeys(WORK, "cached")
    assert second["stages"]["validate"]["status"] == "skipped"
    assert "Nothing new was done" in Path(second["report"]).read_text()
    assert not any(stage["jobs"] for stage in second["stages"].values())
    assert all(second["stages"][name]["outputs"] == before["stages"][name]["outputs"] for name in WORK)


def test_logs_and_the_report_can_be_read(first_run, cli):
    folder, _ = first_run
    assert re.search(r"\[step\] step=100 .*loss=", cli("logs", "--stage", "train", cwd=folder).stdout)
    assert cli("fetch", "--to", "copy", cwd=folder).returncode == 0
    report = (folder / "copy/report.html").read_text()
    assert all(part in report for part in ("Timeline", "node-07", "<polyline", "GPU-hours", "perplexity"))
    assert list((folder / "copy/tensorboard").rglob("events.out.tfevents.*"))


def test_the_gpus_are_shown_as_simulated_in_the_report_and_in_tensorboard(first_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = first_run[0] / "runs/sample"
    report = (run / "report.html").read_text()
    assert all(f"GPU {name} (simulated)" in report for name in ("use", "memory", "temperature", "power"))
    assert "gpu_simulated/use" in EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"]


def test_another_model_under_the_same_name_is_refused_and_loses_nothing(first_run, again):
    def files():
        return {
            path: path.stat().st_mtime_ns for path in (first_run[0] / "runs").rglob("*") if path.is_file()
        }

    before = files()
    assert "train.model.layers" in again("pretrain", "--set", "train.model.layers=3", code=1)["error"]
    assert files() == before


def test_an_export_setting_redoes_only_the_export(again, quick_mock):
    summary = again("pretrain", quick_mock, "--set", "export.formats=onnx,triton")
    assert statuses(summary) == dict.fromkeys(WORK, "cached") | {"export": "done"}


def test_more_steps_go_on_from_the_last_checkpoint(first_run, again, quick_mock, cli):
    summary = again("pretrain", quick_mock, "--stages", "validate,train", "--set", "train.max_steps=210")
    assert summary["stages"]["validate"]["status"] == "done"
    assert summary["stages"]["train"]["outputs"]["steps"] == 210
    steps = re.findall(r"\[step\] step=(\d+)", cli("logs", "--stage", "train", cwd=first_run[0]).stdout)
    assert steps[0] == "201"
