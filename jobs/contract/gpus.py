"""What each node tells of its GPUs while it trains. It is only shown, and nothing is decided from it."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel

from jobs.contract.records import Record

GPUS_FOLDER = "gpus"
"""In the attempt's folder, with a file for each node."""


class GpuReading(BaseModel):
    """A value is None where the GPU doesn't give it."""

    index: int = 0
    """As `nvidia-smi` numbers it."""
    use: float | None = None
    memory_gib: float | None = None
    temperature: float | None = None
    power: float | None = None


class Measure(NamedTuple):
    title: str
    unit: str
    combine: Callable[[Sequence[float]], float]
    """How the values of all GPUs become one."""


MEASURES = {
    "use": Measure("GPU use", "%", fmean),
    "memory_gib": Measure("GPU memory", "GiB", max),
    "temperature": Measure("GPU temperature", "°C", max),
    "power": Measure("GPU power", "W", fmean),
}


class NodeGpus(Record):
    node: str
    time: float
    simulated: bool = False
    gpus: list[GpuReading]
    """Each GPU's medians over the last minutes, so that a save or a start doesn't stand for training."""


def report_seconds(nodes: int) -> float:
    """The pause between a node's reports. The shared disk gets at most ten a second from any job."""
    return max(30.0, nodes / 10)


def still_training(reports: Sequence[NodeGpus]) -> list[NodeGpus]:
    """Leave out the nodes that have fallen silent, such as one that a spare has replaced."""
    oldest = max((each.time for each in reports), default=0) - 3 * report_seconds(len(reports))
    return [each for each in reports if each.time >= oldest]


def values_of(readings: Iterable[GpuReading], measure: str) -> list[float]:
    return [value for each in readings if (value := getattr(each, measure)) is not None]


def overall(reports: Sequence[NodeGpus]) -> dict[str, float]:
    """The mean use and power, and the highest memory and temperature, of all GPUs."""
    gpus = [gpu for report in reports for gpu in report.gpus]
    return {
        name: round(measure.combine(values), 1)
        for name, measure in MEASURES.items()
        if (values := values_of(gpus, name))
    }
