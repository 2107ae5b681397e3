import json
import shutil

import pytest

from flows.pipeline import run_pipeline
from tasks.settings import RunSettings
from tests.runs.study import TRAINING


@pytest.mark.slow
def test_a_copied_workdir_carries_on_and_leaves_the_original_alone(study, undisturbed):
    original, _ = undisturbed
    before = {path: path.stat().st_mtime for path in original.workdir.rglob("*")}
    study.copy(original)
    state = study.run()
    assert [state.stages[name].status for name in ("tokenize", "train", "convert")] == ["cached"] * 3
    assert state.stages["convert"].outputs["model_dir"].startswith(str(study.dir))
    assert study.run("train.max_steps=70").stages["convert"].outputs["step"] == 70
    assert (len(study.starts(TRAINING)), study.starts("jobs.data")) == (1, [])
    assert {path: path.stat().st_mtime for path in original.workdir.rglob("*")} == before


@pytest.mark.slow
def test_one_run_is_copied_under_another_name_without_its_data(study, undisturbed):
    shutil.copytree(undisturbed[0].dir, study.workdir / "other")
    assert study.run("name=other", "train.max_steps=70").stages["convert"].outputs["step"] == 70
    [log] = study.workdir.glob("other/train/ledger/0002-*/0*.log")
    assert '"kind": "resumed", "step": 60' in log.read_text()


@pytest.mark.slow
def test_records_hold_no_path_of_the_workdir(undisturbed):
    workdir = undisturbed[0].workdir
    records = [
        path
        for name in ("records/*.json", "ledger/*.json", "checkpoint.json")
        for path in workdir.rglob(name)
    ]
    assert len(records) > 10
    assert [path for path in records if str(workdir) in path.read_text()] == []


@pytest.mark.slow
@pytest.mark.parametrize("key", ["resume_from", "init_from"])
@pytest.mark.parametrize("hash_is_stored", [True, False])
def test_a_run_that_started_from_a_folder_goes_on_after_a_move(study, undisturbed, key, hash_is_stored):
    def run(steps):
        keys = study.keys("name=child", f"train.max_steps={steps}", "stages=tokenize,train")
        keys["train"][key] = f"{study.workdir}/gpt/checkpoints/step-00000060"
        if key == "init_from":
            del keys["train"]["model"], keys["data"]["tokenizer"], keys["data"]["vocab_size"]
            # Fine-tuning's own decay ends at 0, after which a run can't be extended.
            keys["train"]["optimizer"] = {"schedule": "constant"}
        return run_pipeline(RunSettings(**keys), study.cluster).stages["train"]

    study.copy(undisturbed[0])
    run(62)
    if not hash_is_stored:
        [path] = study.workdir.glob("child/train/ledger/*/identity.json")
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "hash"}))
    shutil.move(study.workdir, study.folder / "moved")
    study.use({"kind": "mock", "nodes": 4, "workdir": "moved"})
    assert run(62).status == "cached"
    assert run(64).outputs["steps"] == 64
