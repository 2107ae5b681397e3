"""The live table of `runs --watch`."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from blocks.cluster import Connection
from blocks.settings import ClusterSettings
from jobs.contract.errors import TransientError
from jobs.contract.settings import format_duration, format_money
from tasks.reporting.console import new_console, print_rows, printable, rows_as_table
from tasks.reporting.summary import Row
from tasks.runs.listing import Listed, list_runs, loss_curves

_BARS, _PLAIN_BARS, _SPARKLINE_WIDTH = "▁▂▃▄▅▆▇█", "_.-=*#", 10
_MOCK_SECONDS, _REAL_SECONDS = 2, 10
"""Between looks. Each asks the scheduler, which many users share."""
_MOST_ROWS = 100
_FIRST_TO_GO = ("GPUs", "goodput", "tokens/s", "cost")


class Look(NamedTuple):
    rows: list[Row]
    runs: int
    """How many there are in all."""
    problem: str = ""

    def heading(self, shown: int) -> str:
        if self.problem:
            return printable(f"This is out of date, since the cluster doesn't answer: {self.problem}")
        return f"{shown} of {self.runs} runs, at {time.strftime('%X')}. Ctrl-C ends the watching."


def watch_runs(cluster: ClusterSettings, connection: Connection) -> None:
    """Until Ctrl-C. Where nothing can be redrawn, the table is printed again whenever it has changed."""
    console, printed = new_console(stderr=False), None
    bars = _PLAIN_BARS if console.options.ascii_only else _BARS
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        for look in _looks(cluster, connection, bars):
            if console.is_terminal and not console.is_dumb_terminal:
                live.update(screen(look, console), refresh=True)
            elif look != printed:
                printed = look
                console.print(f"\n{look.heading(len(look.rows))}")
                if look.rows:
                    print_rows(look.rows, console)


def _looks(cluster: ClusterSettings, connection: Connection, bars: str) -> Iterator[Look]:
    """A cluster that doesn't answer leaves the last rows standing."""
    look = Look([], 0)
    while True:
        try:
            found = list_runs(connection, cluster.workdir, cluster.node_hour_price, sized=False)
            first = sorted(found, key=lambda run: (run.state != "running", _place(run)))[:_MOST_ROWS]
            curves = loss_curves(connection.files, cluster.workdir, [run.name for run in first])
            look = Look([watched_row(run, curves.get(run.name, []), bars) for run in first], len(found))
        except TransientError as error:
            look = look._replace(problem=str(error))
        yield look
        time.sleep(_MOCK_SECONDS if cluster.simulated else _REAL_SECONDS)


def _place(run: Listed) -> str | float:
    """Live runs all keep changing, and would swap their rows if they went by age."""
    return run.name if run.state == "running" else run.age_seconds


def screen(look: Look, console: Console) -> RenderableType:
    """Each run gets one line. A narrow terminal does without some columns, and no number is cut."""
    rows = look.rows[: max(1, console.height - 3)]
    heading = Text(
        look.heading(len(rows)), "red" if look.problem else "dim", no_wrap=True, overflow="ellipsis"
    )
    if not rows:
        return heading
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    for dropped in (*_FIRST_TO_GO, None):
        table = rows_as_table([{column: row[column] for column in columns} for row in rows])
        if console.measure(table, options=console.options.update_width(10_000)).maximum <= console.width:
            break
        columns = [column for column in columns if column != dropped]
    return Group(heading, table)


def watched_row(run: Listed, losses: Sequence[float], bars: str = _BARS) -> Row:
    is_elsewhere = run.stage not in ("", "train")
    loss = (
        []
        if run.loss is None
        else [f"{run.loss:.3f}", sparkline([*losses, run.loss] if losses else [], bars)]
    )
    return {
        "name": run.name,
        "state": f"{run.state} {run.stage}" if is_elsewhere else run.state,
        "step": _progress(run),
        "loss": " ".join(loss).strip(),
        "tokens/s": None if run.tokens_per_second is None else round(run.tokens_per_second),
        "goodput": "" if run.goodput is None else f"{run.goodput:.0%}",
        "cost": "" if run.cost is None else format_money(run.cost),
        "left": format_duration(run.seconds_left) if run.seconds_left else "",
        "GPUs": _gpus(run.gpus or {}),
    }


def _progress(run: Listed) -> str:
    if run.step is None:
        return ""
    return f"{run.step:,}" + (f" ({100 * run.step // run.max_steps}%)" if run.max_steps else "")


def _gpus(figures: dict[str, float | bool]) -> str:
    units = {"use": "%", "memory_gib": "GiB", "temperature": "°C", "power": "W"}
    parts = [f"{figures[name]:.0f}{unit}" for name, unit in units.items() if name in figures]
    return " ".join(["simulated"] * bool(figures.get("simulated")) + parts)


def sparkline(values: Sequence[float], bars: str = _BARS) -> str:
    values = [value for value in values if math.isfinite(value)]
    count = min(_SPARKLINE_WIDTH, len(values))
    means = [fmean(values[n * len(values) // count : (n + 1) * len(values) // count]) for n in range(count)]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(bars[round((mean - low) / (high - low or 1) * (len(bars) - 1))] for mean in means)
