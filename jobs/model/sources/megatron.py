"""Checkpoints of Megatron Core in any layout, expert parallelism included."""

import re
from pathlib import Path

import torch

from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertJob
from jobs.contract.recipe import Recipe
from jobs.model.sources.base import Source
from jobs.model.sources.distributed import DistributedCheckpoint
from jobs.train.engines.megatron.layout import (
    LAYERS,
    NORM_BEFORE_EXPERTS,
    OUTSIDE_LAYERS,
    name_in_layer,
    part_of,
)
from jobs.train.model.build import build_on_meta


def open_source(job: ConvertJob) -> Source:
    return megatron_source(job, Path(job.checkpoint.path, f"iter_{job.checkpoint.step:07d}"), "")


def megatron_source(job: ConvertJob, folder: Path, prefix: str) -> Source:
    """`prefix` stands in front of Megatron's own names."""
    if not (folder / ".metadata").is_file():
        raise Mistake(f"{folder} holds no distributed checkpoint. Choose another with convert.checkpoint.")
    stored, shape = DistributedCheckpoint(str(folder)), Recipe.model_validate(job.trained.recipe).model

    def read(name: str) -> torch.Tensor:
        module, _, kind = name.rpartition(".")
        if module in OUTSIDE_LAYERS:
            return stored.read(f"{prefix}{OUTSIDE_LAYERS[module]}.{kind}")
        layer, theirs = re.split(r"\.(\d+)\.", name)[1:]
        ours = name_in_layer(theirs)
        names = (
            prefix + LAYERS + each for each in (NORM_BEFORE_EXPERTS if ours in NORM_BEFORE_EXPERTS else ())
        )
        key = next((each for each in names if each in stored.shapes), prefix + LAYERS + ours)
        return part_of(stored.read(key, int(layer)), theirs, shape)

    return Source(build_on_meta(shape, job.vocab_size, job.corpus.eod_id).config, read)
