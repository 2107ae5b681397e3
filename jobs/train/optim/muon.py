"""Muon for the blocks' matrices, and AdamW for the embeddings, the output layer and the vectors."""

import math
from functools import cached_property
from typing import Any

import torch

from jobs.contract.errors import Mistake
from jobs.contract.optimizers import MUON_UPDATE_RMS
from jobs.train.optim.adamw import ShardedAdamW
from jobs.train.optim.whole_matrices import WholeMatrices


class ShardedMuon(ShardedAdamW):
    """It equals `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, and its momentum is sharded."""

    def __init__(self, *arguments: Any) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise Mistake(
                f"train.optimizer.name: muon needs torch 2.9 or newer, and the job has {torch.__version__}."
            )
        super().__init__(*arguments)

    def moments_of(self, name: str) -> tuple[str, ...]:
        return ("momentum",) if name in self.hidden else self.moment_names

    def apply_all(self, gradients: dict[str, torch.Tensor], step: int, divisor: torch.Tensor | None) -> None:
        super().apply_all({n: g for n, g in gradients.items() if n not in self.hidden}, step, divisor)
        if not (momenta := self.moments["momentum"]):
            return
        own, buffers = [gradients[name] for name in momenta], [each.to_local() for each in momenta.values()]
        if divisor is not None:
            torch._foreach_div_(own, divisor)
        torch._foreach_lerp_(buffers, own, 1 - self.settings.momentum)
        torch._foreach_lerp_(own, buffers, self.settings.momentum)
        rate = self.settings.rate(step)
        for name, direction in zip(momenta, self._whole.mapped(own, descent_direction), strict=True):
            scale = MUON_UPDATE_RMS * math.sqrt(max(momenta[name].shape[-2:]))
            weight = self.parameters[name].to_local()
            weight.mul_(1 - rate * self.settings.weight_decay).add_(direction, alpha=rate * scale)

    @cached_property
    def _whole(self) -> WholeMatrices:
        return WholeMatrices(list(self.moments["momentum"].values()), self.world)


def descent_direction(update: torch.Tensor) -> torch.Tensor:
    """The orthogonalized update with its sign turned. Experts that share a tensor each get their own.

    torch doesn't publish its Newton-Schulz iteration by itself. It is what one step from zero gives, at a
    rate of 1 and with no momentum, for a matrix that isn't tall.
    """
    result = torch.zeros_like(update)
    is_tall = update.shape[-2] > update.shape[-1]
    wide, given = ((each.mT if is_tall else each) for each in (result, update))
    matrices = list(wide) if wide.ndim == 3 else [wide]
    for matrix, gradient in zip(matrices, given if given.ndim == 3 else [given], strict=True):
        matrix.grad = gradient
    torch.optim.Muon(matrices, lr=1, weight_decay=0, momentum=0, nesterov=False).step()
    for matrix in matrices:
        matrix.grad = None
    return result
