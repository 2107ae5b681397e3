"""Checkpoints of the torch engine, which hold a transformers model under its own names."""

from transformers import AutoConfig

from jobs.contract.model import ConvertJob
from jobs.model.sources.base import Source
from jobs.model.sources.distributed import DistributedCheckpoint


def open_source(job: ConvertJob) -> Source:
    stored = DistributedCheckpoint(job.checkpoint.path)
    return Source(AutoConfig.from_pretrained(job.checkpoint.path), lambda name: stored.read(f"model.{name}"))
