"""The outputs that training recorded with a checkpoint, which a copy must give again."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from transformers import AutoConfig, PretrainedConfig

from jobs.contract.errors import Mistake
from jobs.contract.train import REFERENCE_FILE
from jobs.train.model.loading import input_device, loaded
from jobs.train.model.logits import logit_error


@dataclass(frozen=True)
class Reference:
    input_ids: torch.Tensor
    logits: torch.Tensor
    full_precision: bool

    @classmethod
    def of(cls, checkpoint: str) -> "Reference":
        path = Path(checkpoint, REFERENCE_FILE)
        try:
            with safe_open(path, "pt") as file:
                precision = (file.metadata() or {}).get("precision", "fp32")
                return cls(
                    file.get_tensor("input_ids"), file.get_tensor("logits").float(), precision == "fp32"
                )
        except (FileNotFoundError, SafetensorError) as error:
            raise Mistake(
                f"{path} is missing or damaged, so a conversion can't be checked.\n"
                "Choose another checkpoint with convert.checkpoint."
            ) from error

    @classmethod
    def computed(cls, folder: Path, other: PretrainedConfig | None = None) -> "Reference":
        """What transformers itself gives for a Hugging Face folder, or for its weights in `other`'s model."""
        config = (other or AutoConfig.from_pretrained(folder)).get_text_config()
        shape = (2, min(16, getattr(config, "max_position_embeddings", 16)))
        ids = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        return cls(ids, _logits(folder, ids, other), True)

    def recomputed(self, folder: Path) -> "Reference":
        """What the model in `folder` gives for the same tokens."""
        return replace(self, logits=_logits(folder, self.input_ids))

    def error_of(self, folder: Path) -> float:
        """How far the logits of the model in `folder` are from these."""
        logits = _logits(folder, self.input_ids)
        return logit_error(logits.numpy(), self.logits[..., : logits.shape[-1]].numpy())

    def encode(self) -> bytes:
        tensors = {"input_ids": self.input_ids, "logits": self.logits}
        return save(tensors, {"precision": "fp32" if self.full_precision else "bf16"})


def _logits(folder: Path, ids: torch.Tensor, config: PretrainedConfig | None = None) -> torch.Tensor:
    with loaded(folder, torch.float32, config=config) as model, torch.no_grad():
        return model(ids.to(input_device(model)), use_cache=False).logits.float().cpu()
