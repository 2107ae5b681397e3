"""The load-balancing loss of a mixture of experts, without which its router comes to use only a few."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from jobs.contract.errors import Mistake
from jobs.contract.train import TrainJob
from jobs.contract.train_settings import USUAL_AUX_LOSS
from jobs.train.model.build import extend

WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha", "moe_loss_weight")
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k")


@dataclass(frozen=True)
class Balancing:
    weight: float
    top_k: int

    @classmethod
    def of(cls, model: Any, weight: float | str = "config") -> "Balancing | None":
        """None for a dense model. Its layers tell, since some families have the settings either way.

        `weight` is as `train.aux_loss`.
        """
        if not any(type(module).__name__.endswith(("Experts", "MoE")) for module in model.modules()):
            return None
        if isinstance(weight, str):
            weight = _setting(model.config, WEIGHT_KEYS) or (USUAL_AUX_LOSS if weight == "auto" else 0)
        return cls(weight, _setting(model.config, _TOP_K_KEYS) or 1)


def asked_weight(job: TrainJob) -> float | str:
    """`train.aux_loss`, unless the user's own config has the last word, which may be 0."""
    shape = job.recipe.model
    config = shape.config if isinstance(shape.config, dict) and not shape.is_pretrained else {}
    sections = [config, *(each for each in config.values() if isinstance(each, dict))]
    has_own = any(section.get(key) is not None for section in sections for key in WEIGHT_KEYS)
    return "config" if has_own and job.settings.aux_loss == "auto" else job.settings.aux_loss


class Routers:
    """Collects the routers' logits of each forward pass, and gives their load-balancing loss.

    transformers can collect them too, but its hooks break a compiled block into several graphs.
    """

    def __init__(self, model: Any, balancing: Balancing) -> None:
        self._top_k, self._family = balancing.top_k, sys.modules[type(model).__module__]
        self._records = []
        for router, index in _routers(model).items():
            router.record = _Record(index)
            extend(router, _Recording)
            self._records.append(router.record)
        if balancing.weight and not self._records:
            raise Mistake(
                "train.model.config: this transformers doesn't give the model's router logits, so its "
                "experts can't be balanced. Upgrade transformers, or set train.aux_loss to 0."
            )

    def loss(self, counted: torch.Tensor) -> torch.Tensor:
        """Unweighted, over the tokens of the last pass that `counted` marks. Even routing gives `top_k`."""
        layers = tuple(each.logits for each in self._records if each.logits is not None)
        for record in self._records:
            record.clear()
        if not layers:
            return counted.new_zeros((), dtype=torch.float32)
        width, options = layers[0].shape[-1], {"top_k": self._top_k, "attention_mask": counted}
        own = getattr(self._family, "load_balancing_loss_func", None)
        if own and "num_keys" in inspect.signature(own).parameters:
            # Such a router picks an expert by two keys.
            return own(layers, width**2, width, **options).float()
        # The other families that have such a loss have this one.
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        return load_balancing_loss_func(
            tuple(each.flatten(0, -2) for each in layers), width, **options
        ).float()


@dataclass
class _Record:
    index: int
    """The place of the logits among the router's outputs."""
    logits: torch.Tensor | None = None

    def clear(self) -> None:
        """Now, and in the backward pass, where recomputed logits would keep their block's activations."""
        if self.logits is not None and self.logits.requires_grad:
            self.logits.register_hook(lambda gradient: setattr(self, "logits", None))
        self.logits = None


class _Recording(nn.Module):
    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = super().forward(*arguments, **options)
        self.record.logits = output[self.record.index] if isinstance(output, tuple) else output
        return output


def _routers(model: Any) -> dict[nn.Module, int]:
    """Each router, and the place of the logits among its outputs, as the model's classes declare them."""
    declared = [getattr(each, "can_record_outputs", {}).get("router_logits", []) for each in model.modules()]
    rules = [rule for each in declared for rule in (each if isinstance(each, list) else [each])]
    return {
        module: getattr(rule, "index", 1)
        for name, module in model.named_modules()
        for rule in rules
        if isinstance(module, getattr(rule, "target_class", rule))
        and (getattr(rule, "layer_name", None) or "") in name
    }


def is_experts(name: str, module: Any) -> bool:
    """Whether the module holds one layer's routed experts, and nothing else."""
    return name.endswith(".experts") or (type(module).__name__.endswith("Experts") and "experts" not in name)


def _setting(config: Any, keys: tuple[str, ...]) -> Any:
    """The first that is set. Families differ in the name, and in the section that holds it."""
    sections = (config.get_text_config(), config, getattr(config, "ffn_config", None))
    values = (getattr(section, key, None) for key in keys for section in sections)
    return next((value for value in values if isinstance(value, int | float)), None)
