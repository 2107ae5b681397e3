"""What a release stored opens whole in every later one."""

import json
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


@pytest.fixture(params=["format-1"])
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
@pytest.mark.xdist_group("training")
def test_its_checkpoint_trains_on(stored, preloaded_python):
    settings, cluster = opened(stored)
    cluster.python = preloaded_python
    settings.stages, settings.train.max_steps = ["train"], 22
    assert run_pipeline(settings, cluster).stages["train"].outputs["steps"] == 22
    [log] = stored.glob("runs/stored/train/ledger/0002-*/0.0.log")
    assert '"kind": "resumed", "step": 20' in log.read_text()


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
        RunState.decode(b'{"format": 2, "name": "a"}', "run.json")
