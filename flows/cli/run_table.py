"""The live table of `runs --watch`."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import fmean

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from blocks.cluster import Connection
from blocks.settings import ClusterSettings
from jobs.contract.errors import TransientError
from jobs.contract.settings import format_duration, format_money
from tasks.reporting.console import new_console, print_rows, printable, rows_as_table
from tasks.reporting.summary import Row
from tasks.runs.listing import Listed, list_runs, loss_curves

_BARS, _SPARKLINE_WIDTH = "▁▂▃▄▅▆▇█", 10
_MOCK_SECONDS, _REAL_SECONDS = 2, 10
"""Between looks. Each asks the scheduler, which many users share."""
_MOST_PLAIN_ROWS = 50


def watch_runs(cluster: ClusterSettings, connection: Connection) -> None:
    """Until Ctrl-C. Where the output is no terminal, the table is printed again whenever it has changed."""
    console, shown = new_console(stderr=False), list[Row]()
    most = max(1, console.height - 4) if console.is_terminal else _MOST_PLAIN_ROWS
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        for rows, footer in _looks(cluster, connection, most):
            if console.is_terminal:
                live.update(_screen(rows, footer), refresh=True)
            elif rows and rows != shown:
                print_rows(shown := rows, console)
                console.print(footer, end="\n\n")


def _looks(cluster: ClusterSettings, connection: Connection, most: int) -> Iterator[tuple[list[Row], str]]:
    """The rows and the line below them. A cluster that doesn't answer leaves the last rows standing."""
    rows: list[Row] = []
    while True:
        try:
            found = list_runs(connection, cluster.workdir, cluster.node_hour_price, sized=False)
            first = sorted(found, key=lambda run: (run.state != "running", _place(run)))[:most]
            curves = loss_curves(connection.files, cluster.workdir, [run.name for run in first])
            rows = [watched_row(run, curves.get(run.name, [])) for run in first]
            yield (
                rows,
                f"{len(rows)} of {len(found)} runs, at {time.strftime('%X')}. Ctrl-C ends the watching.",
            )
        except TransientError as error:
            yield rows, printable(f"This is out of date, since the cluster doesn't answer: {error}")
        time.sleep(_MOCK_SECONDS if cluster.simulated else _REAL_SECONDS)


def _place(run: Listed) -> str | float:
    """Live runs all keep changing, and would swap their rows if they went by age."""
    return run.name if run.state == "running" else run.age_seconds


def _screen(rows: list[Row], footer: str) -> RenderableType:
    used = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    table = rows_as_table([{column: row[column] for column in used} for row in rows]) if rows else Text()
    return Group(table, Text(footer, "dim"))


def watched_row(run: Listed, losses: Sequence[float]) -> Row:
    is_elsewhere = run.stage not in ("", "train")
    loss = [] if run.loss is None else [f"{run.loss:.3f}", sparkline([*losses, run.loss] if losses else [])]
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


def sparkline(values: Sequence[float]) -> str:
    values = [value for value in values if math.isfinite(value)]
    count = min(_SPARKLINE_WIDTH, len(values))
    means = [fmean(values[n * len(values) // count : (n + 1) * len(values) // count]) for n in range(count)]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(_BARS[round((mean - low) / (high - low or 1) * (len(_BARS) - 1))] for mean in means)
