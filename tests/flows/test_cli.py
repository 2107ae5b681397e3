"""The commands that need no flow."""

import json
import re
import subprocess
import sys

import pytest

from flows.cli import main
from flows.cli.settings_files import _CLUSTER_FILES


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, and returns its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["pretrain-flows", *args])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["pretrain", "--set", "train.max_step=5"], 'Did you mean "max_steps"?'),
        (["pretrain", "--set", "train.recipe=gpt3/125m"], 'Did you mean "gpt3/126m"?'),
        (["pretrain", "--set", "data.source=absent.jsonl"], "absent.jsonl"),
        (["pretrain", "--set", "nodes"], "--set takes key=value"),
        (["pretrain", "--stages", "tokenise"], 'Did you mean "tokenize"?'),
        (["pretrain", "--cluster", "mokc"], 'Did you mean "mock"?'),
        (["pretrain", "run.yml"], "run.yml doesn't exist"),
        (["pretrain", "--dryrun"], "--dry-run"),
        (["pretrian"], "pretrain"),
        (["status"], 'There is no run "sample"'),
        (["init", "--platform", "aws-p6"], "Did you mean"),
    ],
)
def test_a_mistake_gets_two_lines_at_most_and_changes_nothing(command, tmp_path, args, message):
    code, out, errors = command(*args)
    assert (code, out) == (1, "")
    assert message in errors
    assert len(errors.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_an_error_under_json_is_one_document(command):
    code, out, _ = command("pretrain", "--json", "--set", "train.nodes=none")
    assert (code, json.loads(out)["status"]) == (1, "failed")


@pytest.mark.parametrize("args", [["--help"], ["--set", "data.source=absent.jsonl"], ["--dry-run"]])
@pytest.mark.slow
def test_help_a_mistake_and_a_dry_run_load_nothing_heavy(tmp_path, args):
    argv = [sys.executable, "-X", "importtime", "-m", "flows.pretrain", *args]
    lines = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "flows.pipeline" in imported
    assert not imported & {"prefect", "torch", "transformers", "boto3", "paramiko", "kubernetes"}


@pytest.mark.parametrize("platform", _CLUSTER_FILES)
def test_what_init_writes_dry_runs_and_nothing_else_is_written(command, tmp_path, platform):
    assert command("init", "--platform", platform)[0] == 0
    code, out, errors = command("pretrain", "run.yaml", "--dry-run")
    assert code == 0, errors
    for stage in ("validate", "download", "tokenize", "train", "convert", "evaluate", "export"):
        assert f"# ---- {stage}: job " in out
    ending = out.partition("# ---- summary ----")[2]
    assert re.search(r"jobs shown: .*train 1.*summary: plan.*parameters", ending, re.DOTALL)
    assert len(ending.splitlines()) < 30
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cluster.yaml", "run.yaml"]


@pytest.mark.parametrize("platform", ["dgx-cloud", "kubernetes", "hyperpod"])
def test_a_planted_secret_is_in_no_script_or_manifest(command, monkeypatch, platform):
    for name in ("HF_TOKEN", "NGC_API_KEY"):
        monkeypatch.setenv(name, "hunter2-planted")
    command("init", "--platform", platform)
    code, out, errors = command("pretrain", "run.yaml", "--set", "secrets.HF_TOKEN=env:HF_TOKEN", "--dry-run")
    assert (code, "HF_TOKEN" in out, "hunter2" in out + errors) == (0, True, False)


def test_init_replaces_nothing(command, tmp_path):
    (tmp_path / "cluster.yaml").write_text("mine")
    assert command("init")[0] == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_run_files_cluster_is_found_beside_it(command, tmp_path):
    command("init", "sub")
    _, out, _ = command("pretrain", "sub/run.yaml", "--dry-run", "--json")
    assert json.loads(out)["cluster"]["workdir"] == str(tmp_path / "sub/runs")
