"""What the cluster's GPUs settle of a run's settings."""

from blocks.gpus import Gpu
from blocks.job import Resources
from blocks.platforms import gpu_of
from blocks.settings import ClusterSettings
from jobs.contract.train_settings import TrainSettings
from tasks.settings import RunSettings


def for_the_cluster(settings: RunSettings, cluster: ClusterSettings) -> RunSettings:
    """Return the run's settings with the memory and speed of the GPUs that it will train on."""
    resources = cluster.overridden_by(settings.resources.get("train", Resources()))
    if cluster.simulated or not resources.gpus_per_node or not (gpu := gpu_of(cluster, resources)):
        return settings
    completed = settings.model_copy(update={"train": with_gpu(settings.train, gpu)})
    completed.model_fields_set.intersection_update(settings.model_fields_set)
    return completed


def with_gpu(settings: TrainSettings, gpu: Gpu | None) -> TrainSettings:
    """Return the settings with this GPU's memory and speed, where the user gave none."""
    if gpu is None:
        return settings
    values = {} if settings.gpu_tflops else {"gpu_tflops": float(gpu.tflops)}
    if "gpu_memory_gb" not in settings.model_fields_set:
        values["gpu_memory_gb"] = float(gpu.memory_gib)
    filled = settings.model_copy(update=values)
    # They aren't the user's, so no engine refuses them, and no fork on other GPUs inherits them.
    filled.model_fields_set.difference_update(values)
    return filled
