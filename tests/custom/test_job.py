"""A command of the user's own, as a job in a flow and as a stage of a run file."""

import json
import os
from pathlib import Path

import pytest
import yaml

from blocks.mock.settings import MockSettings
from flows.pipeline import check_offline, run_pipeline
from flows.run_file import read_run_file
from jobs.contract.errors import Cancelled, Mistake
from tasks.custom import job
from tasks.runs.control import cancel_run
from tasks.runs.opening import open_run
from tasks.runtime.failures import GaveUp
from tasks.settings import RunSettings
from tests.clusters.kubernetes.fixtures import kubernetes, kubernetes_lab  # noqa: F401
from tests.clusters.slurm.fixtures import slurm, slurm_session  # noqa: F401
from tests.conftest import wait_for

HOSTILE = "$(touch ran) 'a' \"b\" `c` {os.sep} ${x.y}\n; ü"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lib").mkdir()
    Path("lib/weights.bin").write_bytes(bytes(range(256)))
    Path("copy.sh").write_text(
        '#!/bin/sh\ncp lib/weights.bin "$PF_OUTPUT"; printf %s "$1" >"$PF_OUTPUT/$PF_NODE_RANK"'
    )
    Path("copy.sh").chmod(0o755)


def sh(script):
    return ["sh", "-c", script]


@pytest.mark.parametrize(
    "kind",
    [
        "mock",
        pytest.param("slurm", marks=pytest.mark.slurm),
        pytest.param("kubernetes", marks=pytest.mark.kubernetes),
    ],
)
def test_it_gets_its_files_and_arguments_on_each_node(kind, request, tmp_path):
    cluster = (
        MockSettings(workdir=str(tmp_path)) if kind == "mock" else request.getfixturevalue(kind).settings()
    )
    with open_run(RunSettings(name='a "b" ü'), cluster) as run:
        output = job(run, "copy", ["./copy.sh", HOSTILE], files=["copy.sh", Path("lib")], nodes=2)
        found = {name: run.files.read(f"{output.folder}/{name}") for name in run.files.list(output.folder)}
    assert found == {"weights.bin": bytes(range(256)), "0": HOSTILE.encode(), "1": HOSTILE.encode()}
    assert run.report.state.stages["copy"].outputs == {"folder": output.folder}


def test_it_is_cached_by_its_command_files_and_inputs(mock_run, tmp_path):
    def folder_of(word="a", **options):
        return job(mock_run(), "copy", ["./copy.sh", word], files=["copy.sh", "lib"], **options).folder

    first = folder_of()
    assert folder_of(resources={"cpus": 1}) == first
    Path("data.txt").write_text("old")
    folders = [first, folder_of("b"), folder_of(inputs=["data.txt"])]
    Path("data.txt").write_text("newer")
    folders += [folder_of(inputs=["data.txt"]), folder_of(inputs=[job(mock_run(), "other", ["true"])])]
    Path("lib/weights.bin").write_text("edited")
    assert len({*folders, folder_of()}) == 6


def test_a_retry_starts_with_an_empty_folder(mock_run, tmp_path):
    script = (
        f'echo line >>"$PF_OUTPUT/out"; [ -e {tmp_path}/tried ] || {{ touch {tmp_path}/tried; exit 75; }}'
    )
    run = mock_run()
    assert Path(job(run, "flaky", sh(script)).folder, "out").read_text() == "line\n"
    assert run.report.state.stages["flaky"].attempts == 2


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (sh("echo no such layer; exit 3"), {}, r"(?s)^probe: job 1 failed with exit code 3.*no such layer"),
        (sh('[ "$PF_NODE_RANK" = 0 ] || { sleep 0.5; exit 4; }'), {"nodes": 2}, "exit code 4"),
        (["no-such-program"], {}, "no-such-program: not found"),
        ("python probe.py", {}, "run: should be a valid list"),
        (["true"], {"files": ["prob.py"]}, "can't read prob.py"),
        (["true"], {"resources": {"cpu": 1}}, 'Did you mean "cpus"'),
        (["true"], {"inputs": ["absent"]}, "inputs: there is no"),
    ],
)
def test_an_error_names_its_cause(mock_run, command, options, message):
    with pytest.raises(Mistake, match=message):
        job(mock_run(), "probe", command, **options)


@pytest.mark.parametrize("name", ["train", "../up", ""])
def test_a_name_that_cannot_be_a_stage_is_refused(mock_run, name):
    run = mock_run(stages=["download"])
    with pytest.raises(Mistake, match="name: "):
        job(run, name, ["true"])
    assert not run.report.state.stages.get(name) or run.report.state.stages[name].status == "skipped"


