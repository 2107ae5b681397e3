"""Local files are looked for beside the file that names them, and then in the shell's folder."""

import json
from pathlib import Path

import pytest

from blocks.kinds import load_cluster
from blocks.secrets import resolve_secret
from flows.run_file import read_run_file
from tasks.train.recipes import resolve_recipe

RUN = """
train: {recipe: mine.yaml, model: {config: config.json}, wandb: {api_key: "file:key"}}
validation: {heartbeat: "file:key"}
secrets: {A: "file:key", B: "env:key"}
"""


def put_files(folder, number):
    (folder / "mine.yaml").write_text(f"{{global_batch_size: 1, micro_batch_size: 1, max_steps: {number}}}")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": number}))
    (folder / "key").write_text(str(number))


def found(file, *assignments):
    settings, _ = read_run_file(file, assignments)
    recipe = resolve_recipe(settings.train)
    places = settings.secrets["A"], settings.train.wandb.api_key, settings.validation.heartbeat
    return [
        recipe.max_steps,
        recipe.model.layers,
        *(int(resolve_secret(p).get_secret_value()) for p in places),
    ]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    Path("sub/run.yaml").write_text(RUN)
    put_files(tmp_path, 1)
    return Path("sub/run.yaml")


def test_beside_the_run_file_comes_first_except_for_what_is_typed(file):
    assert found(file) == [1] * 5
    put_files(file.parent, 2)
    assert found(file) == [2] * 5
    assert found(file, "train.recipe=mine.yaml", "secrets.A=file:key") == [1, 2, 1, 2, 2]


@pytest.mark.parametrize("name", ["run.yaml", "sub/run.yaml"])
def test_a_path_that_leads_where_it_always_did_keeps_its_text(file, name):
    Path("run.yaml").write_text(RUN)
    settings, _ = read_run_file(Path(name).absolute())
    assert (settings.train.recipe, settings.train.model.config) == ("mine.yaml", "config.json")
    assert settings.secrets == {"A": "file:key", "B": "env:key"}


def test_a_built_in_recipe_is_never_taken_for_a_path(file):
    file.write_text("train: {recipe: tiny}")
    Path("sub/tiny").mkdir()
    assert read_run_file(file)[0].train.recipe == "tiny"


def test_a_recipes_config_and_a_cluster_files_secrets_are_beside_them(file):
    put_files(file.parent, 2)
    Path("sub/own.yaml").write_text(
        "{global_batch_size: 1, micro_batch_size: 1, max_steps: 1, model: {config: .}}"
    )
    assert resolve_recipe(read_run_file(None, ["train.recipe=sub/own.yaml"])[0].train).model.layers == 2
    Path("sub/c.yaml").write_text(
        "{kind: slurm, workdir: /w, ngc_key: 'file:key', ssh: {host: h, password: 'file:key'}}"
    )
    cluster = load_cluster("sub/c.yaml")
    assert [
        resolve_secret(place).get_secret_value() for place in (cluster.ngc_key, cluster.ssh.password)
    ] == ["2", "2"]
