"""A later release adds a setting, an optimizer and a stage, and improves defaults. Stored runs go on."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel
from safetensors.numpy import load_file

from blocks.yaml_file import read_yaml
from jobs.contract.fingerprints import fingerprint, first_default
from tasks.lineage.past import as_begun
from tasks.recipes.files import load_recipe
from tasks.settings import RunSettings
from tests.stored.archive import reference_path, unpacked

pytestmark = pytest.mark.xdist_group("train")
ROOT = Path(__file__).parents[2]
IMPORT = "from typing import Annotated\nfrom jobs.contract.fingerprints import FirstDefault\n"
NEW_SETTING = {"    lr: float =": "    stride: float = identity(0.25, TORCH)\n    lr: float ="}
BETTER_SEED = {" seed: int": " seed: Annotated[int, FirstDefault(1234)]", " 1234, BUILT_IN": " 7, BUILT_IN"}
BETTER_SHARDS = {"shard_gb: float = Field(5,": "shard_gb: Annotated[float, FirstDefault(5)] = Field(2,"}
SHIPPED_RECIPES = {
    "finetune": "846b35b959f0",
    "gpt3/126m": "dccbbae5c67a",
    "gpt3/175b": "8d7fa0698dc3",
    "gpt3/20b": "247e59ace1c5",
    "gpt3/5b": "aa91a0206027",
    "gpt3/7b_improved": "0cdd666b14a1",
    "llama/180m": "49036ef19e00",
    "llama3/8b": "1753cc667eb1",
    "tiny": "4ff1cb9478cb",
}


@pytest.fixture
def later_release(tmp_path):
    """A copy of the source, in which each change is an edit of the one line that declares the setting."""
    folder = tmp_path / "release"
    for name in ("blocks", "data", "deployments", "flows", "jobs", "tasks"):
        shutil.copytree(ROOT / name, folder / name)
    for name, edits in {
        "optimizers": NEW_SETTING,
        "train_settings": BETTER_SEED,
        "model": BETTER_SHARDS,
    }.items():
        edit(folder / f"jobs/contract/{name}.py", edits)
    return folder


def edit(path, replacements):
    text = path.read_text()
    for old, new in replacements.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    path.write_text(IMPORT + text)


def run_all(release, workdir, *runs):
    cluster = {"workdir": str(workdir), "python": sys.executable}
    code = f"from tests.stored.outside import run_all; run_all({list(runs)!r}, {cluster!r})"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=release,
        env=os.environ | {"PYTHONPATH": f"{release}:{ROOT}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def weights_of(result):
    return load_file(Path(result["stages"]["convert"]["outputs"]["model_dir"], "model.safetensors"))


@pytest.mark.slow
def test_one_of_each_is_added_beside_a_stored_run(later_release):
    with unpacked("aa3dd7e") as folder:
        stored = read_yaml(folder / "fork.yaml")
        further = stored | {
            "stages": [*stored["stages"], "weigh"],
            "train": stored["train"] | {"max_steps": 15},
        }
        changed = stored | {
            "train": stored["train"] | {"optimizer": stored["train"]["optimizer"] | {"stride": 1}}
        }
        training = {"model": stored["train"]["model"], "nodes": 1, "max_steps": 1}
        new = further | {"name": "new", "train": training | {"optimizer": {"name": "sign", "stride": 0.5}}}
        cached, refused, trained, fresh = run_all(
            later_release, folder / "runs", stored, changed, further, new
        )

        assert {cached["stages"][name]["status"] for name in ("tokenize", "train")} == {"cached"}
        assert "train.optimizer.stride was 0.25 and is now 1.0" in refused["error"]
        for name, tensor in load_file(reference_path("aa3dd7e", "fork")).items():
            np.testing.assert_allclose(weights_of(trained)[name], tensor, rtol=0, atol=1e-5)
        # One step of sign descent has moved each of a norm's ones by the new setting.
        assert set(weights_of(fresh)["model.norm.weight"].tolist()) <= {0.5, 1.5}
        for result, defaults in ((trained, (1234, 5)), (fresh, (7, 2))):
            assert (
                result["settings"]["train"]["seed"],
                result["settings"]["convert"]["shard_gb"],
            ) == defaults
            model = Path(result["stages"]["convert"]["outputs"]["model_dir"], "model.safetensors")
            assert result["stages"]["weigh"]["outputs"] == {"bytes": model.stat().st_size}

        # A run that began under the better default keeps it when that is improved once more.
        edit(later_release / "jobs/contract/train_settings.py", {" 7, BUILT_IN": " 99, BUILT_IN"})
        [again] = run_all(later_release, folder / "runs", new)
        assert (again["settings"]["train"]["seed"], again["stages"]["train"]["status"]) == (7, "cached")


@pytest.mark.parametrize(("archive", "run"), [("format-1", "run"), ("aa3dd7e", "mixed")])
def test_no_default_has_changed_without_its_first_default(archive, run):
    """If this fails, mark the field with `FirstDefault`. A `run.json` spells out its release's defaults."""
    with unpacked(archive) as folder:
        given = read_yaml(folder / f"{run}.yaml")
        stored = json.loads((folder / "runs" / given["name"] / "run.json").read_text())["settings"]
    defaults = list(unset_defaults(RunSettings(**given), stored))
    assert len(defaults) > 80
    assert [(key, first) for key, first, _ in defaults] == [(key, was) for key, _, was in defaults]


def unset_defaults(section, stored):
    """For each setting that the run file left out: its name, its first default, and the release's value."""
    for name, field in type(section).model_fields.items():
        if isinstance(inner := getattr(section, name), BaseModel) and name in stored:
            yield from unset_defaults(inner, stored[name])
        elif name in stored and name not in section.model_fields_set:
            yield name, first_default(field), stored[name]


def test_the_recipes_of_the_last_release_keep_their_values():
    """Its runs stored no copy of their recipe. Give better values a new name, or put them in a rule."""
    assert {name: fingerprint(as_begun(load_recipe(name), {})) for name in SHIPPED_RECIPES} == SHIPPED_RECIPES