def test_too_much_to_send_is_refused_unread(mock_run):
    with open("large", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(Mistake, match="at most 2,000 files and 64 MiB"):
        job(mock_run(), "probe", ["true"], files=["large"])


def test_a_program_that_exits_with_0_at_its_time_limit_is_not_done(mock_run):
    script = "trap 'exit 0' TERM; while :; do sleep 0.1; done"
    with pytest.raises(GaveUp, match="time limit"):
        job(mock_run(retries=0), "slow", sh(script), resources={"time_limit": "1s"})


def test_cancel_and_logs_reach_it(mock_run, cli):
    run = mock_run()
    future = job.submit(run, "long-probe", sh("echo began; sleep 600"))
    wait_for(lambda: any(path.read_text() for path in Path(run.dir).rglob("0.log")))
    assert "began" in cli("logs", "--stage", "long-probe").stdout
    assert cancel_run(run.cluster, run.cluster.connect(), run.dir) == ["1"]
    with pytest.raises(Cancelled):
        future.result()


def run_file(*stages, **settings):
    """In a folder of its own, with the files beside it."""
    Path("project").mkdir(exist_ok=True)
    Path("project/count.sh").write_text('echo "$@" >"$PF_OUTPUT/said"')
    values = {
        "stages": ["tokenize"],
        "data": {"source": "synthetic"},
        "custom_stages": list(stages),
        **settings,
    }
    Path("project/run.yaml").write_text(yaml.safe_dump(values))
    return Path("project/run.yaml")


COUNT = {
    "name": "count",
    "after": "tokenize",
    "run": ["sh", "count.sh", "n={tokenize.tokens}", HOSTILE],
    "files": ["count.sh"],
}
COPY = {"name": "copy", "after": "count", "run": ["sh", "-c", 'cp "$0/said" "$PF_OUTPUT"', "{count.folder}"]}


def pipeline(path, *assignments):
    return run_pipeline(
        read_run_file(path, assignments)[0], MockSettings(workdir=os.path.abspath("runs"))
    ).stages


def test_custom_stages_follow_their_stages_and_take_their_outputs():
    path = run_file(COUNT, COPY)
    with pytest.raises(Mistake, match=r"(?s)copy: it needs the output of count.*Add count"):
        pipeline(path, "stages=copy")
    first = pipeline(path)
    assert Path(first["copy"].outputs["folder"], "said").read_text().startswith("n=0 $(touch ran)")
    assert [pipeline(path)[name].status for name in ("count", "copy")] == ["cached", "cached"]
    assert [pipeline(path, "stages=copy")[name].status for name in ("count", "copy")] == ["skipped", "cached"]
    Path("project/count.sh").write_text('echo edited >"$PF_OUTPUT/said"')
    assert Path(pipeline(path)["copy"].outputs["folder"], "said").read_text() == "edited\n"


def test_a_custom_stage_that_fails_fails_the_run():
    with pytest.raises(Mistake, match=r"^count: job 1 failed"):
        pipeline(run_file(COUNT | {"run": ["false"]}, COPY))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"after": "tokenise"}, 'Did you mean "tokenize"'),
        ({"after": "count"}, 'after: "count" is not one of'),
        ({"name": "train"}, "built-in stage"),
        ({"run": ["{convert.model}"]}, 'convert has no output "model". Did you mean "model_dir"'),
        ({"run": ["{covert.model_dir}"]}, 'no stage "covert" comes before it. Did you mean "convert"'),
        ({"files": ["cont.sh"]}, r"custom_stages: count: files: can't read .*project/cont.sh"),
    ],
)
def test_a_bad_custom_stage_is_refused_before_any_job(change, message):
    with pytest.raises(Mistake, match=message):
        check_offline(read_run_file(run_file(COUNT | change))[0], MockSettings())


def test_a_dry_run_shows_the_job_with_its_own_resources(cli):
    Path("slurm.yaml").write_text("{kind: slurm, workdir: /fsx/runs, gpus_per_node: 8, partition: gpu}")
    path = run_file(COUNT | {"resources": {"partition": "cpu", "time_limit": "5m"}})
    sections = json.loads(cli("pretrain", path, "--cluster", "slurm.yaml", "--dry-run", "--json").stdout)[
        "sections"
    ]
    [script] = [each["text"] for each in sections if each["title"].startswith("count: job")]
    assert "--partition=cpu" in script
    assert "--gpus" not in script
    assert not Path("runs").exists()
