"""The display that is the terminal: a live line where there is one, and a few plain lines where not."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from jobs.contract.settings import format_duration
from tasks.reporting.facts import Fact, Facts
from tasks.reporting.report import Display
from tasks.reporting.state import RunState, StageState
from tasks.reporting.summary import Row, facts_of, stage_rows

_STYLES = {"done": "green", "cached": "cyan", "running": "blue", "failed": "red", "cancelled": "yellow"}
_STYLES["interrupted"] = "yellow"
_FIRST_PLAIN_SECONDS = 5.0
_MOST_PLAIN_SECONDS = 300.0


def printable(text: str) -> str:
    """Text from logs and models, without the control characters that a terminal would obey."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def new_console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def shortened(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}/")


class ConsoleDisplay(Display):
    """Progress goes to standard error, which leaves standard output to the result."""

    def __init__(self, stamped: bool = False) -> None:
        """`stamped` lines begin with the time, for a log."""
        self._stamped = stamped
        self.state: RunState | None = None
        self._console = new_console(stderr=True)
        self._statuses: dict[str, str] = {}
        self._rows: dict[str, TaskID] = {}
        self._began = self._printed_at = time.monotonic()
        self._live = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:<9}"),
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[text]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=5,
            redirect_stdout=False,
        )

    def changed(self, state: RunState) -> None:
        self.state = state
        for name, stage in state.stages.items():
            before, self._statuses[name] = self._statuses.get(name), stage.status
            if stage.status == "running" and before != "running":
                self._begin(name)
            elif stage.status != "running" and before == "running":
                self._end(name, stage)

    def progress(self, stage: str, fraction: float | None, text: str) -> None:
        now = time.monotonic()
        if stage in self._rows:
            total = None if fraction is None else 1.001  # Rich stops the clock of a full bar.
            self._live.update(self._rows[stage], total=total, completed=fraction or 0, text=printable(text))
        elif now - self._printed_at > min(
            _MOST_PLAIN_SECONDS, _FIRST_PLAIN_SECONDS + (now - self._began) / 10
        ):
            self._printed_at = now
            self._line(stage, text if fraction is None else f"{fraction:4.0%}  {text}")

    def note(self, stage: str, text: str) -> None:
        self._line(stage, text)

    def warn(self, stage: str, text: str) -> None:
        self._line(stage, text, "yellow")

    def failed(self, stage: str, text: str) -> None:
        # The error ends the output, but other stages may put that off for hours.
        if any(status == "running" for name, status in self._statuses.items() if name != stage):
            self._line(stage, text.removeprefix(f"{stage}: ").partition("\n")[0], "red")

    def close(self) -> None:
        if self._rows:
            self._rows.clear()
            self._live.stop()

    def _begin(self, stage: str) -> None:
        self._began = self._printed_at = time.monotonic()
        if self._console.is_terminal:
            self._rows[stage] = self._live.add_task(stage, total=None, text="")
            self._live.start()

    def _end(self, name: str, stage: StageState) -> None:
        if name in self._rows:
            self._live.remove_task(self._rows.pop(name))
            if not self._rows:
                self._live.stop()
        if stage.status != "skipped":
            took = f" in {format_duration(stage.seconds)}" if stage.status == "done" else ""
            self._line(name, stage.status + took, _STYLES.get(stage.status, ""))

    def _line(self, stage: str, text: str, style: str = "") -> None:
        indented = printable(text).replace("\n", "\n" + " " * 11)
        stamp = time.strftime("%Y-%m-%d %H:%M:%SZ ", time.gmtime()) if self._stamped else ""
        self._console.print(Text.assemble(stamp, (f"{stage:<10} ", "bold"), (indented, style)))


def print_rows(rows: Sequence[Row], console: Console) -> None:
    _print_unwrapped(rows_as_table(rows), console)


def rows_as_table(rows: Sequence[Row]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in rows[0]:
        is_number = any(isinstance(row[column], int | float) for row in rows)
        table.add_column(Text(printable(column)), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        cells = (
            f"{v:,.4g}" if isinstance(v, float) else f"{v:,}" if isinstance(v, int) else v or ""
            for v in row.values()
        )
        table.add_row(*(Text(printable(cell), _STYLES.get(cell, "")) for cell in cells))
    return table


def _print_unwrapped(table: Table, console: Console) -> None:
    """A path that was wrapped to fit couldn't be copied."""
    for line in console.render_lines(table, console.options.update_width(10_000), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def print_summary(state: RunState, console: Console, label: str = "", live: Facts | None = None) -> None:
    """Print the table of stages and the run's facts.

    `label` takes the place of the run's status. The `live` facts come first, and replace stored ones.
    """
    label = label or state.status
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in ("stage", "status", "time", "output"):
        table.add_column(column, justify="right" if column == "time" else "left")
    for row in stage_rows(state, shortened):
        status = Text(str(row["status"]), _STYLES.get(str(row["status"]).split()[0], "dim"))
        table.add_row(str(row["stage"]), status, str(row["time"]), Text(printable(str(row["output"]))))
    console.print(
        Text.assemble("\n", (printable(state.name), "bold"), ": ", (label, _STYLES.get(label, "blue")))
    )
    _print_unwrapped(table, console)
    facts = dict(live or {})
    facts |= {key: fact for key, fact in facts_of(state).items() if key not in facts}
    if state.report:
        facts["report"] = Fact(label="Report", text=shortened(state.report))
    width = max((len(fact.label) for fact in facts.values()), default=0) + 2
    console.print()
    for fact in facts.values():
        text = " ".join(printable(fact.text).split())
        console.print(Text.assemble((f"{printable(fact.label):<{width}}", "bold"), text))
