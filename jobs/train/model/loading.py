"""Load a Hugging Face folder as its users will, within the GPUs and the memory that the job has."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from jobs.contract.errors import Mistake
from jobs.contract.placement import Placement
from jobs.train.host_memory import job_memory

_SHARE_FOR_WEIGHTS = 0.6
"""The rest of a device's memory is left to activations, and to layers that pass through from the disk."""


def prepare_process() -> None:
    torch.set_num_threads(Placement().cpus)
    transformers.logging.disable_progress_bar()


def skeleton(config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The model with shapes and no storage."""
    with torch.device("meta"):
        return _class_of(config).from_config(config, dtype=dtype)


def _class_of(config: PretrainedConfig) -> Any:
    """A reward model of ours has one label, and a classifier's head."""
    scores = config.num_labels == 1 and "ForSequenceClassification" in str(config.architectures)
    return AutoModelForSequenceClassification if scores else AutoModelForCausalLM


def load_tokenizer(folder: str | Path) -> PreTrainedTokenizerFast:
    """Exactly what tokenizer.json says, which for some model types `AutoTokenizer` overrules."""
    is_older = Path(folder).is_dir() and not Path(folder, "tokenizer.json").exists()
    return (AutoTokenizer if is_older else PreTrainedTokenizerFast).from_pretrained(folder)


def load_whole(folder: str | Path, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    model, report = _class_of(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    # transformers fills a missing tensor with random numbers, and only warns.
    if missing := sorted(report["missing_keys"]):
        raise Mistake(f"The model in {folder} lacks {len(missing)} of its tensors, such as {missing[0]}.")
    return model.eval()


@contextmanager
def loaded(folder: str | Path, dtype: torch.dtype, **options: Any) -> Iterator[PreTrainedModel]:
    """The model on the GPUs, then in memory, and for the rest read from the disk as each layer runs."""
    size = skeleton(AutoConfig.from_pretrained(folder), dtype).num_parameters() * dtype.itemsize
    free: dict[int | str, int] = {
        gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())
    }
    room = {device: int(_SHARE_FOR_WEIGHTS * n) for device, n in {**free, "cpu": available_memory()}.items()}
    if not free and size <= room["cpu"]:
        yield load_whole(folder, dtype, **options)
        return
    with tempfile.TemporaryDirectory() as offload:
        yield load_whole(
            folder, dtype, device_map="sequential", max_memory=room, offload_folder=offload, **options
        )


@contextmanager
def loaded_for_scoring(folder: str) -> Iterator[PreTrainedModel]:
    """GPUs compute in the stored type. Most CPUs are slow in anything but float32."""
    stored = AutoConfig.from_pretrained(folder).dtype
    with loaded(folder, stored if stored and torch.cuda.is_available() else torch.float32) as model:
        yield model


def input_device(model: PreTrainedModel) -> torch.device:
    return torch.device("cpu") if model.device.type == "meta" else model.device


def usable_context(folder: str, wanted: int) -> int:
    """No more than the model takes, which is also what 0 stands for."""
    longest: int = getattr(
        AutoConfig.from_pretrained(folder).get_text_config(), "max_position_embeddings", wanted
    )
    return min(wanted or longest, longest)


def available_memory() -> int:
    taken = psutil.Process().memory_info().rss
    return int(max(0, min(psutil.virtual_memory().available, job_memory() - taken)))
