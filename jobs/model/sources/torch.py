"""Checkpoints of the torch engine, which hold a transformers model under its own names."""

from transformers import AutoConfig

from jobs.contract.model import ConvertJob
from jobs.model.sources.adapted import Adapter
from jobs.model.sources.base import Source
from jobs.model.sources.distributed import DistributedCheckpoint


def open_source(job: ConvertJob) -> Source:
    config, stored = (
        AutoConfig.from_pretrained(job.checkpoint.path),
        DistributedCheckpoint(job.checkpoint.path),
    )
    if adapter := Adapter.of(job.checkpoint.path):
        return Source(config, adapter.merged)
    return Source(config, lambda name: stored.read(f"model.{name}"))
