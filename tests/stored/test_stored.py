"""What a release stored opens whole in every later one."""

import html
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from blocks.kinds import load_cluster
from blocks.parsing import parse_settings
from blocks.yaml_file import read_yaml
from jobs.contract.errors import Mistake
from tasks.reporting.state import RunState
from tasks.settings import RunSettings
from tests.stored.archive import FURTHER, pretrain, reference_path, unpacked

# All archives are unpacked in the same folder, so one worker takes all of these tests.
pytestmark = pytest.mark.xdist_group("train")
# Another CPU's rounding moves a weight by less than 1e-6. Another batch, rate or moment moves some by 1e-4.
TOLERANCE = 1e-5
# By run file. A wsd run goes back to the checkpoint before its cooldown.
RESUMES_FROM = {"run": 20, "mixed": 8, "chat": 5, "fork": 11}


@pytest.fixture(params=["format-1", "format-2"])
def stored(request):
    with unpacked(request.param) as folder:
        yield folder


def submitted_jobs(workdir):
    return {path.relative_to(workdir) for path in workdir.glob("**/ledger/????.json")}


def require_cached(run, workdir):
    """Run the flow again, which must repeat the outputs that the release recorded.

    Its only jobs may be those that write the model anew, in the layout that transformers 4 reads too.
    """
    name = read_yaml(run)["name"]
    before = json.loads((workdir / name / "run.json").read_text())
    [weights] = (workdir / name).glob(
        f"convert/{Path(before['stages']['convert']['outputs']['model_dir']).parent.name}/model/*.safetensors"
    )
    after = pretrain(run.stem, workdir=str(workdir))
    assert before["status"] == after["status"] == "done"
    assert (
        Path(after["stages"]["convert"]["outputs"]["model_dir"], weights.name).read_bytes()
        == weights.read_bytes()
    )
    jobs = submitted_jobs(workdir)
    pretrain(run.stem, workdir=str(workdir))
    assert submitted_jobs(workdir) == jobs
    worked = {stage for stage, state in before["stages"].items() if state["status"] in ("done", "cached")}
    assert worked >= {"tokenize", "train", "convert"}
    # These three only get a job ready to start, so a finished run has no use for them.
    for stage in worked - {"provision", "validate", "init", "convert", "export"}:
        assert after["stages"][stage]["status"] == "cached"
        outputs = json.dumps(before["stages"][stage]["outputs"])
        outputs = json.loads(outputs.replace(str(run.parent / "runs"), str(workdir)))
        # CHANGELOG.md names the one output that is no longer given.
        outputs.pop("useful_share", None)
        # Earlier releases left the spares' start-up out of this one.
        if hours := outputs.get("spare_node_hours"):
            start_up = outputs["lost_seconds"]["start_up"] / 3600
            assert hours < after["stages"][stage]["outputs"]["spare_node_hours"] <= hours + start_up
            del outputs["spare_node_hours"]
        assert {key: after["stages"][stage]["outputs"][key] for key in outputs} == outputs


@pytest.fixture(params=["in place", "moved"])
def place(request, tmp_path):
    """Gives the workdir of an unpacked archive, which it first moves elsewhere for half of the tests."""
    if request.param == "moved":
        return lambda folder: Path(shutil.move(folder / "runs", tmp_path / "moved"))
    return lambda folder: folder / "runs"


