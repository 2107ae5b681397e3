import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tasks.reporting.charts import draw
from tasks.reporting.console import printable
from tasks.reporting.views import HeatMap, LineChart, Table, Text
from tasks.runs.html import render_report

HOSTILE = '<img src=x onerror="alert(1)"> **b** [a](http://x) `c` | & _d_'
VIEWS = [
    Table(key="a", title=HOSTILE, rows=[{HOSTILE: HOSTILE, "n": 1234, "x": None}]),
    Text(key="b", title=HOSTILE, text=HOSTILE),
    LineChart(
        key="c", title=HOSTILE, x_label=HOSTILE, y_label="y", series={HOSTILE: [(1, 2), (2, float("nan"))]}
    ),
    HeatMap(key="d", title=HOSTILE, unit=HOSTILE, cells=[(HOSTILE, "b", 3.0)]),
]


def test_text_stays_text_in_the_report(mock_run):
    run = mock_run(name="<img src=x>")
    run.report.of("train").headline("sample", HOSTILE, label=HOSTILE)
    for view in VIEWS:
        run.report.of("train").publish(view)
    page = render_report(run.files, run.report.state)
    assert "<img" not in page
    assert page.count("&lt;img") > 10
    assert Path(run.dir, "views/train.c.json").exists()


@pytest.mark.parametrize(
    "view", [*VIEWS[2:], LineChart(key="e", title="", x_label="", y_label="", series={})]
)
def test_a_chart_is_well_formed(view):
    assert ElementTree.fromstring(draw(view))[0].text == (view.title or None)


@pytest.mark.slow
def test_text_stays_text_in_markdown():
    from tasks.reporting.prefect_artifacts import as_markdown_text

    [inline] = [token for token in MarkdownIt().parse(as_markdown_text(HOSTILE)) if token.type == "inline"]
    assert [(child.type, child.content) for child in inline.children] == [("text", HOSTILE)]


def test_a_log_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\x1b]0;title\x07b\n") == "a]0;titleb\n"
