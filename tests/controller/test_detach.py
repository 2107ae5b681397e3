"""`--detach`, `resume`, and watching, on the mock. Custom stages stand for the long work."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from blocks.cluster import Connection, Node
from blocks.job import Resources
from blocks.settings import Training
from blocks.slurm.settings import SlurmSettings
from jobs.contract.errors import Mistake
from tasks.runtime.job_code import controller_requirements
from tests import prefect_api
from tests.chaos.runs import Detached
from tests.conftest import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ui")]
WAIT = 'echo "waiting with $TOKEN"; env >"$PF_OUTPUT/env"; until [ -e "$1" ]; do sleep 0.1; done\n'


@pytest.fixture
def waiting(tmp_path, monkeypatch):
    """Makes a run whose last stage waits for the file `go` in its folder."""
    monkeypatch.setenv("PLANTED", "hunter2-planted")
    with ExitStack() as stack:

        def made(**settings):
            folder = tmp_path / "run"
            stage = {
                "name": "wait",
                "after": "provision",
                "files": ["wait.sh"],
                "run": ["./wait.sh", f"{folder}/go"],
            }
            settings |= {
                "stages": ["provision"],
                "custom_stages": [stage],
                "secrets": {"TOKEN": "env:PLANTED"},
            }
            run = Detached(folder, {"kind": "mock"}, sys.executable, **settings)
            (folder / "wait.sh").write_text(f"#!/bin/sh\n{WAIT}")
            (folder / "wait.sh").chmod(0o755)
            stack.callback(run.stop)
            return run

        yield made


@contextmanager
def popen(run, *words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A script's background job, as CI may be, ignores Ctrl-C and passes that on.
    argv = ["env", "--default-signal=INT", sys.executable, "-m", "flows.cli", *words]
    with subprocess.Popen(argv, cwd=run.folder, **pipes) as process:
        try:
            yield process
            process.wait(120)
        finally:
            process.kill()


def is_waiting(run):
    return any("waiting" in log.read_text() for log in run.dir.glob("jobs/wait/*/ledger/*/0.log"))


@contextmanager
def relay(url):
    """Gives another address of the server, and an event after which it takes requests and never answers."""
    dead, port = threading.Event(), httpx.URL(url).port

    def carry(source, target):
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                if not dead.is_set():
                    target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    def serve():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=carry, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/api", dead


def test_it_is_watched_handed_other_settings_cancelled_and_resumed_by_name(waiting, cli):
    run = waiting()
    first = run.start()
    run.until(lambda: is_waiting(run))
    with popen(run, "pretrain", "run.yaml") as watcher:
        assert "Ctrl-C stops only the watching" in watcher.stderr.readline()
        assert "Started." in watcher.stderr.readline()
        watcher.send_signal(signal.SIGINT)
        assert "The run goes on" in watcher.stderr.read()
    assert (run.standing().controller.id, [job.stage for job in run.standing().jobs]) == (first, ["wait"])
    refused = cli("pretrain", "run.yaml", "--stages", "train", cwd=run.folder)
    assert (refused.returncode, "Add --detach" in refused.stderr) == (1, True)

    [job] = run.standing().jobs
    second = json.loads(run.command("pretrain", "run.yaml", "--detach", "--set", "retries=2", "--json"))
    assert second["controller"]["id"] != first
    assert (len(run.processes()[0]), run.standing().jobs) == (1, [job])
    assert second["controller"]["id"] in run.command("cancel", "sample", "--cluster", "cluster.yaml")
    run.require_nothing_left()
    assert run.standing().state == "cancelled"

    for name in ("run.yaml", "wait.sh"):
        (run.folder / name).unlink()
    run.command("resume", "sample", "--cluster", "cluster.yaml", "--detach")
    assert run.standing().settings["retries"] == 2
    with popen(run, "logs", "sample", "--cluster", "cluster.yaml", "--follow") as follower:
        assert any("waiting with [secret]" in line for line in follower.stdout)
        with popen(run, "resume", "sample", "--cluster", "cluster.yaml", "--json") as watcher:
            watcher.stderr.readline()
            (run.folder / "go").touch()
            result = json.loads(watcher.stdout.read())
    assert (watcher.returncode, follower.returncode, result["status"]) == (0, 0, "done")
    run.require_nothing_left()
    inherited = Path(result["stages"]["wait"]["outputs"]["folder"], "env").read_text()
    assert "PF_CARRIED" not in inherited
    stored = [
        path
        for path in run.dir.rglob("*")
        if path.is_file() and "jobs" not in path.relative_to(run.dir).parts
    ]
    assert not [path for path in stored if b"hunter2" in path.read_bytes()]


@pytest.mark.thorough
def test_it_reports_to_a_server_and_notifies_when_that_has_died(
    waiting, prefect_server, webhook, monkeypatch
):
    run = waiting(notify="custom-webhook/ops")

    def states():
        found = prefect_api.request(
            "POST", f"{prefect_server}/flow_runs/filter", json={"sort": "START_TIME_ASC"}
        ).json()
        return [each["state_type"] for each in found if any("controller" in tag for tag in each["tags"])]

    with relay(prefect_server) as (url, dead):
        monkeypatch.setenv("PREFECT_API_URL", url)
        run.start()
        run.until(lambda: is_waiting(run) and run.kill())
        run.until(lambda: states() == ["CRASHED", "RUNNING"] and "Attaching" in run.said())
        dead.set()
        (run.folder / "go").touch()
        wait_for(lambda: not run.is_going(), 50, "the end, with no wait for the server's 60 s timeout")
    assert run.standing().status == "done"
    assert [json.loads(body)["subject"] for body in webhook[1]["/alert"]] == ["sample is done"]
    run.require_nothing_left()


def test_a_server_that_dies_doesnt_hold_up_a_command(waiting, prefect_server, monkeypatch):
    run = waiting()
    with relay(prefect_server) as (url, dead):
        monkeypatch.setenv("PREFECT_API_URL", url)
        with popen(run, "pretrain", "run.yaml", "--json") as command:
            wait_for(lambda: is_waiting(run))
            dead.set()
            (run.folder / "go").touch()
            printed, _ = command.communicate(timeout=50)
    assert (command.returncode, json.loads(printed)["status"]) == (0, "done")


def test_one_that_keeps_dying_is_given_up_and_its_job_goes_on(waiting):
    run = waiting()
    run.start()
    run.until(lambda: is_waiting(run))
    (run.dir / "controller/0001/starts").write_text("\n" * 7)
    for _ in range(2):
        wait_for(run.kill)
        time.sleep(0.5)
    wait_for(lambda: not run.is_going() and run.processes() == ([], []))
    state = run.standing()
    assert (state.state, state.followed) == ("running", False)
    wait_for(lambda: len(run.connection.scheduler.live_jobs("pf-")) == 1)
    assert "kept dying" in state.error
    assert "--detach" in state.next


@pytest.mark.parametrize(
    ("setting", "message"),
    [("teardown=true", "can't delete it"), ("secrets.A=env:ABSENT", "env:ABSENT is missing")],
)
def test_it_is_refused_before_anything_is_sent(cli, tmp_path, setting, message):
    done = cli("pretrain", "--detach", "--set", setting)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (1, True, [])


class _Partitions:
    def list(self, partition=""):
        gpus = [Node(f"gpu-{number}", "idle", 8) for number in range(4)]
        return {"gpu": gpus, "cpu": [Node("cpu-0", "busy")], "all": [*gpus, Node("cpu-0", "idle")]}[partition]


@pytest.mark.parametrize(
    ("keys", "on_login_node", "excluded"),
    [
        ({"partition": "gpu"}, True, 0),
        ({"partition": "gpu", "controller": {"partition": "cpu"}}, False, 0),
        ({"partition": "gpu", "controller": {"partition": "all"}}, False, 4),
        ({"partition": "all"}, False, 4),
        ({"partition": "all", "internet": "login"}, True, 0),
    ],
)
def test_on_slurm_it_never_takes_a_gpu_node(keys, on_login_node, excluded):
    shell = SimpleNamespace(script=lambda text: SimpleNamespace(output=""))
    scheduler = SimpleNamespace(commands=SimpleNamespace(shell=shell))
    cluster = SlurmSettings(workdir="/w", gpus_per_node=8, constraint="h100", exclusive=True, **keys)
    job = cluster.host_controller(Connection(scheduler, None, _Partitions()), Training(cluster, 2)).job
    assert (job.on_login_node, len(job.excluded), job.gpus) == (on_login_node, excluded, 0)
    assert (job.resources.cpus, job.resources.constraint, job.resources.exclusive) == (1, "", False)


def test_a_partition_with_only_trainings_nodes_is_refused():
    cluster = SlurmSettings(workdir="/w", controller={"partition": "gpu"})
    training = Training(Resources(partition="gpu", gpus_per_node=8), 2)
    with pytest.raises(Mistake, match='may need every node of partition "gpu"'):
        cluster.host_controller(Connection(None, None, _Partitions()), training)


@pytest.mark.parametrize("kind", ["slurm", "kubernetes"])
def test_its_packages_cover_all_that_it_imports_and_bring_no_torch(kind):
    from importlib.metadata import packages_distributions, requires

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    unvisited = [Requirement(each) for each in controller_requirements(kind)]
    installed = set()
    while unvisited:
        wanted = unvisited.pop()
        for extra in {"", *wanted.extras}:
            if (key := (canonicalize_name(wanted.name), extra)) not in installed:
                installed.add(key)
                needs = map(Requirement, requires(wanted.name) or [])
                unvisited += [
                    each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})
                ]
    names = {name for name, _ in installed} | {"pretrain-flows"}
    absent = [
        top
        for top, owners in packages_distributions().items()
        if names.isdisjoint(map(canonicalize_name, owners))
    ]
    assert "torch" in absent
    backend = {"slurm": "blocks.slurm.cluster, blocks.ssh.direct", "kubernetes": "blocks.kubernetes.cluster"}[
        kind
    ]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        f"import flows.cli.controller, flows.pretrain, prefect.blocks.notifications, {backend}\n"
        "from blocks.mock.settings import MockSettings; from tasks.settings import RunSettings\n"
        "flows.pipeline.show_pipeline(RunSettings(), MockSettings())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
