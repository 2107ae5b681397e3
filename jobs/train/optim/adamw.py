"""AdamW, by torch's fused kernel."""

import torch
from torch.optim.adamw import adamw

from jobs.train.optim.base import ShardedOptimizer


class ShardedAdamW(ShardedOptimizer):
    moment_names = ("exp_avg", "exp_avg_sq")

    def apply(
        self, gradients: dict[str, torch.Tensor], step: int, decay: float, divisor: torch.Tensor | None
    ) -> None:
        weights, means, squares = (
            [tensors[name].to_local() for name in gradients]
            for tensors in (self.parameters, self.moments["exp_avg"], self.moments["exp_avg_sq"])
        )
        steps = torch.full((len(gradients),), step - 1.0, device=self.world.device).unbind()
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
            beta1=self.settings.beta1,
            beta2=self.settings.beta2,
            lr=self.settings.rate(step),
            weight_decay=decay,
            eps=self.settings.epsilon,
            maximize=False,
        )
