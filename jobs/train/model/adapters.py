"""LoRA, through peft."""

import math
from typing import Any

import torch
from torch import nn

from jobs.contract.errors import Mistake
from jobs.contract.train_settings import LoraSettings


def add_adapters(model: Any, settings: LoraSettings) -> None:
    """Add adapters to a model on the meta device, and freeze all of its own weights."""
    import peft

    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=settings.dropout,
        target_modules=settings.targets or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    names = {name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")}
    names = {name for name in names if model.get_submodule(name) is not model.get_output_embeddings()}
    for target in settings.targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise Mistake(
                f'train.lora.targets: the blocks have no linear layer "{target}". They have {known}.'
            )
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, model)
    if any(
        "lora_" in name and name.partition(".lora_")[0] not in names for name, _ in model.named_parameters()
    ):
        raise Mistake("train.lora: only plain linear layers can be merged. Name some in train.lora.targets.")


@torch.no_grad()
def reset_adapters(block: nn.Module) -> None:
    """Initialize the adapters as peft does, so that they add nothing yet."""
    for name, parameter in block.named_parameters():
        if ".lora_A." in name:
            nn.init.kaiming_uniform_(parameter, a=math.sqrt(5))
        elif ".lora_B." in name:
            parameter.zero_()


class TrainedRows(nn.Module):
    """What is added to some tokens' rows of the frozen embedding and output layer.

    peft's own version keeps whole rows inside the embedding, which sharding and the chunked loss can't use.
    """

    def __init__(self, model: Any, token_ids: list[int], device: torch.device) -> None:
        super().__init__()
        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        self._ids = torch.tensor(token_ids, device=device)
        self.inputs = nn.Parameter(torch.zeros(len(token_ids), embedding.weight.shape[1], device=device))
        is_tied = output.weight is embedding.weight
        self.outputs = None if is_tied else nn.Parameter(torch.zeros_like(self.inputs))
        embedding.register_forward_hook(self._after_embedding)
        output.register_forward_hook(self._after_output_layer)

    def in_output_layer(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.index_add(0, self._ids, self._of_output_layer)

    @property
    def _of_output_layer(self) -> torch.Tensor:
        return self.inputs if self.outputs is None else self.outputs

    def _after_embedding(
        self, layer: nn.Module, given: tuple[torch.Tensor], vectors: torch.Tensor
    ) -> torch.Tensor:
        added = (given[0][..., None] == self._ids).to(self.inputs.dtype) @ self.inputs
        # Gemma scales what it looks up.
        return vectors + (added * getattr(layer, "embed_scale", 1)).to(vectors.dtype)

    def _after_output_layer(
        self, layer: nn.Module, given: tuple[torch.Tensor], logits: torch.Tensor
    ) -> torch.Tensor:
        return logits.index_add(-1, self._ids, given[0] @ self._of_output_layer.T)
