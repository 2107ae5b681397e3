"""Sample a node's GPUs through NVML, in a thread of a process that mostly waits.

NVML starts no CUDA context, so workers can still be forked. No error here reaches training.
"""

import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from jobs.contract.atomic import write_in_folder
from jobs.contract.events import emit
from jobs.contract.gpus import (
    GPUS_FOLDER,
    MEASURES,
    GpuReading,
    NodeGpus,
    overall,
    report_seconds,
    still_training,
    values_of,
)
from jobs.contract.placement import ATTEMPT, MOCK_DEFECTS, Placement

_SAMPLE_SECONDS, _KEPT_SAMPLES = 5.0, 60
_SIMULATED_GPUS = 8
_SIMULATED = {"use": 95, "memory_gib": 62, "temperature": 66, "power": 610}

Sample = Callable[[], list[GpuReading]]


def start_sampling(is_training: Callable[[], bool] = lambda: True) -> None:
    """Call once on each node. A spare's idle GPUs would pass for bad ones, hence `is_training`."""
    placement = Placement()
    if ATTEMPT in os.environ and (placement.gpus or MOCK_DEFECTS in os.environ):
        threading.Thread(target=_keep_sampling, args=(placement, is_training), daemon=True).start()


def _keep_sampling(placement: Placement, is_training: Callable[[], bool]) -> None:
    simulated = not placement.gpus
    try:
        sample = _simulated if simulated else open_nvml()
    except Exception as error:
        if not placement.node_rank:
            emit("note", text=f"The GPUs aren't sampled through nvidia-ml-py: {error}")
        return
    samples, due = deque[list[GpuReading]](maxlen=_KEPT_SAMPLES), 0.0
    while True:
        if not is_training():
            time.sleep(0.5)
            continue
        samples.append(sample())
        if (now := time.time()) >= due:
            due = now + report_seconds(placement.nodes)
            gpus = [_medians(readings) for readings in zip(*samples, strict=True)]
            _store(NodeGpus(node=placement.node, time=now, simulated=simulated, gpus=gpus))
        time.sleep(_SAMPLE_SECONDS)


def open_nvml() -> Sample:
    """Return the function that reads the GPUs which this job may use. A lost one hides no other."""
    import pynvml

    questions: dict[str, Callable[[Any], float]] = {
        "use": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory_gib": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used / 2**30,
        "temperature": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
        "power": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    }

    def ask(question: Callable[[Any], Any], index: int) -> Any:
        with suppress(pynvml.NVMLError):
            return question(pynvml.nvmlDeviceGetHandleByIndex(index))
        return None

    pynvml.nvmlInit()
    # NVML ignores this variable, and would show a neighbour's GPUs on a shared node.
    visible = tuple(os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split())
    own = [
        index
        for index in range(pynvml.nvmlDeviceGetCount())
        if not visible
        or str(index) in visible
        or (ask(pynvml.nvmlDeviceGetUUID, index) or "").startswith(visible)
    ]
    if not own:
        raise LookupError("none of the job's devices is a whole GPU, as under MIG.")
    return lambda: [
        GpuReading(index=index, **{name: ask(question, index) for name, question in questions.items()})
        for index in own
    ]


def _simulated() -> list[GpuReading]:
    # Not the module's own generator, which may belong to a trainer in this process.
    noise = random.Random()
    return [
        GpuReading(
            index=index, **{name: value * noise.uniform(0.96, 1.04) for name, value in _SIMULATED.items()}
        )
        for index in range(_SIMULATED_GPUS)
    ]


def _medians(readings: Sequence[GpuReading]) -> GpuReading:
    medians = {name: round(median(values), 1) for name in MEASURES if (values := values_of(readings, name))}
    return GpuReading(index=readings[0].index, **medians)


def _store(report: NodeGpus) -> None:
    with suppress(OSError):
        (folder := Path(os.environ[ATTEMPT], GPUS_FOLDER)).mkdir(exist_ok=True)
        write_in_folder(folder / f"{report.node}.json", report.encode())


class GpuMetrics:
    """The figures of all nodes for the leading rank's logs, read in a thread so that no step waits."""

    def __init__(self) -> None:
        self._thread, self._due = ThreadPoolExecutor(1), 0.0
        self._reading: Future[dict[str, float]] | None = None

    def take(self) -> dict[str, float]:
        """Empty, unless new figures have been read since the last call."""
        if self._reading and self._reading.done():
            values, self._reading = self._reading.result(), None
            return values
        if not self._reading and ATTEMPT in os.environ and time.monotonic() > self._due:
            self._due = time.monotonic() + report_seconds(Placement().nodes)
            self._reading = self._thread.submit(_read_all, Path(os.environ[ATTEMPT], GPUS_FOLDER))
        return {}


def _read_all(folder: Path) -> dict[str, float]:
    with suppress(OSError):
        found = (NodeGpus.if_whole(path.read_bytes(), str(path)) for path in folder.glob("[!.]*.json"))
        reports = still_training([each for each in found if each])
        group = "gpu_simulated" if any(each.simulated for each in reports) else "gpu"
        return {f"{group}/{name}": value for name, value in overall(reports).items()}
    return {}
