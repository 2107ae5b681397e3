"""What every optimizer shares: the gradient's norm over all ranks, clipping, and the state's names.

Optimizers work on each rank's own shards. torch's optimizer classes can't take parameters from several meshes
in one kernel, and they dispatch each distributed tensor in Python. Local tensors have neither cost.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Container
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import nn

from jobs.contract.optimizers import Optimizer
from jobs.train.world import World


class ShardedOptimizer(ABC):
    moment_names: ClassVar[tuple[str, ...]]
    """Each parameter gets a tensor of zeros of each name, which is sharded and saved with it."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        settings: Optimizer,
        world: World,
        spared: Container[str] = (),
        hidden: Container[str] = (),
    ) -> None:
        """`spared` names matrices that have no weight decay, and `hidden` those that lie in the blocks."""
        self.parameters, self.settings, self.world, self.hidden = parameters, settings, world, hidden
        self.moments: defaultdict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, each in parameters.items():
            for kind in self.moments_of(name):
                self.moments[kind][name] = torch.zeros_like(each.detach())
        self._decayed = {name for name, each in parameters.items() if each.dim() > 1 and name not in spared}
        self._shares = torch.tensor([self._share(each) for each in parameters.values()], device=world.device)

    @abstractmethod
    def apply(
        self, gradients: dict[str, torch.Tensor], step: int, decay: float, divisor: torch.Tensor | None
    ) -> None:
        """Update this rank's shards of the named parameters. Dividing by `divisor` clips the gradients."""

    def moments_of(self, name: str) -> tuple[str, ...]:
        return self.moment_names

    def apply_all(self, gradients: dict[str, torch.Tensor], step: int, divisor: torch.Tensor | None) -> None:
        """Every rank calls this once a step with the same names, so it may use collectives."""
        for decays in (True, False):
            group = {n: g for n, g in gradients.items() if g.numel() and (n in self._decayed) == decays}
            if group:
                self.apply(group, step, self.settings.weight_decay if decays else 0.0, divisor)

    def state(self) -> dict[str, torch.Tensor]:
        """The moments, by their names in a checkpoint."""
        moments = self.moments.items()
        return {f"optimizer.{kind}.{name}": t for kind, each in moments for name, t in each.items()}

    @torch.no_grad()
    def update(self, step: int) -> torch.Tensor:
        """Use up the gradients, and return their norm before clipping."""
        gradients = {
            name: torch.zeros_like(each.to_local()) if each.grad is None else each.grad.to_local()
            for name, each in self.parameters.items()
        }
        squared = (torch.stack(torch._foreach_norm(list(gradients.values()))).square() * self._shares).sum()
        dist.all_reduce(squared)
        norm, clip = squared.sqrt(), self.settings.clip
        # A fused kernel divides by this as it reads, which saves clipping a pass of its own.
        self.apply_all(gradients, step, (norm / clip).clamp(min=1) if clip else None)
        for parameter in self.parameters.values():
            parameter.grad = None
        return norm

    def _share(self, parameter: nn.Parameter) -> float:
        """Return one over the number of ranks that hold the same shard."""
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return math.prod(size for size, placement in sizes if not placement.is_replicate()) / self.world.size
