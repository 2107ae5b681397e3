"""The z-loss of the output layer, which Megatron has only for routers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from megatron.core.utils import unwrap_model


def add_z_loss(chunks: Sequence[Any], weight: float) -> None:
    for model in unwrap_model(list(chunks)):
        model.compute_language_model_loss = partial(_with_z_loss, model.compute_language_model_loss, weight)


def _with_z_loss(
    cross_entropy: Callable[..., torch.Tensor], weight: float, labels: torch.Tensor, logits: torch.Tensor
) -> torch.Tensor:
    """It shows only in the gradient. The log-sum is the loss plus the label's logit, which one rank holds."""
    width = logits.shape[-1]
    own = labels.T.flatten() - width * parallel_state.get_tensor_model_parallel_rank()
    # Before the cross-entropy, which overwrites the logits.
    picked = logits.flatten(0, 1)[torch.arange(len(own), device=own.device), own.clamp(0, width - 1)]
    of_label = reduce_from_tensor_model_parallel_region(picked.float() * ((own >= 0) & (own < width)))
    losses = cross_entropy(labels, logits)
    penalty = weight * (losses + of_label.view(labels.T.shape).T).square()
    return losses + (penalty - penalty.detach())
