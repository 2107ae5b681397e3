"""The outputs that training recorded with a checkpoint, and the measure by which copies are compared."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from jobs.contract.errors import Mistake
from jobs.contract.train import REFERENCE_FILE
from jobs.model.loading import input_device, loaded

FULL_PRECISION = 2e-3
"""Float32 itself agrees a thousand times better, but NVIDIA's containers turn on TF32 for it."""
HALF_PRECISION = 5e-2


def logit_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The difference as a share of the logits' spread: 0 for the same model, about 1 for another.

    A constant added to all of a position's logits changes no prediction, so it counts for neither.
    """
    difference = actual.astype(np.float32) - expected.astype(np.float32)
    if not np.isfinite(difference).all():
        return float("inf")
    spread = expected.astype(np.float32).var(axis=-1).mean()
    return float(np.sqrt(difference.var(axis=-1).mean() / max(spread, 1e-30)))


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

    def error_of(self, folder: Path) -> float:
        """How far the logits of the model in `folder` are from these."""
        with loaded(folder, torch.float32) as model, torch.no_grad():
            logits = model(self.input_ids.to(input_device(model)), use_cache=False).logits.float().cpu()
        return logit_error(logits.numpy(), self.logits[..., : logits.shape[-1]].numpy())
