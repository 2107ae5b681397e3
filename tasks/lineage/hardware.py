"""What the cluster's GPUs settle of a run's settings."""

from typing import Any, TypeVar

from pydantic import BaseModel

from blocks.gpus import Gpu
from blocks.job import Resources
from blocks.platforms import gpu_of
from blocks.settings import ClusterSettings
from jobs.contract.train_settings import TrainSettings
from tasks.settings import RunSettings

M = TypeVar("M", bound=BaseModel)


def for_the_cluster(settings: RunSettings, cluster: ClusterSettings) -> RunSettings:
    """Return the run's settings with the memory and speed of the GPUs that it will train on."""
    resources = cluster.overridden_by(settings.resources.get("train", Resources()))
    if cluster.simulated or not resources.gpus_per_node or not (gpu := gpu_of(cluster, resources)):
        return settings
    return _filled(settings, train=with_gpu(settings.train, gpu))


def with_gpu(settings: TrainSettings, gpu: Gpu | None) -> TrainSettings:
    """Return the settings with this GPU's memory and speed, where the user gave none."""
    if gpu is None:
        return settings
    memory = settings.gpu_memory_gb if "gpu_memory_gb" in settings.model_fields_set else float(gpu.memory_gib)
    return _filled(settings, gpu_memory_gb=memory, gpu_tflops=settings.gpu_tflops or float(gpu.tflops))


def _filled(section: M, **values: Any) -> M:
    # Not `model_copy`, after which a fork on other GPUs would inherit these as the user's own.
    return section.model_construct(section.model_fields_set.copy(), **dict(section) | values)
