"""From the losses of a ladder's runs to a forecast, and its plot."""

import math

from blocks.cluster import Files
from jobs.contract.errors import Mistake
from tasks.forecast.ladder import POINTS, Ladder
from tasks.forecast.law import extrapolate
from tasks.reporting.charts import draw
from tasks.reporting.views import LineChart, Table, Text
from tasks.runs.html import template
from tasks.runtime.ledger import Ledger
from tasks.train.attempt_metrics import read_attempts
from tasks.train.forecast import Expected, Forecast, Measured

_PLOTTED = 40


def predict(files: Files, workdir: str, ladder: Ladder) -> Forecast:
    """A law is fitted to each tenth of the runs. The last gives the final loss."""
    target, rungs = ladder.target, ladder.rungs
    compute = [each.parameters * each.tokens / (target.parameters * target.tokens) for each in rungs.values()]
    curves = [_losses(files, f"{workdir}/{name}", each.train["max_steps"]) for name, each in rungs.items()]
    points = [point for point in range(1, POINTS + 1) if all(point in curve for curve in curves)]
    if POINTS not in points:
        raise Mistake(
            "forecast: a run of the ladder has no validation loss. Give train.split a larger share."
        )
    fits = {point: extrapolate(compute, [curve[point] for curve in curves]) for point in points}
    law, smallest = fits[POINTS].law, min(compute)
    return Forecast(
        key=ladder.key,
        steps=ladder.steps,
        curve=[
            Expected(progress=point / POINTS, loss=fit.law.loss(1), low=fit.low, high=fit.high)
            for point, fit in fits.items()
        ],
        ladder=[
            Measured(
                run=name,
                parameters=rung.parameters,
                tokens=rung.tokens,
                compute=share,
                loss=curve[POINTS],
                fitted=law.loss(share),
            )
            for (name, rung), share, curve in zip(rungs.items(), compute, curves, strict=True)
        ],
        law=[
            (share, law.loss(share))
            for share in (smallest ** (1 - n / _PLOTTED) for n in range(_PLOTTED + 1))
        ],
        share=round(sum(each.flops for each in rungs.values()) / target.flops, 4),
        doubt=fits[POINTS].doubt,
    )


def _losses(files: Files, run_dir: str, steps: int) -> dict[int, float]:
    """A run's validation losses, by their number."""
    attempts = read_attempts(files, Ledger(files, f"{run_dir}/train/ledger"))
    losses = {step: loss for each in attempts for step, loss in each.metrics.validation_losses.items()}
    return {step * POINTS // steps: loss for step, loss in losses.items()}


def render_forecast(name: str, forecast: Forecast) -> str:
    final = forecast.final
    series = {
        "ladder": [(math.log10(each.compute), each.loss) for each in forecast.ladder],
        "law": [(math.log10(share), loss) for share, loss in forecast.law],
        "interval": [(0.0, final.low), (0.0, final.high)],
    }
    views = [
        Text(key="forecast", title="Forecast", text=forecast.in_words()),
        LineChart(
            key="law",
            title="Scaling law",
            x_label="log10 of the share of the run's compute",
            y_label="loss",
            series=series,
        ),
        LineChart(
            key="curve",
            title="The run's validation loss",
            x_label="step",
            y_label="loss",
            series=forecast.lines(),
        ),
        Table(key="ladder", title="Ladder", rows=forecast.rows()),
    ]
    return template("comparison.html").render(views=views, title=f"Forecast for {name}", draw=draw)
