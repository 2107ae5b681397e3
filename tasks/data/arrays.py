"""An array job whose settings cover only the shards that it is submitted for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from pydantic import BaseModel

from blocks.job import SETTINGS_FILE, JobSpec, Resources
from jobs.contract.program import ELEMENTS_A_PART, part_name
from jobs.contract.records import R
from jobs.contract.shards import Input, SourceFile
from tasks.runtime.run import Run
from tasks.runtime.work import Work

Inputs = dict[int, list[Input]]
"""The files of each shard that has work left."""

_PARTS = "settings"
_LARGE_SOURCE = 1_000_000_000


def as_inputs(files: Iterable[SourceFile]) -> list[Input]:
    """The user's own files on the cluster."""
    return [Input(path=f.location, label=f.location, size=f.size, version=f.version) for f in files]


def job_needs(
    run: Run, source: Iterable[SourceFile], elements: Iterable[int], cores: int = 0, internet: bool = False
) -> JobSpec:
    """Describe a job's needs.

    Only a large source asks for cores, so a small one runs on the smallest node.
    """
    sizes = [file.size for file in source]
    large = None in sizes or sum(filter(None, sizes)) > _LARGE_SOURCE
    resources = Resources(cpus=cores) if large and cores and not run.cluster.cpus else Resources()
    return JobSpec((), elements=tuple(elements), resources=resources, needs_internet=internet)


def array_work(
    needs: JobSpec,
    module: str,
    request: Callable[[Sequence[int]], BaseModel],
    folder: str,
    returns: type[R],
    preview: Callable[[int], R],
    **options: Any,
) -> Work[R]:
    """`needs` has the elements and what they ask of the cluster. `request` gives the settings for some."""
    job = replace(needs, command=JobSpec.module(module, request([])).command)

    def narrow(elements: Sequence[int]) -> JobSpec:
        some = replace(job, elements=tuple(elements))
        if len(elements) <= ELEMENTS_A_PART:
            return replace(some, inputs={SETTINGS_FILE: request(elements).model_dump_json(indent=1)})
        parts = groupby(sorted(elements), part_name)
        inputs = {f"{_PARTS}/{name}": request(list(part)).model_dump_json() for name, part in parts}
        return replace(some, command=(*job.command[:-1], _PARTS), inputs={**inputs})

    return Work(job, folder, returns, preview, narrow=narrow, **options)
