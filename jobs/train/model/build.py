"""From a recipe to one of transformers' own models, with no memory behind it yet."""

import math
import zlib
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import masking_utils
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from jobs.contract.architectures import config_keys
from jobs.contract.errors import Mistake
from jobs.contract.recipe import PRETRAINED, ModelShape, padded_vocabulary
from jobs.contract.suggest import did_you_mean
from jobs.train.data.order import mix

# transformers builds no mask for an attention of a name that it doesn't know, whichever its version.
CAUSAL_SDPA = "causal_sdpa"
transformers.AttentionInterface.register(CAUSAL_SDPA, sdpa_attention_forward)
# Under a name of ours, since some classes that can use it don't say so. It needs no dense mask.
BLOCK_SPARSE = "block_sparse"
transformers.AttentionInterface.register(BLOCK_SPARSE, flex_attention_forward)
transformers.AttentionMaskInterface.register(BLOCK_SPARSE, masking_utils.flex_attention_mask)


def build_on_meta(shape: ModelShape, vocab_size: int, eod_id: int, attention: str = "") -> Any:
    keys = config_keys(shape)
    tokens = {"bos_token_id": eod_id, "eos_token_id": eod_id, "pad_token_id": None}
    # Padding would take part in the softmax, with logits that may be far above a trained model's.
    own = (
        {"vocab_size": vocab_size}
        if keys.pop(PRETRAINED, False)
        else {"vocab_size": padded_vocabulary(vocab_size), **tokens}
    )
    keys |= {**own, "dtype": "float32"}
    keys.pop("torch_dtype", None)
    if (kind := keys["model_type"]) not in transformers.CONFIG_MAPPING:
        hint = did_you_mean(kind, transformers.CONFIG_MAPPING.keys())
        raise Mistake(f'train.model.config: transformers has no model_type "{kind}".{hint}')
    attention = attention or CAUSAL_SDPA * is_plainly_causal(shape)
    chosen = {"attn_implementation": attention} if attention else {}
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(**keys)
            model = transformers.AutoModelForCausalLM.from_config(config, **chosen)
    except ValueError as error:
        raise Mistake(f"train.model: transformers can't build it: {str(error).splitlines()[0]}") from error
    model.config.architectures = [type(model).__name__]
    return model


def is_plainly_causal(shape: ModelShape) -> bool:
    """Whether every layer sees all earlier tokens, and is known to need no mask for that."""
    if not isinstance(keys := shape.config, dict):
        return not shape.sliding_window
    has_window = keys.get("sliding_window", shape.family == "mistral") and keys.get(
        "use_sliding_window", True
    )
    return shape.is_pretrained and shape.is_llama_like and not has_window


def known_borders(has_borders: bool) -> AbstractContextManager[object]:
    """Tells transformers whether rows hold several documents, for the length of a forward pass.

    To find out by itself it waits for the GPU, and a micro-batch that happens to have no border gets another
    kind of mask, for which every block is compiled again.
    """

    def documents(positions: torch.Tensor) -> torch.Tensor | None:
        return (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1) if has_borders else None

    return patch.object(masking_utils, "find_packed_sequence_indices", documents, create=True)


def blocks_of(model: Any) -> dict[str, nn.Module]:
    """The repeated layers, by name."""
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        nested = any(name.startswith(f"{outer}.") for outer in blocks)
        if any(each.__name__ in (model._no_split_modules or ()) for each in _classes(module)) and not nested:
            blocks[name] = module
    return blocks


def _classes(module: nn.Module) -> tuple[type, ...]:
    """Sharding puts a class of another name in front of the module's own."""
    return type(module).__mro__ if isinstance(module, FSDPModule) else (type(module),)


def has_recurrent_layers(model: Any) -> bool:
    """Whether some layer mixes tokens otherwise than by softmax attention, so that no mask holds it back."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    convolves = any(isinstance(each, nn.Conv1d) for each in model.get_decoder().modules())
    return convolves or any(word in kind for kind in kinds for word in ("linear", "conv", "mamba"))


def extend(module: nn.Module, mixin: type) -> None:
    """Puts a class in front of the module's own, to change how it computes.

    With a hook or a `forward` of its own, each block would be compiled anew, and only the first few at all.
    """
    module.__class__ = _extended(module.__class__, mixin)


@cache
def _extended(base: type, mixin: type) -> type:
    return type(base.__name__, (mixin, base), {})


@torch.no_grad()
def initialize(model: Any, part: str, modules: list[nn.Module], device: torch.device, seed: int) -> None:
    """Give some of the model's modules memory and first values.

    Whole tensors are drawn from a seed made of the part's name, so every rank and layout gets the same ones.
    """
    for module in modules:
        module.to_empty(device=device, recurse=False)
        for parameter in module.parameters(recurse=False):
            parameter.fill_(math.nan)
    # `to_empty` parts the output layer from the embedding.
    model.tie_weights()
    torch.manual_seed(mix(seed, zlib.crc32(part.encode())))
    # Children first, since a parent may refine what they got.
    for module in reversed(modules):
        model._init_weights(module)
    for module in modules:
        if any(parameter.isnan().any() for parameter in module.parameters(recurse=False)):
            raise Mistake(f"train.model.config: transformers gives {type(module).__name__} no first weights.")


@torch.no_grad()
def scale_residual_outputs(block: nn.Module, layers: int) -> None:
    """Scale the outputs as GPT-2 and Megatron do, so that the residual stream doesn't grow with depth."""
    if hasattr(block, "post_feedforward_layernorm"):
        # OLMo normalizes these outputs, and leaves them as they are drawn.
        return
    for name, parameter in block.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
            parameter /= math.sqrt(2 * layers)
