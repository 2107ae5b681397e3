"""What a stage can publish. The same view becomes a Prefect artifact and a part of the HTML report."""

from typing import Literal, NamedTuple

from pydantic import Field

from jobs.contract.records import Record
from tasks.reporting.facts import Facts, Section


class _View(Record):
    key: str = Field(pattern=r"^[a-z0-9-]+$")
    """Publishing the same key again replaces the view."""
    title: str


class Table(_View):
    kind: Literal["table"] = "table"
    rows: list[dict[str, str | int | float | None]]
    best: dict[str, float] = {}
    """The value to mark in each of these columns."""


class Text(_View):
    """Plain text. It is never read as Markdown or HTML."""

    kind: Literal["text"] = "text"
    text: str


class LineChart(_View):
    kind: Literal["line_chart"] = "line_chart"
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]
    """The points of each line. `compare` matches the lines of different runs by their names."""


class HeatMap(_View):
    kind: Literal["heat_map"] = "heat_map"
    unit: str
    cells: list[tuple[str, str, float]]
    """Row, column and value. Pairs that weren't measured are left out."""
    usual: float | None = None
    """What cells are coloured against. Without it, the cells are pairs of nodes, and more is better."""


View = Table | Text | LineChart | HeatMap


class Page(NamedTuple):
    """A run's report."""

    title: str
    opening: dict[Section, Facts]
    """The facts that the report opens with."""
    path: str
    """Where the report is on the cluster."""
    html: str
