"""What the report opens with, and what `status` says of the same."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from blocks.job import JobRef
from blocks.mock.settings import MockSettings
from flows.cli.runs import print_standing
from jobs.contract.failures import Failure
from tasks.reporting.summary import facts_of
from tasks.runs.html import render_report
from tasks.runs.opening import open_run
from tasks.runs.status import standing
from tasks.runtime.cost import cost_of, spans_of
from tasks.runtime.work import Attempt, Outcome
from tasks.settings import RunSettings
from tests.runtime.shell_work import download, shell_work, tokenize

TRAINED = {
    "goodput": 0.9,
    "seconds": 1000,
    "useful_seconds": 900,
    "lost_seconds": {"queue": 0, "start_up": 30, "repeated_steps": 70},
    "spare_node_hours": 0.25,
    "replaced_nodes": ["node-<1>"],
}


def enter(run, folder, job, nodes, started, ended):
    ledger, reference = run.ledger(folder), JobRef(id=job, name=job, folder=folder, elements=(0,))
    attempt = Attempt(number=ledger.head().number + 1, records="r", job=reference, submitted=1, gpus=16)
    endings = {0: Failure(kind="cancelled", cause="cancelled", nodes=nodes)}
    ledger.close(ledger.claim(attempt), Outcome(endings=endings, started=started, ended=ended))


def test_prepared_data_counts_for_the_run_that_made_it_even_after_that_has_carried_on(tmp_path):
    cluster = MockSettings(workdir=str(tmp_path))

    def jobs_of(name):
        with open_run(RunSettings(name=name), cluster) as run:
            shared = shell_work(SimpleNamespace(dir=run.data_dir))
            download(run, shared)
            tokenize(run, shell_work(run))
        return [span.job for span in spans_of(run.files, standing(cluster.connect(), run.dir))]

    assert jobs_of("first") == ["1", "2"]
    assert jobs_of("second") == ["3"]
    assert jobs_of("first") == ["1", "2"]
    assert "in 1 job<" in (tmp_path / "second/report.html").read_text()


def test_the_queue_costs_nothing_and_evaluations_beside_training_do(mock_run):
    run = mock_run()
    run.report.of("train").ledger(folder := f"{run.dir}/train/ledger")
    enter(run, folder, "never started", (), None, 9000)
    enter(run, folder, "waited", ("a", "b"), 7200, 9000)
    enter(run, f"{run.dir}/evaluate/held-out-1/ledger", "aside", ("c",), 3600, 7200)
    assert cost_of(spans_of(run.files, run.report.state)) == (2, 24)


def test_goodput_and_replaced_nodes_are_in_the_opening_and_in_status(mock_run, capsys):
    run = mock_run()
    connection = run.cluster.connect()
    assert standing(connection, run.dir).summary()["goodput"] is None
    run.report.of("validate").headline("nodes", "8 of 8 nodes healthy", section="nodes")
    run.report.of("train").outputs(TRAINED)
    run.report.changed()
    state = standing(connection, run.dir)
    print_standing(state, as_json=True)
    assert json.loads(capsys.readouterr().out).items() >= TRAINED.items()
    print_standing(state, as_json=False)
    text, opening = capsys.readouterr().out, render_report(run.files, state).partition("<h2>Stages")[0]
    assert "repeated steps 1m 10s, start-up 30s\n" in text
    assert "node-<1> failed in training; 8 of 8 passed" in text
    for words in ("90.0% of 16m 40s", "1m 10s", "0.25 node-hours"):
        assert (words in text, words in opening) == (True, True)
    assert "<dt>Replaced nodes</dt><dd>node-&lt;1&gt;" in opening
    assert "nodes healthy" not in text + opening


@pytest.mark.parametrize(
    ("cause", "excluded", "line"),
    [
        ("node_failed", ["n1", "n3"], "n1 failed in training; 7 of 8 passed the last validation"),
        ("node_failed", [], "1 node failure in training; 7 of 8 passed the last validation"),
        ("preempted", ["n3"], "7 of 8 nodes healthy"),
    ],
)
def test_the_headline_of_an_older_run_tells_of_a_node_that_died(mock_run, cause, excluded, line):
    report = mock_run().report
    report.of("validate").headline("nodes", "7 of 8 nodes healthy", section="nodes")
    report.of("validate").outputs({"nodes": {"n1": "healthy", "n3": "faulty"}})
    report.of("train").outputs({"interruptions": [{"cause": cause}], "excluded_nodes": excluded})
    assert facts_of(report.state)["nodes"].text == line


def test_a_long_run_has_a_report_before_it_ends(mock_run, monkeypatch):
    run, later = mock_run(), time.monotonic() + 61
    run.report.heartbeat()
    assert not (report := Path(run.dir, "report.html")).exists()
    with monkeypatch.context() as patched:
        patched.setattr(time, "monotonic", lambda: later)
        run.report.heartbeat()
    assert "Running, as of" in report.read_text()
