"""Whatever happens to the flow, its connection or the controller, one job runs, to its end."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.blocks.slurm.small_flow import RUN, UNTIL_GO, go, run_script, starts
from tests.conftest import wait_for

pytestmark = pytest.mark.slurm


@pytest.fixture
def start_flow(request):
    def start(cluster, prefix=()):
        keys = json.dumps(cluster.model_dump(mode="json", exclude_defaults=True))
        command = [*prefix, sys.executable, "-m", "tests.blocks.slurm.small_flow", keys]
        flow = subprocess.Popen(command, cwd=request.config.rootpath)
        request.addfinalizer(flow.kill)
        return flow

    return start


def ran_once(slurm, cluster):
    ((job, _, _),) = starts(cluster)
    wait_for(lambda: not slurm.run("squeue", "-h"), what="an empty queue")
    return slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") == "COMPLETED"


def test_an_sbatch_that_times_out_but_queues_the_job(slurm):
    cluster, controller = slurm.settings(), slurm.pid("slurmctld")
    ledger = Path(cluster.workdir, RUN, "work/ledger")
    with ThreadPoolExecutor(1) as pool:
        os.kill(controller, signal.SIGSTOP)
        try:
            flow = pool.submit(run_script, cluster, "true")
            wait_for(lambda: len(list(ledger.glob("0001-*"))) > 1 or flow.done(), what="a second submission")
        finally:
            os.kill(controller, signal.SIGCONT)
        (job,) = flow.result().jobs
    assert ran_once(slurm, cluster)
    name = slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%j")
    states = slurm.run("squeue", "-h", "-t", "all", "-n", name, "-o", "%T").split()
    assert set(states) == {"CANCELLED", "COMPLETED"}, "the first sbatch did queue its job"


def test_a_killed_flow_leaves_its_job_and_the_next_attaches(slurm, start_flow):
    cluster = slurm.settings()
    first = start_flow(cluster)
    wait_for(lambda: starts(cluster))
    first.kill()
    first.wait()
    second = start_flow(cluster)
    wait_for(lambda: f'"pid": {second.pid}' in Path(cluster.workdir, RUN, "run.json").read_text())
    assert slurm.run("squeue", "-h", "-o", "%T") == "RUNNING"
    go(cluster)
    assert second.wait() == 0
    assert ran_once(slurm, cluster)


def test_two_flows_at_once_one_over_ssh_and_one_on_the_login_node(slurm, start_flow):
    cluster = slurm.settings()
    local = slurm.settings(workdir=cluster.workdir, ssh={})
    flows = [start_flow(cluster), start_flow(local, prefix=[slurm.folder / "in"])]
    wait_for(lambda: starts(cluster))
    go(cluster)
    assert [flow.wait() for flow in flows] == [0, 0]
    assert ran_once(slurm, cluster)


def test_dropped_connections_and_a_restart_of_the_controller(slurm):
    cluster, sshd = slurm.settings(), psutil.Process(slurm.pid("sshd"))
    with ThreadPoolExecutor(1) as pool:
        flow = pool.submit(run_script, cluster, UNTIL_GO)
        try:
            wait_for(lambda: starts(cluster))
            for _ in range(2):
                (session,) = sshd.children()
                # From OpenSSH 9.8, a child of the session's holds the connection.
                for process in [*(p for p in session.children() if p.name() == "sshd-session"), session]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                wait_for(lambda old=session: any(new != old and new.children() for new in sshd.children()))

            slurm.stop_controller()
            try:
                # A poll must have failed, and not merely waited.
                asking = wait_for(lambda: [p for p in sshd.children(True) if _is_squeue(p)])
                psutil.wait_procs(asking)
            finally:
                slurm.run("/usr/sbin/slurmctld")
            assert not flow.done()
        finally:
            go(cluster)
        assert flow.result().attempts == 1
    assert ran_once(slurm, cluster)


def _is_squeue(process):
    try:
        return process.name() == "squeue"
    except psutil.Error:
        return False


def test_status_logs_and_cancel_need_only_the_run_file(slurm, start_flow, cli, tmp_path):
    cluster = slurm.settings()
    slurm.cluster_file(tmp_path / "cluster.yaml", workdir=cluster.workdir)
    (tmp_path / "run.yaml").write_text(f"name: {RUN}\ncluster: cluster.yaml\n")
    flow = start_flow(cluster)
    ((job, _, _),) = wait_for(lambda: starts(cluster))
    flow.kill()

    status = json.loads(cli("status", "run.yaml", "--json").stdout)
    assert (status["status"], status["stages"]["convert"]["jobs"]) == ("running", [job])
    follow = [sys.executable, "-m", "flows.cli", "logs", "run.yaml", "--follow"]
    with subprocess.Popen(follow, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as logs:
        try:
            assert any("waiting" in line for line in logs.stdout)
            assert cli("cancel", "run.yaml").returncode == 0
            assert logs.wait(120) == 0
        finally:
            logs.kill()
    assert slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") == "CANCELLED"
    assert json.loads(cli("status", "run.yaml", "--json").stdout)["status"] == "cancelled"
