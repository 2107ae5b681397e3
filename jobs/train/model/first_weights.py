"""Loads the model of `train.init_from`, a tensor at a time, and checks that it still is that model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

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
def load_into(
    model: nn.Module, modules: Iterable[nn.Module], weights: StartingWeights, added_ids: Sequence[int] = ()
) -> None:
    """The weights and stored buffers of some modules. `added_ids` are tokens that the model never had."""
    own = {id(t) for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False))}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in own and ".lora_" not in name:
            # A tied weight is stored under its first name.
            own.remove(id(tensor))
            path, key = weights.tensors[name.replace(".base_layer.", ".")]
            with safe_open(path, "pt") as file:
                stored = file.get_tensor(key)
            stored = stored[: len(tensor)] if name.endswith("wpe.weight") else stored
            if added_ids and id(tensor) in _of_vocabulary(model):
                stored = with_new_rows(stored, len(tensor), added_ids)
            if stored.shape != tensor.shape:
                shapes = f"{list(stored.shape)}, and the model needs {list(tensor.shape)}"
                raise Mistake(f"train.init_from: {name} has the shape {shapes}.")
            tensor.copy_(stored)


def _of_vocabulary(model: Any) -> set[int]:
    """The ids of the tensors that have a row for each token."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return {id(each) for layer in layers for each in layer.parameters()}


def with_new_rows(stored: torch.Tensor, rows: int, added_ids: Sequence[int]) -> torch.Tensor:
    """A new token starts as the mean of the others, so that it takes next to nothing of their chances."""
    mean = stored[: min(added_ids)].float().mean(0).to(stored.dtype)
    grown = torch.cat([stored, mean.expand(max(0, rows - len(stored)), *mean.shape)])
    grown[list(added_ids)] = mean
    return grown


def weights_to_start_from(job: TrainJob, has_state: bool) -> StartingWeights | None:
    """None where the run has a checkpoint or a snapshot, or starts from random weights."""
    if job.settings.init_from and not (has_state or job.first_weights):
        raise Mistake(
            f"{job.checkpoints} holds no usable checkpoint now. Run again to start from train.init_from."
        )
    return None if has_state else job.first_weights


def require_same_logits(
    job: TrainJob, weights: StartingWeights, probe: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """`probe` may answer for fewer rows and tokens than it is asked about."""
    with safe_open(weights.reference, "pt") as file:
        ids, expected = (
            file.get_tensor(name)[:, : job.recipe.model.context] for name in ("input_ids", "logits")
        )
        exact = (file.metadata() or {}).get("precision", "fp32") == job.settings.precision == "fp32"
    # The rows of added tokens have been replaced, so they are neither asked about nor compared.
    known = min([job.vocab_size, *job.corpus.added_ids])
    usable = (ids < known).cumprod(1).bool()
    logits = probe(ids.clamp(max=known - 1))
    usable, expected = (each[: len(logits), : logits.shape[1]] for each in (usable, expected))
    error = logit_error(*(each[usable][..., :known].float().numpy() for each in (logits, expected)))
    if error > (FULL_PRECISION if exact else _HALF_PRECISION):
        raise Mistake(
            f"train.init_from: as it was loaded, the model's logits are off by {error:.2g} of their spread, "
            "so nothing was trained. Try train.precision=fp32 and train.tensor_parallel=1 to find the cause.",
            Cause.MISMATCH,
        )
