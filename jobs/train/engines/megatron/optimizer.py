"""Lets Megatron's distributed optimizer resume where it runs on torch's own Adam, for want of a fused one."""

from typing import Any

import torch
from megatron.core.optimizer import distrib_optimizer


def fix_resuming() -> None:
    if distrib_optimizer.HAVE_APEX_OR_TE:
        return
    kind = distrib_optimizer.DistributedOptimizer
    describe, load, fill = kind.state_dict, kind.load_state_dict, kind._set_main_param_and_optimizer_states

    def state_dict(self: Any) -> Any:
        """It asserts that Adam has state even before a load, and torch's has none until its first step."""
        adam = self.optimizer
        for parameter in (each for group in adam.param_groups for each in group["params"]):
            if parameter not in adam.state:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return describe(self)

    def load_state_dict(self: Any, saved: Any) -> None:
        """It gives all parameters one and the same counter, which each of them would then advance."""
        load(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    def fill_state(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        """NeMo's release looks for that counter among the saved tensors too, where it never is."""
        counter = next(iter(self.optimizer.state.values()))["step"]
        fill(self, parameter, tensors | {"step": counter})

    kind.state_dict, kind.load_state_dict = state_dict, load_state_dict
    kind._set_main_param_and_optimizer_states = fill_state
