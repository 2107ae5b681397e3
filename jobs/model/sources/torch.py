"""Checkpoints of the torch engine: a transformers model under its own names, and any LoRA adapter."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig

from jobs.contract.model import ConvertJob
from jobs.contract.train import LORA_FILE
from jobs.contract.train_settings import LoraSettings
from jobs.model.loading import skeleton
from jobs.model.sources.base import Source
from jobs.model.sources.distributed import DistributedCheckpoint

_FIRST = ".lora_A.default.weight"


@dataclass(frozen=True)
class Adapter:
    settings: LoraSettings
    stored: DistributedCheckpoint
    model: torch.nn.Module
    """Without adapters, and with no storage."""

    @classmethod
    def of(cls, checkpoint: str) -> "Adapter | None":
        if not (path := Path(checkpoint, LORA_FILE)).exists():
            return None
        settings = LoraSettings.model_validate_json(path.read_bytes())
        settings.alpha = settings.alpha or 2 * settings.rank
        model = skeleton(AutoConfig.from_pretrained(checkpoint), torch.float32)
        return cls(settings, DistributedCheckpoint(checkpoint), model)

    @property
    def layers(self) -> list[str]:
        keys = (key for key in self.stored.shapes if key.startswith("model.") and key.endswith(_FIRST))
        return [key.removeprefix("model.").removesuffix(_FIRST) for key in keys]

    def merged(self, name: str) -> torch.Tensor:
        layer, _, kind = name.rpartition(".")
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
