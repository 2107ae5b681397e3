"""Fused AdamW with clipping, on each rank's own shards.

torch's optimizer classes can't take parameters from several meshes in one kernel, and dispatch each
distributed tensor in Python. Its functional form on the local tensors has neither cost.
"""

import math
from collections.abc import Container

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.adamw import adamw

from jobs.contract.recipe import Optimizer
from jobs.train.world import World


class ShardedAdamW:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        settings: Optimizer,
        world: World,
        spared: Container[str] = (),
    ) -> None:
        """`spared` names matrices that have no weight decay."""
        self._decayed = {name for name, each in parameters.items() if each.dim() > 1 and name not in spared}
        self._parameters, self._settings, self._world = parameters, settings, world
        self._means = {name: torch.zeros_like(each.detach()) for name, each in parameters.items()}
        self._squares = {name: torch.zeros_like(each.detach()) for name, each in parameters.items()}
        self._shares = torch.tensor([self._share(each) for each in parameters.values()], device=world.device)

    def state(self) -> dict[str, torch.Tensor]:
        """By their names in a checkpoint."""
        moments = {"exp_avg": self._means, "exp_avg_sq": self._squares}
        return {f"optimizer.{kind}.{name}": t for kind, each in moments.items() for name, t in each.items()}

    @torch.no_grad()
    def update(self, step: int) -> torch.Tensor:
        """Use up the gradients, and return their norm before clipping."""
        gradients = {
            name: torch.zeros_like(each.to_local()) if each.grad is None else each.grad.to_local()
            for name, each in self._parameters.items()
        }
        squared = (torch.stack(torch._foreach_norm(list(gradients.values()))).square() * self._shares).sum()
        dist.all_reduce(squared)
        norm, clip = squared.sqrt(), self._settings.clip
        # The kernel divides by this as it reads, which saves clipping a pass of its own.
        divisor = (norm / clip).clamp(min=1) if clip else None
        for decays in (True, False):
            group = {n: g for n, g in gradients.items() if g.numel() and (n in self._decayed) == decays}
            if group:
                self._apply(group, step, self._settings.weight_decay if decays else 0.0, divisor)
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def _apply(
        self, gradients: dict[str, torch.Tensor], step: int, decay: float, divisor: torch.Tensor | None
    ) -> None:
        weights, means, squares = (
            [tensors[name].to_local() for name in gradients]
            for tensors in (self._parameters, self._means, self._squares)
        )
        steps = torch.full((len(gradients),), step - 1.0, device=self._world.device).unbind()
        adamw(
            weights,
            list(gradients.values()),
            means,
            squares,
            [],
            list(steps),
            fused=True,
            grad_scale=divisor,
            amsgrad=False,
            beta1=self._settings.beta1,
            beta2=self._settings.beta2,
            lr=self._settings.rate(step),
            weight_decay=decay,
            eps=self._settings.epsilon,
            maximize=False,
        )

    def _share(self, parameter: nn.Parameter) -> float:
        """One over the number of ranks that hold the same shard."""
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return math.prod(size for size, placement in sizes if not placement.is_replicate()) / self._world.size
