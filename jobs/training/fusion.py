"""One matrix product for the linear layers that read the same input: Q, K and V, and gate and up.

The parameters stay apart and keep their names, so checkpoints don't change.
"""

import torch
from torch import nn

_GROUPS = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}
"""In the order in which Llama and StableLM call them."""


class _First(nn.Linear):
    others: tuple[nn.Linear, ...]
    waiting: list[torch.Tensor]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weights = [self.weight, *(other.weight for other in self.others)]
        product = nn.functional.linear(hidden, torch.cat(weights))
        mine, *theirs = product.split([len(weight) for weight in weights], -1)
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