@pytest.mark.slow
@pytest.mark.parametrize(("archive", "run"), FURTHER)
def test_a_run_is_cached_and_trains_further_to_the_weights_that_the_release_got(
    archive, run, place, preloaded_python, prefect_server
):
    with unpacked(archive) as folder:
        workdir = place(folder)
        require_cached(folder / f"{run}.yaml", workdir)
        if run == "run":
            assert "node-03" in (workdir / "stored/report.html").read_text()

        result = pretrain(run, FURTHER[archive, run], workdir=str(workdir), python=preloaded_python)
        stages = result["stages"]
        weights = load_file(Path(stages["convert"]["outputs"]["model_dir"], "model.safetensors"))
        [log] = Path(result["run_dir"]).glob("train/ledger/0002-*/0.0.log")
        assert f'"kind": "resumed", "step": {RESUMES_FROM[run]}}}' in log.read_text()
        assert (folder / "runs").exists() == (workdir == folder / "runs")

    with safe_open(reference_path(archive, run), "numpy") as reference:
        assert weights.keys() == set(reference.keys())
        for name, tensor in weights.items():
            np.testing.assert_allclose(
                tensor, reference.get_tensor(name), rtol=0, atol=TOLERANCE, err_msg=name
            )
        for key, value in json.loads(reference.metadata()["outputs"]).items():
            assert stages["train"]["outputs"][key] == pytest.approx(value, abs=TOLERANCE), key
    assert stages["tokenize"]["status"] == "cached"
    assert stages["convert"]["outputs"]["step"] == stages["train"]["outputs"]["steps"]


@pytest.mark.slow
def test_a_restart_in_place_is_still_accounted_for(place, cli, prefect_server, tmp_path):
    def command(*words):
        done = cli(*words, "--cluster=cluster.yaml")
        assert done.returncode == 0, done.stderr
        return done.stdout

    with unpacked("aa3dd7e") as folder:
        workdir = place(folder)
        (tmp_path / "cluster.yaml").write_text(json.dumps({"kind": "mock", "workdir": str(workdir)}))
        recorded = json.loads((workdir / "mixed/run.json").read_text())["stages"]["train"]["outputs"]
        status = json.loads(command("status", "mixed", "--json"))
        assert (status["state"], status["step"], status["replaced_nodes"]) == ("done", 12, ["node-01"])
        assert status["stages"]["train"]["outputs"]["interruptions"] == recorded["interruptions"]
        assert [row["cause"] for row in recorded["interruptions"]] == ["node_failed"]
        assert status["lost_seconds"] == recorded["lost_seconds"]
        assert status["lost_seconds"]["restart"] > 0
        assert "node_failed" in command("status", "mixed")

        # The report is written anew, so what it says has been read from the release's records.
        (report := Path(status["report"])).unlink()
        assert report == workdir / "mixed/report.html"
        command("pretrain", folder / "mixed.yaml")
        assert "node-01 doesn't answer." in html.unescape(report.read_text())


@pytest.mark.slow
def test_it_is_listed_evaluated_fetched_and_cleaned_by_name(stored, preloaded_python, cli, tmp_path):
    shutil.move(stored / "runs", tmp_path / "runs")
    (tmp_path / "cluster.yaml").write_text(json.dumps({"kind": "mock", "python": preloaded_python}))

    def command(*words):
        done = cli(*words, "--cluster=cluster.yaml")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout

    [row] = command("runs", "--json")["runs"]
    assert (row["name"], row["state"], row["step"]) == ("stored", "done", 20)
    command("clean", "--yes")
    command("fetch", "stored", "--model")
    assert "torch_dtype" in json.loads((tmp_path / "stored-model/config.json").read_text())
    stages = command("evaluate", "stored@20", "--json")["stages"]
    assert stages["convert"]["status"] == stages["evaluate"]["status"] == "cached"
    [compared] = command("compare", "stored", "--json")["runs"]
    assert compared["evaluation"]["loss"] == stages["evaluate"]["outputs"]["loss"]
    command("fetch", "stored", "--format", "onnx")
    assert list(tmp_path.glob("stored-onnx/*.onnx"))


@pytest.mark.slow
def test_its_files_and_blocks_load(stored):
    from prefect.blocks.core import Block

    import blocks.registered

    for path in stored.glob("*.run.yaml"):
        assert load_cluster(parse_settings(RunSettings, read_yaml(path)).cluster, stored).workdir
    for saved in json.loads((stored / "blocks.json").read_text()):
        block = Block(**saved)
        assert isinstance(block, blocks.registered.AnyCluster)
        assert block.workdir == saved["workdir"]


def test_a_record_from_a_later_release_is_refused_with_advice():
    with pytest.raises(Mistake, match="newer pretrain-flows"):
        RunState.decode(b'{"format": 3, "name": "a"}', "run.json")
