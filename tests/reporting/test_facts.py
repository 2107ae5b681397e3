"""Facts are found by their keys and placed by their sections, whatever their labels say."""

import json
import re
import tarfile
from pathlib import Path

import pytest

from tasks.reporting.console import new_console, print_summary
from tasks.reporting.facts import Fact
from tasks.reporting.state import RunState, StageState
from tasks.reporting.summary import facts_of
from tasks.runs.html import render_report

ARCHIVES = sorted(Path(__file__).parents[1].glob("stored/*.tar.xz"))


def opening(files, state):
    """The labels and texts at the top of the report, by heading."""
    sections = re.findall(
        r"<section>\s*<h2>(.*?)</h2>(.*?)</section>", render_report(files, state), re.DOTALL
    )
    return {heading: dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", body)) for heading, body in sections}


def test_a_new_stage_places_its_own_fact(mock_run):
    run = mock_run()
    run.report.add_stage("quantize")
    run.report.of("quantize").headline("bits_per_weight", "4.5", section="model")
    stored = RunState.decode(run.report.state.encode(), "run.json")
    assert opening(run.files, stored)["The model"] == {"Bits per weight": "4.5"}


@pytest.mark.parametrize("label", ["Verlust", "Time lost", "Nodes", "Cached"])
def test_rewording_a_label_moves_nothing(mock_run, label):
    run = mock_run()
    run.report.of("train").headline("loss", "2.5", label=label, section="model")
    assert list(facts_of(run.report.state)) == ["loss"]
    assert opening(run.files, run.report.state)["The model"] == {label: "2.5"}


def test_a_live_fact_replaces_the_stored_one_of_its_key(mock_run, capsys):
    report = mock_run().report
    report.of("train").headline("interruptions", "stale", label="Restarts")
    live = {"interruptions": Fact(label="Interruptions", text="fresh")}
    print_summary(report.state, new_console(stderr=False), live=live)
    printed = capsys.readouterr().out
    assert ("fresh" in printed, "stale" in printed) == (True, False)


def test_json_gives_the_texts_by_label(mock_run):
    report = mock_run().report
    report.of("evaluate").headline("held_out_loss", "2.5", label="Held-out loss", section="model")
    stage = report.state.summary()["stages"]["evaluate"]
    assert (stage["headlines"], "facts" in stage) == ({"Held-out loss": "2.5"}, False)


def test_each_label_of_the_earlier_releases_keeps_its_place(mock_run):
    places = {
        "What happened": ["data", "curation", "rehearsal", "mirror"],
        "Where time was lost": ["useful steps", "interruptions", "skipped"],
        "Nodes": ["Nodes", "slowest"],
        "The model": ["loss", "validation", "Converted", "Held-out loss", "Sample"],
    }
    run = mock_run()
    headlines = {label: f"about {label}" for labels in places.values() for label in labels}
    state = RunState(name="old", run_dir=run.dir, stages={"train": StageState(headlines=headlines)})
    shown = opening(run.files, state)
    for heading, labels in places.items():
        assert {f"about {label}" for label in labels} <= set(shown[heading].values())


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.name)
def test_a_stored_run_keeps_all_its_facts(path):
    with tarfile.open(path) as archive:
        contents = [archive.extractfile(each).read() for each in archive if each.name.endswith("/run.json")]
    assert contents
    for content in contents:
        state = RunState.decode(content, "run.json")
        for name, stage in json.loads(content)["stages"].items():
            assert state.stages[name].headlines == stage["headlines"]
            assert facts_of(state).keys() >= state.stages[name].facts.keys()
