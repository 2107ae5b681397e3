"""The output layer and the cross-entropy together, a chunk of tokens at a time.

Logits are a small model's largest tensor by far. Here each chunk's gradient is taken while its logits are
at hand, so none are kept for the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from jobs.contract.recipe import LOGITS_AT_ONCE
from jobs.train.data.chat_rows import IGNORED

_LOGITS_AT_ONCE = {"cuda": LOGITS_AT_ONCE, "cpu": 1 << 22}
_Kernel = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def _losses_and_gradient(
    logits: torch.Tensor, labels: torch.Tensor, z_loss: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The z-loss shows only in the gradient, so that losses with and without it can be compared."""
    log_chances = logits.float().log_softmax(-1)
    # A comparison, unlike a scatter, compiles into the softmax's own kernel.
    is_label = torch.arange(logits.shape[-1], device=logits.device) == labels
    chances = log_chances.exp()
    if z_loss:
        chances = chances * (1 + 2 * z_loss * logits.float().logsumexp(-1, keepdim=True))
    gradient = chances - is_label.float()
    return -log_chances.gather(-1, labels), gradient.to(logits.dtype)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        kernel: _Kernel,
        learn: bool,
    ) -> torch.Tensor:
        counted, labels = labels != IGNORED, labels.clamp(min=0)
        # Rows of zeros add nothing to the weight's gradient.
        hidden = hidden * counted
        chunks = -(-len(hidden) * len(weight) // _LOGITS_AT_ONCE[hidden.device.type])
        to_hidden, to_weight = torch.empty_like(hidden), torch.empty_like(weight)
        losses = []
        parts = zip(hidden.chunk(chunks), labels.chunk(chunks), to_hidden.chunk(chunks), strict=True)
        for number, (rows, wanted, to_rows) in enumerate(parts):
            loss, to_logits = kernel(rows @ weight.T, wanted)
            losses.append(loss)
            if learn:
                torch.mm(to_logits, weight, out=to_rows)
            if learn and ctx.needs_input_grad[1]:
                to_weight.addmm_(to_logits.T, rows, beta=1 if number else 0)
        ctx.save_for_backward(to_hidden, to_weight, counted)
        each = torch.cat(losses) * counted
        return each.sum() if learn else each

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        to_hidden, to_weight, counted = ctx.saved_tensors
        return to_hidden * counted * scale, to_weight * scale, None, None, None


class OutputLoss:
    """The loss, summed over the tokens whose label isn't `IGNORED`. Without gradients, it is each token's."""

    def __init__(self, compiled: bool, z_loss: float = 0) -> None:
        kernel = torch.compile(_losses_and_gradient, dynamic=False) if compiled else _losses_and_gradient
        self._kernel = partial(kernel, z_loss=z_loss)

    def __call__(self, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        rows, wanted = hidden.flatten(0, 1), labels.reshape(-1, 1)
        loss = _Chunked.apply(rows, weight, wanted, self._kernel, torch.is_grad_enabled())
        return loss if torch.is_grad_enabled() else loss.view_as(labels)


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor, z_loss: float) -> torch.Tensor:
    """The same as `OutputLoss`, of logits that a model has made itself."""
    rows, wanted = logits.float().flatten(0, 1), labels.flatten()
    if not torch.is_grad_enabled():
        return torch.nn.functional.cross_entropy(rows, wanted, reduction="none").view_as(labels)
    loss = torch.nn.functional.cross_entropy(rows, wanted, reduction="sum")
    if not z_loss:
        return loss
    penalty = z_loss * (rows.logsumexp(-1).square() * (wanted != IGNORED)).sum()
    return loss + (penalty - penalty.detach())
