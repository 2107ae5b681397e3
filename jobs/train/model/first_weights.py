"""Loads the model of `train.init_from`, a tensor at a time, and checks that it still is that model."""

from collections.abc import Callable, Iterable

import torch
from safetensors import safe_open
from torch import nn

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.train import StartingWeights, TrainJob
from jobs.train.model.logits import FULL_PRECISION, logit_error

_HALF_PRECISION = 0.25
"""A trained model's large activations round far worse than a young one's. A wrong model is off by about 1."""


@torch.no_grad()
def load_into(model: nn.Module, modules: Iterable[nn.Module], weights: StartingWeights) -> None:
    """The weights and stored buffers of some of the model's modules."""
    own = {id(t) for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in own and ".lora_" not in name:
            # A tied weight is stored under its first name.
            own.remove(id(tensor))
            path, key = weights.tensors[name.replace(".base_layer.", ".")]
            with safe_open(path, "pt") as file:
                stored = file.get_tensor(key)
            stored = stored[: len(tensor)] if name.endswith("wpe.weight") else stored
            if stored.shape != tensor.shape:
                shapes = f"{list(stored.shape)}, and the model needs {list(tensor.shape)}"
                raise Mistake(f"train.init_from: {name} has the shape {shapes}.")
            tensor.copy_(stored)


def require_same_logits(
    job: TrainJob, weights: StartingWeights, probe: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    with safe_open(weights.reference, "pt") as file:
        ids, expected = (
            file.get_tensor(name)[:, : job.recipe.model.context] for name in ("input_ids", "logits")
        )
        exact = (file.metadata() or {}).get("precision", "fp32") == job.settings.precision == "fp32"
    error = logit_error(*(each[..., : job.vocab_size].float().numpy() for each in (probe(ids), expected)))
    if error > (FULL_PRECISION if exact else _HALF_PRECISION):
        raise Mistake(
            f"train.init_from: as it was loaded, the model's logits are off by {error:.2g} of their spread, "
            "so nothing was trained. Try train.precision=fp32 and train.tensor_parallel=1 to find the cause.",
            Cause.MISMATCH,
        )
