"""Nobody else gets at a run's secrets or its processes, and a team gets at its shared workdir."""

import os
import stat
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from blocks.sharing import share_if_group_writable, sharing_command
from blocks.slurm.login_node import ends_at_logout
from blocks.ssh.shell import Shell
from flows.pipeline import run_pipeline
from jobs.contract.errors import Mistake
from tasks.settings import RunSettings
from tests.conftest import free_port, wait_for

TOKEN = "hunter2-hunter2"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    for name, text in {"token": TOKEN, ".env": "KEY=dotenv", "notes": "private notes", "open": "x"}.items():
        (folder / name).write_text(text)
    (folder / "notes").chmod(0o600)
    return folder


def send(project, cluster, command="ls -A; env"):
    stage = {"name": "look", "after": "download", "run": ["sh", "-c", command], "files": ["."]}
    keys = {
        "secrets": {"TOKEN": f"file:{project}/token"},
        "custom_stages": [stage | {"files_from": str(project)}],
    }
    return run_pipeline(
        RunSettings(name="gpt", stages="download,look", data={"source": "synthetic"}, **keys), cluster
    )


@pytest.mark.slow
def test_a_folder_is_sent_without_its_secrets_and_a_private_file_stays_so(study, project, monkeypatch):
    monkeypatch.setenv("PREFECT_API_KEY", "the-flows-key")
    send(project, study.cluster, "ls -A; echo $PREFECT_API_KEY")
    files = [path for path in study.workdir.rglob("*") if path.is_file()]
    assert {path.name for path in files if path.parent.name == "work"} == {"notes", "open"}
    assert not any(word in path.read_bytes() for path in files for word in (TOKEN.encode(), b"the-flows-key"))
    private = [path for path in files if path.name == "notes" or path.parent.name == "requests"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o600, 0o600]
    (project / "open").write_text(f"token = '{TOKEN}'")
    with pytest.raises(Mistake, match="open holds the secret"):
        send(project, study.cluster)


@pytest.mark.slurm
@pytest.mark.xdist_group("runs")
def test_slurms_jobs_get_no_prefect_login_and_write_for_the_team(study, project, slurm, monkeypatch):
    # As on a login node, where the flow's shell has the flow's own variables.
    script = Shell.script
    monkeypatch.setattr(
        Shell, "script", lambda shell, text: script(shell, f"export PREFECT_API_KEY=key; {text}")
    )
    study.use(slurm.cluster())
    study.workdir.mkdir(parents=True)
    study.workdir.chmod(0o2775)
    (project / "notes").unlink()
    send(project, study.cluster, "echo key: $PREFECT_API_KEY.; mkdir made; touch made/file")
    [log] = study.dir.glob("jobs/look/*/ledger/*/0.log")
    assert "key: ." in log.read_text()
    # Slurm makes that one itself, and nobody writes to it later.
    assert {path.name for path in study.workdir.rglob("*") if not path.stat().st_mode & stat.S_IWGRP} <= {
        "slurm-0.out"
    }


@pytest.mark.parametrize(
    ("mode", "is_shared"), [(0o2775, True), (0o770, True), (0o755, False), (0o1777, False)]
)
def test_only_a_groups_workdir_makes_files_the_groups(tmp_path, mode, is_shared):
    tmp_path.chmod(mode)
    script = f"umask 022; {sharing_command(str(tmp_path))}; umask"
    in_shell = int(subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout, 8)
    before = os.umask(0o022)
    share_if_group_writable(str(tmp_path))
    assert os.umask(before) == in_shell == (0o002 if is_shared else 0o022)


def listening(process):
    return {
        each.laddr.ip
        for one in (process, *process.children(recursive=True))
        for each in one.net_connections()
        if each.status == psutil.CONN_LISTEN
    }


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_torchs_store_listens_only_on_the_jobs_address(tmp_path, processes):
    (tmp_path / "worker.py").write_text(
        "import os, pathlib, time, torch.distributed as dist\n"
        "from jobs.train.launch import become_worker\n"
        f"if become_worker('worker', {processes}, False):\n"
        "    dist.init_process_group('gloo')\n"
        "    pathlib.Path('joined').touch()\n"
        "    while not os.path.exists('seen'): time.sleep(0.1)\n"
    )
    env = os.environ | {"PF_MASTER_PORT": str(free_port())}
    with subprocess.Popen([sys.executable, "-m", "worker"], cwd=tmp_path, env=env) as job:
        try:
            wait_for(lambda: (tmp_path / "joined").exists() or job.poll() is not None, 200)
            assert listening(psutil.Process(job.pid)) == {"127.0.0.1"}
        finally:
            (tmp_path / "seen").touch()


@pytest.mark.parametrize(
    ("kills", "lingers", "is_doomed"), [(False, False, False), (True, True, False), (True, False, True)]
)
def test_a_login_node_that_ends_processes_at_logout_is_noticed(tmp_path, kills, lingers, is_doomed):
    """systemd's three tools are played."""
    tools = {
        "busctl": f"echo b {str(kills).lower()}",
        "loginctl": f"exit {int(not lingers)}",
        "systemd-run": ":",
    }
    for name, text in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def script(text):
        done = subprocess.run(
            ["/bin/sh", "-c", text], env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=True
        )
        return SimpleNamespace(output=done.stdout)

    assert ends_at_logout(SimpleNamespace(script=script)) == is_doomed
