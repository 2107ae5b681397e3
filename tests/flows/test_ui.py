"""`serve`, used through Prefect's UI in a real browser."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import pytest

from blocks.kinds import load_cluster
from tests.conftest import free_port, unavailable, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ui")]
PATIENCE_MS = 120_000
PASSWORD = "prefect/pretrain-flows.password"
LOGINS = {}
"""By the address of each `serve`."""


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
        LOGINS[f"http://127.0.0.1:{port}"] = tuple((folder / PASSWORD).read_text().split(":"))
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
                f"{address}/api/block_documents/{mock['id']}", json=change, timeout=60, auth=LOGINS[address]
            ).raise_for_status()
            started.append((folder, process, address))
        return started[-1]

    with ExitStack() as stack:
        yield live


@pytest.fixture
def served(live_server, page):
    folder, _, address = started = live_server()
    if address in {each["origin"] for each in page.context.storage_state()["origins"]}:
        return started
    page.goto(f"{address}/v2/login")
    page.locator("input[type=password]").fill((folder / PASSWORD).read_text())
    page.keyboard.press("Enter")
    page.wait_for_url(lambda url: "login" not in url)
    return started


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
    return (
        httpx.request(method, f"{address}/api/{path}", json=body, timeout=60, auth=LOGINS[address])
        .raise_for_status()
        .json()
    )


def test_only_its_owner_gets_in_and_their_commands_find_the_password(served, cli):
    folder, _, address = served
    assert (
        httpx.post(f"{address}/api/block_documents/filter", json={"include_secrets": True}).status_code == 401
    )
    assert (folder / PASSWORD).stat().st_mode & 0o777 == 0o600
    (folder / "lab.yaml").write_text("kind: mock")

    def save(home):
        env = {"PREFECT_API_URL": f"{address}/api", "PREFECT_HOME": str(home)}
        return cli("save-cluster", "lab.yaml", cwd=folder, env=env)

    assert "wants another password" in save(folder / "stranger").stderr
    assert save(folder / "prefect").returncode == 0
    assert api(address, "block_types/slug/mock-cluster/block_documents/name/lab")["name"] == "lab"


def start_from_form(page, address, name, steps):
    """Returns the flow run's id."""
    deployment = api(address, "deployments/name/pretrain/pretrain")
    page.goto(f"{address}/v2/deployments/deployment/{deployment['id']}/run")
    page.get_by_role("tab", name="SlurmCluster").wait_for()
    page.get_by_label("Name (Optional)", exact=True).fill(name)
    page.get_by_label("Max Steps (Optional)").fill(str(steps))
    for stage in ("convert", "evaluate", "export"):
        page.get_by_role("button", name=f"Remove {stage}").click()
    return submit(page)


def submit(page):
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

    found = wait_for(state, 600)
    assert found["type"] in kinds, found["message"]
    return found


def start(address, deployment, **parameters):
    found = api(address, f"deployments/name/{deployment}")
    return api(address, f"deployments/{found['id']}/create_flow_run", {"parameters": parameters})["id"]


