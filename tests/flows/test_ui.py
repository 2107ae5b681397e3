"""`serve`, used through Prefect's UI in a real browser."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import pytest

from tests.conftest import free_port, unavailable, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ui")]
PATIENCE_MS = 120_000


@contextmanager
def serving(folder):
    """Starts its own Prefect server. Gives the process and the UI's address."""
    port, log = free_port(), folder / "serve.log"
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    env |= {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_UI_STATIC_DIRECTORY": str(folder / "ui")}
    # As when another user's Prefect has been here, even root can't write in it.
    (folder / "runner_storage").touch()
    env["TMPDIR"] = str(folder)
    with log.open("w") as output:
        argv = [sys.executable, "-m", "flows.cli", "serve", "--port", str(port)]
        process = subprocess.Popen(argv, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        wait_for(lambda: "Open " in log.read_text() or process.poll() is not None, 400, "serve")
        assert f"Open http://127.0.0.1:{port} " in log.read_text(), log.read_text()[-2000:]
        yield process, f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait(120)


@pytest.fixture(scope="module")
def live_server(tmp_path_factory, preloaded_python):
    """Gives the folder, process and address of one `serve`, or of a new one if a test has stopped that."""
    started = []

    def live():
        if not started or started[-1][1].poll() is not None:
            folder = tmp_path_factory.mktemp("served")
            process, address = stack.enter_context(serving(folder))
            mock = api(address, "block_types/slug/mock-cluster/block_documents/name/mock")
            change = {"data": {"python": preloaded_python}}
            httpx.patch(
                f"{address}/api/block_documents/{mock['id']}", json=change, timeout=60
            ).raise_for_status()
            started.append((folder, process, address))
        return started[-1]

    with ExitStack() as stack:
        yield live


@pytest.fixture
def served(live_server):
    return live_server()


@pytest.fixture(scope="module")
def page():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or unavailable("Needs chromium: run .ci/install-chromium as root.")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback, "--disable-quic"])
        page = browser.new_page(viewport={"width": 1300, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        yield page
        browser.close()


def api(address, path, body=None):
    method = "GET" if body is None else "POST"
    return httpx.request(method, f"{address}/api/{path}", json=body, timeout=60).raise_for_status().json()


def start_from_form(page, address, name, steps):
    """Returns the flow run's id."""
    deployment = api(address, "deployments/name/pretrain/pretrain")
    page.goto(f"{address}/v2/deployments/deployment/{deployment['id']}/run")
    page.get_by_role("tab", name="SlurmCluster").wait_for()
    page.get_by_label("Name (Optional)", exact=True).fill(name)
    page.get_by_label("Max Steps (Optional)").fill(str(steps))
    for stage in ("convert", "evaluate", "export"):
        page.get_by_role("button", name=f"Remove {stage}").click()
    with page.expect_response("**/create_flow_run") as created:
        page.get_by_role("button", name="Submit").click()
    assert created.value.ok, f"{created.value.status}: {created.value.text()}"
    return created.value.json()["id"]


def choose_action(page, address, flow_run, action):
    page.goto(f"{address}/v2/runs/flow-run/{flow_run}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=action).click()
    page.get_by_role("alertdialog").get_by_role("button").last.click()


def wait_for_state(address, flow_run, *kinds):
    def state():
        found = api(address, f"flow_runs/{flow_run}")["state"]
        return found if found["type"] in (*kinds, "FAILED", "CRASHED") else None

    assert (found := wait_for(state, 600))["type"] in kinds, found["message"]


def test_the_form_offers_recipes_and_describes_every_field(served):
    schema = api(served[2], "deployments/name/pretrain/pretrain")["parameter_openapi_schema"]
    sections = schema["definitions"]
    assert "gpt3/126m" in json.dumps(sections["TrainSettings"]["properties"]["recipe"]["anyOf"][0]["enum"])
    undescribed = [
        f"{title}.{name}"
        for title, section in [("", schema), *sections.items()]
        for name, field in section.get("properties", {}).items()
        if not field.get("description") and name != "kind"
    ]
    assert undescribed == []


def test_a_submission_that_meets_a_busy_database_makes_one_run(served):
    folder, _, address = served
    deployment = api(address, "deployments/name/pretrain/pretrain")
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    with closing(sqlite3.connect(folder / "prefect/prefect.db", 60, check_same_thread=False)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        release = threading.Timer(3, writer.rollback)
        release.start()
        try:
            # Sent once, as the UI sends it.
            made = api(
                address, f"deployments/{deployment['id']}/create_flow_run", {"name": "busy", "state": later}
            )
        finally:
            release.join()
    found = api(address, "flow_runs/filter", {"flow_runs": {"name": {"any_": ["busy"]}}})
    assert [run["id"] for run in found] == [made["id"]]


def test_a_run_from_the_form_finishes_and_its_artifacts_open(served, page):
    _, _, address = served
    flow_run = start_from_form(page, address, "from-the-form", 20)
    wait_for_state(address, flow_run, "COMPLETED")
    # A section that the form merely shows must not turn its stage on.
    assert (
        json.loads(Path(served[0], "runs/from-the-form/run.json").read_text())["settings"]["data"]["curate"]
        is None
    )
    page.goto(f"{address}/v2/runs/flow-run/{flow_run}")
    page.get_by_text("Completed", exact=True).first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("from-the-form-nodes").click()
    page.get_by_role("cell", name="node-07").wait_for()
    page.go_back()
    page.get_by_text("from-the-form-train-loss").first.click()
    assert page.locator("img[src^='data:image/svg']").evaluate(
        "image => image.decode().then(() => image.width)"
    )


@pytest.mark.thorough
def test_cancel_stops_the_job_retry_carries_on_and_stopping_serve_does_not_stop_it(served, page, cli):
    folder, process, address = served
    named = ("--set", "name=endless")
    checkpoints = Path(folder, "runs/endless/checkpoints")

    def training():
        return json.loads(cli("status", *named, "--json", cwd=folder).stdout)["stages"]["train"]

    flow_run = start_from_form(page, address, "endless", 1_000_000)
    try:
        wait_for(lambda: list(checkpoints.glob("*/checkpoint.json")), 600)
        choose_action(page, address, flow_run, "Cancel")
        wait_for_state(address, flow_run, "CANCELLED")
        wait_for(lambda: training()["status"] == "cancelled")
        choose_action(page, address, flow_run, "Retry")
        logs = "runs/endless/train/ledger/0002-*/*.log"
        wait_for(lambda: any('"resumed"' in log.read_text() for log in folder.glob(logs)), 600)
        shown = cli("logs", *named, cwd=folder).stdout
        assert ("/0002-" in shown, "[resumed]" in shown, "[resumed] step=0" in shown) == (True, True, False)
        process.terminate()
        process.wait(120)
        assert training()["status"] == "running"
    finally:
        cli("cancel", *named, cwd=folder)
