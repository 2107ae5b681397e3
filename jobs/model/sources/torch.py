"""Checkpoints of the torch engine: a transformers model under its own names, and any LoRA adapter."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoConfig

from jobs.contract.model import ConvertJob
from jobs.contract.train import LORA_FILE, ROWS_FILE
from jobs.contract.train_settings import LoraSettings
from jobs.model.sources.base import Source
from jobs.model.sources.distributed import DistributedCheckpoint
from jobs.train.model.loading import skeleton

_FIRST = ".lora_A.default.weight"


@dataclass(frozen=True)
class Adapter:
    settings: LoraSettings
    stored: DistributedCheckpoint
    model: torch.nn.Module
    """Without adapters, and with no storage."""
    rows: list[int]
    """The tokens whose embeddings were trained too."""

    @classmethod
    def of(cls, checkpoint: str) -> "Adapter | None":
        if not (path := Path(checkpoint, LORA_FILE)).exists():
            return None
        settings = LoraSettings.model_validate_json(path.read_bytes())
        settings.alpha = settings.alpha or 2 * settings.rank
        model = skeleton(AutoConfig.from_pretrained(checkpoint), torch.float32)
        rows = json.loads(path.read_bytes()) if (path := Path(checkpoint, ROWS_FILE)).exists() else []
        return cls(settings, DistributedCheckpoint(checkpoint), model, rows)

    @cached_property
    def layers_with_rows(self) -> dict[str, str]:
        """The key of what is added to each layer's rows. An output layer that is tied has none of its own."""
        keys = {
            self.model.get_input_embeddings(): "rows.inputs",
            self.model.get_output_embeddings(): "rows.outputs",
        }
        found = ((name, keys.get(module, "")) for name, module in self.model.named_modules())
        return {name: key for name, key in found if key in self.stored.shapes}

    @property
    def layers(self) -> list[str]:
        keys = (key for key in self.stored.shapes if key.startswith("model.") and key.endswith(_FIRST))
        return [key.removeprefix("model.").removesuffix(_FIRST) for key in keys]

    def merged(self, name: str) -> torch.Tensor:
        layer, _, kind = name.rpartition(".")
        if layer in self.layers_with_rows and kind == "weight":
            added = self.stored.read(self.layers_with_rows[layer])
            return self.stored.read(f"model.{name}").index_add_(0, torch.tensor(self.rows), added)
        if f"model.{layer}{_FIRST}" not in self.stored.shapes:
            return self.stored.read(f"model.{name}")
        own = self.stored.read(f"model.{layer}.base_layer.{kind}")
        if kind != "weight":
            return own
        first, second = self.factors(layer)
        change = self.settings.alpha / self.settings.rank * second @ first
        return own + (change.T if self.is_transposed(layer) else change)

    def factors(self, layer: str) -> list[torch.Tensor]:
        return [self.stored.read(f"model.{layer}.lora_{part}.default.weight") for part in "AB"]

    def is_transposed(self, layer: str) -> bool:
        return not isinstance(self.model.get_submodule(layer), torch.nn.Linear)


def open_source(job: ConvertJob) -> Source:
    config, stored = (
        AutoConfig.from_pretrained(job.checkpoint.path),
        DistributedCheckpoint(job.checkpoint.path),
    )
    if adapter := Adapter.of(job.checkpoint.path):
        return Source(config, adapter.merged)
    return Source(config, lambda name: stored.read(f"model.{name}"))
