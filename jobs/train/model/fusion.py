"""One matrix product for the linear layers that read the same input: Q, K and V, and gate and up.

The parameters stay apart and keep their names, so checkpoints don't change.
"""

from typing import Any

import torch
from torch import nn

_GROUPS = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}
"""In the order in which Llama and StableLM call them."""


def _joined_product(hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(hidden, torch.cat(weights))


class _Product(torch.autograd.Function):
    """Autograd would keep the joined weights for the backward pass: an unsharded copy in every layer."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden, *weights)
        return _joined_product(hidden, *weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        hidden, *weights = ctx.saved_tensors
        rows, sizes = gradient.flatten(0, -2), [len(weight) for weight in weights]
        # Weight by weight. The compiler would merge a second `cat` with the first, and keep that after all.
        first, *parts = rows.split(sizes, -1)
        to_hidden = first @ weights[0]
        for part, weight in zip(parts, weights[1:], strict=False):
            to_hidden = to_hidden.addmm(part, weight)
        return to_hidden.view_as(hidden), *(rows.T @ hidden.flatten(0, -2)).split(sizes)


class _First(nn.Linear):
    others: tuple[nn.Linear, ...]
    waiting: list[torch.Tensor]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weights = [self.weight, *(other.weight for other in self.others)]
        # Without gradients, the compiler of torch 2.8 to 2.11 calls such a function with no `ctx`.
        product = _Product.apply if torch.is_grad_enabled() else _joined_product
        mine, *theirs = product(hidden, *weights).split([len(weight) for weight in weights], -1)
        self.waiting.clear()
        self.waiting.extend(theirs)
        return mine


class _Later(nn.Linear):
    waiting: list[torch.Tensor]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.waiting.pop(0)


def fuse_projections(block: nn.Module) -> None:
    """For a block of Llama or StableLM, with no biases and no tensor parallelism."""
    for owner, names in _GROUPS.items():
        first, *others = (block.get_submodule(f"{owner}.{name}") for name in names)
        first.__class__, first.others, first.waiting = _First, tuple(others), []
        for other in others:
            other.__class__, other.waiting = _Later, first.waiting
