"""The nodes' samples of their GPUs, as the stage's output and as heat maps."""

from contextlib import suppress
from statistics import median

from jobs.contract.errors import PretrainError
from jobs.contract.gpus import GPUS_FOLDER, MEASURES, NodeGpus, overall, still_training, values_of
from tasks.reporting.views import HeatMap
from tasks.runtime.context import Context
from tasks.runtime.ledger import read_whole
from tasks.runtime.work import Attempt

_MOST_NODES = 32


def publish_gpus(ctx: Context, attempt: Attempt) -> None:
    files, folder = ctx.run.files, f"{attempt.job.folder}/{GPUS_FOLDER}"
    with suppress(PretrainError):
        paths = [f"{folder}/{name}" for name in files.list(folder) if not name.startswith(".")]
        if reports := still_training(list(read_whole(files, paths, NodeGpus).values())):
            ctx.outputs(gpus=overall(reports) | {"simulated": reports[0].simulated})
            for view in filter(lambda view: view.cells, (heat_map(reports, name) for name in MEASURES)):
                ctx.report.publish(view)


def heat_map(reports: list[NodeGpus], measure: str) -> HeatMap:
    """A large job shows the nodes that are furthest from the median, since those are what one looks for."""
    usual = median(values_of((gpu for each in reports for gpu in each.gpus), measure) or [0])

    def oddness(report: NodeGpus) -> float:
        return max((abs(value - usual) for value in values_of(report.gpus, measure)), default=0)

    shown = sorted(sorted(reports, key=oddness)[-_MOST_NODES:], key=lambda each: each.node)
    title, unit, _ = MEASURES[measure]
    title += f": the {len(shown)} least typical of {len(reports):,} nodes" * (len(shown) < len(reports))
    return HeatMap(
        key=f"train-gpu-{measure.partition('_')[0]}",
        title=title + " (simulated)" * reports[0].simulated,
        unit=unit,
        usual=usual,
        cells=[
            (report.node, str(gpu.index), value)
            for report in shown
            for gpu in report.gpus
            if (value := getattr(gpu, measure)) is not None
        ],
    )
