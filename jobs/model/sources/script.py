"""What a trainer of the user's own has left."""

from pathlib import Path

from jobs.contract.model import ConvertJob
from jobs.model.sources.base import Source
from jobs.model.sources.folder import open_folder


def open_source(job: ConvertJob) -> Source:
    return open_folder(Path(job.checkpoint.path))
