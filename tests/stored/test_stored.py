"""What a release stored opens whole in every later one."""

import json
import shutil
import tarfile

import pytest

from blocks.kinds import load_cluster
from blocks.parsing import parse_settings
from blocks.yaml_file import read_yaml
from flows.pipeline import run_pipeline
from jobs.contract.errors import Mistake
from tasks.reporting.state import RunState
from tasks.runs.status import current_state
from tasks.settings import RunSettings
from tests.stored.archive import HERE, in_place


@pytest.fixture(params=["format-1", "format-2"])
def stored(request):
    with in_place() as folder, tarfile.open(HERE / f"{request.param}.tar.xz") as archive:
        # As `filter="data"`, which Debian 12's Python lacks.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
        yield folder


def opened(folder):
    return parse_settings(RunSettings, read_yaml(folder / "run.yaml")), load_cluster("cluster.yaml", folder)


def test_a_finished_run_is_still_finished(stored):
    settings, cluster = opened(stored)
    before = current_state(cluster.connect(), f"{cluster.workdir}/stored")
    after = run_pipeline(settings, cluster)
    assert before.status == after.status == "done"
    for name in ("tokenize", "train", "convert", "evaluate", "export"):
        assert after.stages[name].status == "cached"
        assert after.stages[name].outputs.items() >= before.stages[name].outputs.items()
    assert "node-03" in (stored / "runs/stored/report.html").read_text()


@pytest.mark.slow
@pytest.mark.xdist_group("train")
def test_its_checkpoint_trains_on(stored, preloaded_python):
    settings, cluster = opened(stored)
    cluster.python = preloaded_python
    settings.stages, settings.train.max_steps = ["train"], 22
    assert run_pipeline(settings, cluster).stages["train"].outputs["steps"] == 22
    [log] = stored.glob("runs/stored/train/ledger/0002-*/0.0.log")
    assert '"kind": "resumed", "step": 20' in log.read_text()


@pytest.mark.slow
@pytest.mark.xdist_group("train")
def test_a_moved_copy_trains_on_with_the_data_that_it_has(stored, preloaded_python, tmp_path):
    settings, cluster = opened(stored)
    cluster.python, cluster.workdir = preloaded_python, str(shutil.move(stored / "runs", tmp_path / "moved"))
    settings.stages, settings.train.max_steps = ["download", "extract", "tokenize", "train", "convert"], 22
    stages = run_pipeline(settings, cluster).stages
    assert (stages["tokenize"].status, stages["convert"].outputs["step"]) == ("cached", 22)
    [log] = tmp_path.glob("moved/stored/train/ledger/0002-*/0.0.log")
    assert '"kind": "resumed", "step": 20' in log.read_text()
    assert not (stored / "runs").exists()


@pytest.mark.slow
@pytest.mark.xdist_group("train")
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
