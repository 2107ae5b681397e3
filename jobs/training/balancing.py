"""The load-balancing loss of a mixture of experts, without which its router comes to use only a few."""

from dataclasses import dataclass
from typing import Any

import torch

from jobs.contract.errors import Mistake

_WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha", "moe_loss_weight")
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k")


@dataclass(frozen=True)
class Balancing:
    weight: float
    top_k: int

    @classmethod
    def of(cls, model: Any) -> "Balancing | None":
        """None for a dense model. Its layers tell, since some families have the settings either way."""
        if not any(type(module).__name__.endswith(("Experts", "MoE")) for module in model.modules()):
            return None
        return cls(_setting(model.config, _WEIGHT_KEYS) or 0, _setting(model.config, _TOP_K_KEYS) or 1)

    def loss(self, output: Any) -> torch.Tensor:
        """Unweighted, of a pass with `output_router_logits`. Even routing gives `top_k`."""
        if torch.is_tensor(own := output.get("aux_loss")):
            return own.float()
        if not (layers := output.get("router_logits")):
            if not self.weight:
                return output.logits.new_zeros((), dtype=torch.float32)
            raise Mistake(
                "train.model.config: this transformers doesn't give the model's router logits, so its "
                "experts can't be balanced. Upgrade transformers, or set router_aux_loss_coef to 0."
            )
        # For the families that have no loss of their own, such as Llama 4 and DeepSeek.
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        rows = tuple(logits.flatten(0, -2) for logits in layers)
        return load_balancing_loss_func(rows, rows[0].shape[-1], self.top_k)


def is_experts(name: str, module: Any) -> bool:
    """Whether the module holds one layer's routed experts, and nothing else."""
    return name.endswith(".experts") or (type(module).__name__.endswith("Experts") and "experts" not in name)


def _setting(config: Any, keys: tuple[str, ...]) -> Any:
    """The first that is set. Families differ in the name, and in the section that holds it."""
    sections = (config.get_text_config(), config, getattr(config, "ffn_config", None))
    values = (getattr(section, key, None) for key in keys for section in sections)
    return next((value for value in values if isinstance(value, int | float)), None)
