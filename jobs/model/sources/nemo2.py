"""Checkpoints of NeMo 2, which hold one of Megatron Core's."""

from pathlib import Path

from jobs.contract.model import ConvertJob
from jobs.model.sources.base import Source
from jobs.model.sources.megatron import megatron_source


def open_source(job: ConvertJob) -> Source:
    return megatron_source(job, Path(job.checkpoint.path, "weights"), "module.")
