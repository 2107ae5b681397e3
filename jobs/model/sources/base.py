"""Where conversion gets its tensors. Each engine has a module of its name here, with an `open_source`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PretrainedConfig

from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertJob


@dataclass(frozen=True)
class Source:
    """A checkpoint, seen as a transformers model. Its vocabulary may still be padded."""

    config: PretrainedConfig
    read: Callable[[str], torch.Tensor]
    """One whole tensor, by its name in the `state_dict` of `config`'s class. Tied copies aren't asked for."""


def open_source(job: ConvertJob) -> Source:
    # The trl engine saves as the torch engine does.
    engine = "torch" if job.checkpoint.engine == "trl" else job.checkpoint.engine
    module = f"{__package__}.{'folder' if job.checkpoint.averaged else engine}"
    try:
        return importlib.import_module(module).open_source(job)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise Mistake(f"Checkpoints of the {job.checkpoint.engine} engine can't be converted.") from error
