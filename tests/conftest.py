"""What all tests share: an environment that reaches nothing outside, a mock run, the CLI and Prefect."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

# Set before anything imports Prefect or boto3, and inherited by every process that a test starts.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
    del os.environ[name]
# The tests start a thousand interpreters, which must not each compile what they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
_prefect_home = tempfile.TemporaryDirectory(prefix="prefect-home-")
os.environ.update(
    PREFECT_HOME=_prefect_home.name,
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="300",
    DO_NOT_TRACK="1",
    # Other tests have the other cores, and a thread that waits for its peers spins.
    OMP_NUM_THREADS="1",
    OMP_WAIT_POLICY="PASSIVE",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)


RUNNING_KUBERNETES = pytest.StashKey()
# A worker takes a whole group of tests, so each cluster, server and model is made once. The slowest go first.
SLOWEST_GROUPS = [
    "pipeline",
    "kubernetes",
    "slurm",
    "gpu-settings",
    "flows",
    "torches",
    "damage",
    "fine_tuning",
    "runs",
    "model",
    "engines",
    "alignment",
    "recovery",
    "stored",
    "train",
    "layouts",
    "sizes",
    "planning",
    "ui",
    "slurm-endings",
]
# Otherwise one worker would still be at tests/train minutes after the others have ended.
APART_FROM_THEIR_FOLDER = {
    **dict.fromkeys(("test_layouts", "test_long_context", "test_muon"), "layouts"),
    **dict.fromkeys(("test_balancing", "test_gpu_check", "test_sizes"), "sizes"),
}


def _group(item):
    """A real cluster's tests are one group, and the others go by their folder."""
    if own := item.get_closest_marker("xdist_group"):
        return own.args[0]
    clusters = [name for name in ("kubernetes", "slurm") if item.get_closest_marker(name)]
    return clusters[0] if clusters else APART_FROM_THEIR_FOLDER.get(item.path.stem, item.path.parent.name)


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    places = {name: place for place, name in enumerate(SLOWEST_GROUPS)}
    items.sort(key=lambda item: places.get(_group(item), len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """An idle Kubernetes takes a large part of a core from the tests that follow."""
    try:
        return (yield)
    finally:
        stash = item.config.stash
        if RUNNING_KUBERNETES in stash and not (nextitem and nextitem.get_closest_marker("kubernetes")):
            stash[RUNNING_KUBERNETES][0].close()
            del stash[RUNNING_KUBERNETES]


def wait_for(condition, seconds=120, what="the condition"):
    """Returns the condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"timed out waiting for {what}"
        time.sleep(min(0.5, 0.05 + waited / 20))
    return value


def unavailable(reason):
    """Skip the test, except in CI, where nothing may go untested unnoticed."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def preloaded_python():
    """For a `python` setting on the mock or Slurm: its jobs start in a moment, with torch imported."""
    from tests.preloaded.interpreter import preloaded

    with preloaded() as python:
        yield python


@pytest.fixture
def mock_run(tmp_path):
    """Opens a run on a mock in `tmp_path/runs`. `cluster` is a dict of the mock's settings."""
    from blocks.mock.settings import MockSettings
    from tasks.runs.control import cancel_run
    from tasks.runs.opening import open_run
    from tasks.settings import RunSettings

    with ExitStack() as stack:

        def opened(cluster=None, **settings):
            mock = MockSettings(**{"workdir": str(tmp_path / "runs"), **(cluster or {})})
            run = stack.enter_context(open_run(RunSettings(**settings), mock))
            stack.callback(cancel_run, mock, mock.connect(), run.dir)
            return run

        yield opened


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """The address of a real MinIO, which takes only the keys in the environment."""
    import httpx

    program = os.path.join(os.path.dirname(__file__), "../.tools/minio/bin/minio")
    if not os.path.exists(program):
        unavailable("Needs MinIO: run .ci/install-minio.")
    folder, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    env = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }

    def ready():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/minio/health/cluster").is_success

    with subprocess.Popen(
        [program, "server", "--quiet", "--address", address, folder / "data"], env=env
    ) as server:
        try:
            wait_for(ready, what="MinIO")
            yield f"http://{address}"
        finally:
            server.kill()


@pytest.fixture
def bucket(s3_endpoint):
    import boto3

    return boto3.resource("s3", endpoint_url=s3_endpoint).create_bucket(Bucket=f"b-{uuid.uuid4().hex[:8]}")


@pytest.fixture
def stand_in_trainer(monkeypatch):
    """For where training isn't the subject. See train/stand_in.py."""
    from blocks.job import PYTHON, JobSpec

    def job(self, plan, task):
        program = os.path.join(os.path.dirname(__file__), "train", "stand_in.py")
        return JobSpec(
            (PYTHON, program, "--settings", "settings.json"), {"settings.json": task.model_dump_json()}
        )

    monkeypatch.setattr("tasks.train.engines.torch.TorchEngine.job", job)
    for user in ("recovery.in_place", "monitor"):
        monkeypatch.setattr(f"tasks.train.{user}.restarts_in_place", lambda settings: False)


@pytest.fixture
def cli(tmp_path):
    """Runs `pretrain-flows` in `tmp_path`. Ask for `prefect_server` too if the command starts a flow."""

    def command(*args, cwd=tmp_path, env=None, timeout=800):
        argv = [sys.executable, "-m", "flows.cli", *map(str, args)]
        env = os.environ | (env or {})
        return subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout)

    return command


@pytest.fixture(scope="session")
def _prefect_api(tmp_path_factory):
    import httpx

    home, port = tmp_path_factory.mktemp("prefect"), free_port()
    url = f"http://127.0.0.1:{port}/api"
    env = os.environ | {
        "PREFECT_HOME": str(home),
        "PREFECT_UI_API_URL": url,
        "PREFECT_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5",
    }
    argv = [
        sys.executable,
        "-m",
        "uvicorn",
        "--factory",
        "prefect.server.api.server:create_app",
        "--port",
        str(port),
    ]
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(argv, env=env, stdout=log, stderr=log)

    def healthy():
        assert server.poll() is None, (home / "server.log").read_text()
        try:
            return httpx.get(f"{url}/health").is_success
        except httpx.TransportError:
            time.sleep(0.3)
            return False

    try:
        wait_for(healthy, 400, "the Prefect server")
        yield url
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def prefect_server(_prefect_api, monkeypatch):
    """The API's address of a real server with its UI, which this process and those it starts then use."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", _prefect_api)
    with temporary_settings({PREFECT_API_URL: _prefect_api}):
        yield _prefect_api


@pytest.fixture
def webhook(prefect_server):
    """A loopback server's address, and the bodies that it got by path. Its block is custom-webhook/ops."""
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    received = {"/alert": [], "/beat": []}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received[self.path].append(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            self.send_response(204)
            self.end_headers()

        do_GET = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        message = {"subject": "{{subject}}", "body": "{{body}}"}
        block = CustomWebhookNotificationBlock(name="ops", url=f"{url}/alert", json_data=message)
        block.save("ops", overwrite=True)
        yield url, received
        server.shutdown()