def log_of(address, flow_run, last_words):
    """Once those have arrived."""

    def whole():
        lines = api(address, "logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run]}}})
        return lines if any(last_words in line["message"] for line in lines) else None

    return wait_for(whole, what=last_words)


def as_text(log):
    return "\n".join(line["message"] for line in log)


def of_flow_run(address, what, flow_run):
    return api(address, f"{what}/filter", {"flow_runs": {"id": {"any_": [flow_run]}}})


def open_report(page, address, flow_run, name):
    page.goto(f"{address}/v2/runs/flow-run/{flow_run}")
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text(f"{name}-report").click()
    page.get_by_role("link", name="Open the whole report").click()
    page.get_by_role("heading", name="Timeline of jobs").wait_for()


@contextmanager
def on_a_phone_at_night(page):
    size = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    try:
        yield
    finally:
        page.set_viewport_size(size)
        page.emulate_media(color_scheme="light")


def brightness(element, style):
    colour = element.evaluate("(element, style) => getComputedStyle(element)[style]", style)
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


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


@pytest.fixture(scope="module")
def finished(live_server, page):
    """The id of a run from the full form."""
    address = live_server()[2]
    flow_run = start_from_form(page, address, "from-the-form", 20)
    wait_for_state(address, flow_run, "COMPLETED")
    return flow_run


def test_a_run_from_the_form_finishes_and_its_artifacts_open(served, page, finished):
    address, flow_run = served[2], finished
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


def test_its_log_is_short_and_gives_the_results(served, finished):
    log = log_of(served[2], finished, "Finished in state Completed('Loss: ")
    assert len(log) < 50
    assert "Diagnostic" not in as_text(log)
    for result in (
        r"Loss: [\d.]+ to [\d.]+ in 20",
        r"checkpoint: /.*step-00000020",
        r"Report: /.*report.html",
    ):
        assert re.search(result, as_text(log))


def test_its_report_opens_from_the_ui_and_suits_a_phone_at_night(served, page, finished):
    open_report(page, served[2], finished, "from-the-form")
    opening = page.locator(".opening h2").all_inner_texts()
    assert opening == ["What happened", "Cost", "Where time was lost", "Nodes", "The model"]
    assert brightness(page.locator("body"), "backgroundColor") > 0.9
    with on_a_phone_at_night(page):
        assert page.locator("html").evaluate("page => page.scrollWidth") <= 360
        chart = page.locator("svg:visible", has_text="Loss").first
        assert brightness(page.locator("body"), "backgroundColor") < 0.2
        assert brightness(chart.locator("rect").first, "fill") < 0.2
        assert brightness(chart.locator("text").first, "fill") > 0.8
        assert chart.locator("text").first.bounding_box()["height"] >= 11
    assert httpx.get(f"{served[2]}/reports/..%2Fprefect.db").status_code == 404


def test_the_short_form_needs_a_name_and_says_when_there_was_nothing_to_do(served, page, finished):
    address = served[2]
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        start(address, "train-a-model/train-a-model")
    assert "'name' is a required" in refusal.value.response.text
    deployment = api(address, "deployments/name/train-a-model/train-a-model")
    page.goto(f"{address}/v2/deployments/deployment/{deployment['id']}/run")
    page.get_by_role("tab", name="SlurmCluster").wait_for()
    assert page.get_by_role("button", name="Submit").bounding_box()["y"] < 1400
    assert not page.get_by_text("Property is type").count()
    page.get_by_label("name", exact=True).fill("from-the-form")
    page.get_by_label("steps (Optional)").fill("20")
    as_the_full_form = "stages: provision,validate,tokenize,train\ntrain: {max_steps: 5, max_time: 0}"
    page.get_by_label("run_file (Optional)").fill(as_the_full_form)
    state = wait_for_state(address, submit(page), "COMPLETED")
    assert state["name"] == "Cached"
    assert re.match('Nothing new was done.*"from-the-form".*another name', state["message"])


def test_a_pasted_run_file_goes_to_the_cluster_that_it_names(served):
    address = served[2]
    flow_run = start(
        address, "train-a-model/train-a-model", name="far", run_file="cluster: slurm-cluster/prod"
    )
    assert 'no block "slurm-cluster/prod"' in wait_for_state(address, flow_run, "FAILED")["message"]
    assert not (served[0] / "runs/far").exists()


def test_the_sweeps_form_is_short(served, page):
    deployment = api(served[2], "deployments/name/sweep/sweep")
    page.goto(f"{served[2]}/v2/deployments/deployment/{deployment['id']}/run")
    page.get_by_role("tab", name="SlurmCluster").wait_for()
    assert page.get_by_role("button", name="Submit").bounding_box()["y"] < 1400
    assert not page.get_by_text("Property is type").count()


def test_a_command_beside_serve_links_its_report_and_a_drained_node_stands_out(served, page, cli):
    folder, _, address = served
    (folder / "small.yaml").write_text("kind: mock\nnodes: 3\nworkdir: small")
    load_cluster("small.yaml", folder).connect().nodes.drain("node-02", "fan")
    env = {"PREFECT_API_URL": f"{address}/api", "PREFECT_HOME": str(folder / "prefect")}
    assert cli("validate", "--cluster=small.yaml", "--dcgm", cwd=folder, env=env).returncode == 0
    [flow_run] = api(address, "flow_runs/filter", {"flow_runs": {"name": {"any_": ["validation-small"]}}})
    assert flow_run["state_name"] == "NodesDown"
    open_report(page, address, flow_run["id"], "validation-small")
    assert page.locator("h1 .warning").all_inner_texts() == ["1 node down or drained"]


def test_the_plan_deployment_gives_a_run_file(served):
    address = served[2]
    flow_run = start(address, "plan/plan", gpus=64, days=10, parameters="7B")
    assert "parameters on" in wait_for_state(address, flow_run, "COMPLETED")["message"]
    assert any(
        "gpu_hours: 15360" in str(each["data"]) for each in of_flow_run(address, "artifacts", flow_run)
    )


def test_a_typo_in_a_block_is_refused_and_the_night_after_an_edit_stands_out(served, page):
    address = served[2]
    mock = api(address, "block_types/slug/mock-cluster/block_documents/name/mock")
    document = f"{address}/api/block_documents/{mock['id']}"
    page.goto(f"{address}/v2/blocks/block/{mock['id']}/edit")
    faults, slurms = (page.get_by_text(f"{field} (Optional)") for field in ("Faults", "Partition"))
    assert faults.bounding_box()["y"] < 600 < slurms.bounding_box()["y"]
    page.get_by_role("button", name="Add item").first.click()
    page.get_by_text("Select", exact=True).first.click()
    page.get_by_role("option", name="slow_link").click()
    page.get_by_label("Node (Optional)", exact=True).fill("node-3")
    page.get_by_role("button", name="Save").click()
    assert 'Did you mean "node-03"?' in reason_on_screen(page)
    typo = {"data": {"faults": [{"kind": "slow_link", "node": "node-3"}]}}
    assert httpx.patch(document, json=typo, timeout=60, auth=LOGINS[address]).status_code == 422
    assert not api(address, f"block_documents/{mock['id']}")["data"].get("faults")
    page.get_by_label("Node (Optional)", exact=True).fill("node-03")
    try:
        with page.expect_response(document):
            page.get_by_role("button", name="Save").click()
        night = start(address, "validate/nightly-mock")
        state = wait_for_state(address, night, "FAILED")
    finally:
        httpx.patch(
            document, json={"data": {"faults": []}}, timeout=60, auth=LOGINS[address]
        ).raise_for_status()
    assert (state["name"], "faulty: node-03" in state["message"]) == ("FoundFault", True)
    log = log_of(address, night, "Finished in state FoundFault")
    assert [line["level"] for line in log if line["message"].startswith("node-03 faulty")] == [30]
    assert "Traceback" not in as_text(log)
    page.goto(f"{address}/v2/runs")
    page.get_by_text("FoundFault").first.wait_for()
    page.goto(f"{address}/reports/{night}")
    assert page.locator("h1 .warning").all_inner_texts() == ["1 bad node"]


def reason_on_screen(page):
    reason = page.locator("form [role=alert]")
    box = reason.bounding_box()
    assert 0 <= box["y"] <= page.viewport_size["height"] - box["height"]
    return reason.inner_text()


def test_a_new_block_says_why_it_is_refused_and_the_next_save_saves(served, page):
    address = served[2]
    page.goto(f"{address}/v2/blocks/catalog/slurm-cluster/create")
    page.get_by_label("Name", exact=True).fill("corrected")
    page.get_by_label("Workdir", exact=True).fill("/shared")
    user, save = page.get_by_label("User (Optional)").first, page.get_by_role("button", name="Save")
    user.fill("me")
    save.click()
    assert "give ssh.host" in reason_on_screen(page)
    vague = page.get_by_text("Unknown error")
    vague.wait_for(state="attached")
    assert not vague.is_visible()
    user.fill("")
    save.click()
    page.wait_for_url("**/blocks/block/*")
    assert not page.get_by_text("Not saved").count()


def test_json_that_the_form_would_drop_is_refused(served):
    values = {"kind": "mock", "env": {"__prefect_kind": "json", "value": "{A: 1"}}
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        api(served[2], "ui/schemas/validate", {"schema": values, "values": values})
    assert refusal.value.response.json()["detail"].startswith("env: Invalid JSON")


def test_the_v1_form_shows_a_block_and_saves_it_with_its_provision(served, page):
    address = served[2]
    kind = api(address, "block_types/slug/slurm-cluster")["id"]
    (schema,) = api(address, "block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}})
    provision = {"kind": "hyperpod", "name": "pod", "region": "us-east-1", "zone": "use1-az4"}
    data = {"workdir": "/fsx", "time_limit": "2h", "provision": provision}
    new = {"name": "in-v1", "block_type_id": kind, "block_schema_id": schema["id"], "data": data}
    block = api(address, "block_documents/", new)["id"]
    page.goto(f"{address}/blocks/block/{block}/edit")
    page.locator(".schema-form-input", has_text="Workdir").locator("textarea").fill("/fsx/runs")
    page.get_by_role("button", name="Save").click()
    page.wait_for_url(f"**/{block}")
    saved = api(address, f"block_documents/{block}")["data"]
    assert {key: saved[key] for key in data} == data | {"workdir": "/fsx/runs"}


def test_cancelling_a_run_that_has_hardly_begun_logs_no_error(served):
    address = served[2]
    flow_run = start(address, "train-a-model/train-a-model", name="second-thoughts")
    wait_for_state(address, flow_run, "PENDING", "RUNNING")
    api(address, f"flow_runs/{flow_run}/set_state", {"state": {"type": "CANCELLING"}})
    wait_for_state(address, flow_run, "CANCELLED")
    log = log_of(address, flow_run, "Retry carries on")
    assert [line["message"] for line in log if line["level"] > 20] == []


def test_a_cancel_that_the_runner_missed_ends_the_run_all_the_same(served):
    folder, _, address = served
    deployment = api(address, "deployments/name/train-a-model/train-a-model")
    # The runner leaves a pending run alone, so the test starts the flow's process in its place.
    asked = {"parameters": {"name": "missed"}, "state": {"type": "PENDING"}}
    flow_run = api(address, f"deployments/{deployment['id']}/create_flow_run", asked)["id"]
    api(address, f"flow_runs/{flow_run}/set_state", {"state": {"type": "CANCELLING"}})
    env = os.environ | {
        "PREFECT_API_URL": f"{address}/api",
        "PREFECT_API_AUTH_STRING": ":".join(LOGINS[address]),
        "PREFECT__FLOW_RUN_ID": flow_run,
        "PREFECT__ENABLE_CANCELLATION_AND_CRASHED_HOOKS": "false",
    }
    subprocess.run([sys.executable, "-m", "prefect.engine"], cwd=folder, env=env, check=True, timeout=300)
    assert api(address, f"flow_runs/{flow_run}")["state"]["type"] == "CANCELLED"
    log = log_of(address, flow_run, "Retry carries on")
    assert [line["message"] for line in log if line["level"] > 20] == []
    assert not (folder / "runs/missed").exists()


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
        log = log_of(address, flow_run, "Cancelled job")
        assert [line["message"] for line in log if line["level"] > 20] == []
        assert "CRASHED" not in [task["state_type"] for task in of_flow_run(address, "task_runs", flow_run)]
        open_report(page, address, flow_run, "endless")
        assert page.title() == "endless: cancelled"
        assert "cancelled at step" in page.locator(".opening").inner_text()
        assert "<title>endless: cancelled" in Path(folder, "runs/endless/report.html").read_text()
        choose_action(page, address, flow_run, "Retry")
        logs = "runs/endless/train/ledger/0002-*/*.log"
        wait_for(lambda: any('"resumed"' in log.read_text() for log in folder.glob(logs)), 600)
        shown = cli("logs", *named, cwd=folder).stdout
        assert ("/0002-" in shown, "[resumed]" in shown, "[resumed] step=0" in shown) == (True, True, False)
        assert re.search(r"resumes from step [1-9]", as_text(log_of(address, flow_run, "resumes from")))

        def titles():
            return {each["key"]: each["description"] for each in of_flow_run(address, "artifacts", flow_run)}

        wait_for(lambda: titles()["endless-report"].endswith("running"))
        assert titles()["endless-stages"].endswith("running")
        assert len(titles()) == len(of_flow_run(address, "artifacts", flow_run))
        process.terminate()
        process.wait(120)
        assert training()["status"] == "running"
        with closing(sqlite3.connect(folder / "prefect/prefect.db")) as database:
            said = "SELECT s.name, s.message FROM flow_run r JOIN flow_run_state s ON s.id = r.state_id"
            state, message = database.execute(f"{said} WHERE r.id = ?", [flow_run]).fetchone()
        assert state == "Unfollowed"
        assert "`pretrain-flows cancel endless --cluster mock-cluster/mock`" in message
    finally:
        cli("cancel", *named, cwd=folder)
