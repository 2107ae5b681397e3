"""A Hugging Face folder, read and written a tensor at a time."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, PreTrainedModel

from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertJob
from jobs.model.shards import without_tied_copies, write_shards
from jobs.model.sources.base import Source
from jobs.train.model.loading import load_whole, skeleton

_SHARD_BYTES = 5e9


def open_source(job: ConvertJob) -> Source:
    return open_folder(Path(job.checkpoint.path))


def open_folder(folder: Path) -> Source:
    config = AutoConfig.from_pretrained(folder)
    model = skeleton(config, torch.float32)
    if (places := tensor_places(folder, model)) is None:
        # Only transformers knows how such a family's stored tensors become its modules'.
        return Source(config, load_whole(folder, config.dtype or torch.float32).state_dict().__getitem__)

    def read(name: str) -> torch.Tensor:
        with safe_open(places[name][0], "pt") as file:
            return file.get_tensor(places[name][1])

    return Source(config, read)


def write_plain(source: Source, folder: Path) -> None:
    """Write the tensors in float32, under the names that the model's modules have for them."""
    layout = without_tied_copies(skeleton(source.config, torch.float32).state_dict(keep_vars=True))
    write_shards(folder, layout, lambda name: source.read(name).to(layout[name].dtype), _SHARD_BYTES)
    source.config.save_pretrained(folder)


def tensor_places(folder: Path, model: PreTrainedModel) -> dict[str, tuple[Path, str]] | None:
    """The file and the key of each of the model's tensors. None if they are stored in another form."""
    stored: dict[str, Path] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                stored |= dict.fromkeys(file.keys(), path)
        except (SafetensorError, FileNotFoundError) as error:
            raise Mistake(f"{path} is missing, damaged or a Git LFS pointer ({error}).") from error
    tensors = model.state_dict(keep_vars=True)
    names_of = {id(tensor): [n for n, t in tensors.items() if t is tensor] for tensor in tensors.values()}
    places = {}
    for name, tensor in tensors.items():
        keys = (
            key for n in names_of[id(tensor)] for key in (n, n.removeprefix(f"{model.base_model_prefix}."))
        )
        if (key := next((key for key in keys if key in stored), None)) is None:
            return None
        places[name] = stored[key], key
    return places


def weight_files(folder: Path) -> list[Path]:
    """Return the files with the folder's weights, as transformers would choose them."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
    return [folder / name for name in sorted(set(names))]
