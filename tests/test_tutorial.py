"""docs/tutorial.md, as a new user follows it."""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from flows.cli import _app
from flows.run_file import read_run_file
from tests.clusters.slurm.fixtures import start_slurm

PROJECT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```(sh|yaml)\n(.*?)```", (PROJECT / "docs/tutorial.md").read_text(), re.DOTALL)
COMMANDS = [line for kind, block in BLOCKS if kind == "sh" for line in block.splitlines()]
DOCUMENTS = 400
# A venv that it makes has the dependencies already, so that pip downloads nothing. torch needs a newer
# setuptools than a venv comes with.
PYTHON3 = """#!/bin/sh
{python} "$@" && cd "$3"/lib/python*/site-packages || exit
rm -rf setuptools*
echo {dependencies} > dependencies.pth
"""


@pytest.mark.parametrize("command", [each for each in COMMANDS if each.startswith("pretrain-flows ")])
def test_each_command_parses(command, tmp_path):
    words = shlex.split(command)[1:]
    function, given, _ = _app().parse_args(words, exit_on_error=False, print_error=False)
    assert function.__name__ == words[0]
    if assignments := given.arguments.get("assignments"):
        [written] = [block for _, block in BLOCKS if block.startswith("# run.yaml")]
        (tmp_path / "run.yaml").write_text(written)
        assert read_run_file(tmp_path / "run.yaml", assignments) != read_run_file(tmp_path / "run.yaml")


@pytest.fixture
def clone(tmp_path):
    """The files that git tracks, as they are now."""
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=PROJECT, text=True).split("\0")
    for name in filter(lambda name: (PROJECT / name).is_file(), listed):
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT / name, tmp_path / "clone" / name)
    return tmp_path / "clone"


@pytest.fixture
def new_account(tmp_path):
    """The variables of a user who has neither this project nor a Prefect server."""
    for name in ("home", "bin", "dependencies"):
        (tmp_path / name).mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "pretrain_flows" not in path.name:
            (tmp_path / "dependencies" / path.name).symlink_to(path)
    python3 = tmp_path / "bin/python3"
    python3.write_text(PYTHON3.format(python=sys.executable, dependencies=tmp_path / "dependencies"))
    python3.chmod(0o755)
    inherited = ("PYTHONPATH", "VIRTUAL_ENV", "PREFECT_HOME", "PREFECT_API_URL", "PIP_", "XDG_")
    return {name: value for name, value in os.environ.items() if not name.startswith(inherited)} | {
        "HOME": str(tmp_path / "home"),
        "PATH": f"{python3.parent}:/usr/bin:/bin",
        "HF_HUB_OFFLINE": "1",
        "PIP_NO_INDEX": "1",
        "PIP_QUIET": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        # pip reads this one backwards: 0 turns the isolation off.
        "PIP_NO_BUILD_ISOLATION": "0",
    }


def write_texts(folder):
    folder.mkdir()
    chance = random.Random(0)
    words = ["The", *("".join(chance.choices("abcdefghijklmnop", k=5)) for _ in range(300))]
    for name in ("a.jsonl", "b.jsonl"):
        texts = (" ".join(chance.choices(words, k=100)) for _ in range(DOCUMENTS // 2))
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def filled_in(block, slurm, python):
    """The values that are the reader's own. The nodes have no GPUs, and no internet to build a venv."""
    values = yaml.safe_load(block.replace("/shared/me", f"{slurm.folder}/work"))
    if values.get("kind") == "slurm":
        values |= {"ssh": slurm.ssh, "gpus_per_node": 0, "python": python}
    return yaml.safe_dump(values)


def script(slurm, python, outputs):
    """One shell's lines. What the Nth command prints goes to `outputs/N`."""
    lines, numbers = ["set -e"], iter(range(len(COMMANDS)))
    for kind, block in BLOCKS:
        if kind == "yaml":
            name = block.splitlines()[0].removeprefix("# ")
            lines.append(f"test -f {name}; printf %s {shlex.quote(filled_in(block, slurm, python))} > {name}")
            continue
        for command in block.splitlines():
            lines.append(f"{{ {command}\n}} > {outputs}/{next(numbers)} 2>&1")
            if command.startswith("pip install"):
                lines.append('cd; rm -r "$OLDPWD"')
    return "\n".join(lines)


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_its_commands_run_as_written(clone, new_account, preloaded_python, tmp_path):
    (outputs := tmp_path / "outputs").mkdir()
    with start_slurm(nodes=4, accounting=False) as slurm:
        write_texts(slurm.folder / "work/texts")
        argv = ["bash", "-c", script(slurm, preloaded_python, outputs)]
        done = subprocess.run(argv, cwd=clone, env=new_account, stdin=subprocess.DEVNULL)
        said = {COMMANDS[int(path.name)]: path.read_text() for path in outputs.iterdir()}
        assert done.returncode == 0, (outputs / str(len(list(outputs.iterdir())) - 1)).read_text()
        detached = json.loads((slurm.folder / "work/runs/pilot/run.json").read_text())
    assert not clone.exists()
    assert [command for command, text in said.items() if "Traceback" in text] == []

    first = json.loads((tmp_path / "home/first-run/runs/first-run/run.json").read_text())
    assert first["status"] == first["stages"]["export"]["status"] == "done"
    assert len(first["stages"]["train"]["outputs"]["excluded_nodes"]) == 1

    assert "is following" in said["pretrain-flows pretrain run.yaml --detach"]
    assert detached["status"] == detached["stages"]["export"]["status"] == "done"
    assert detached["stages"]["tokenize"]["outputs"]["documents"] == DOCUMENTS
    trained = detached["stages"]["train"]["outputs"]
    assert trained["steps"] == 100
    assert trained["final_loss"] < trained["first_loss"]
    assert "pilot" in (tmp_path / "home/pilot/pilot-report/report.html").read_text()
