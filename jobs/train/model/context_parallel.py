"""Splits each sequence over some ranks, as DeepSpeed's Ulysses does.

A rank holds a run of the tokens with all heads, and for attention alone it trades that for all tokens of a
few heads. So attention, its masks and the positions stay those of a whole sequence.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_HEADS, _TOKENS = 1, 2
"""The dimensions of queries, keys and values. Attention's result has them the other way round."""


@dataclass
class SequenceSplit:
    group: Any
    size: int
    rank: int
    key_copies: int
    """Where there are too few key-value heads to go round, each is repeated so often."""
    is_on: bool = True

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's tokens, in memory of their own, so that the others' can be freed."""
        return whole.chunk(self.size, 1)[self.rank].clone() if self.is_on else whole

    def trade(self, tensor: torch.Tensor, cut: int, join: int) -> torch.Tensor:
        if not self.is_on:
            return tensor
        parts = torch.stack(tensor.chunk(self.size, cut))
        return torch.cat(all_to_all_single_autograd(parts, None, None, self.group).unbind(), join)

    @contextmanager
    def off(self) -> Iterator[None]:
        """Meanwhile every rank computes whole sequences, which may have any length."""
        self.is_on = False
        yield
        self.is_on = True


def split_attention(name: str) -> str:
    """Register an attention that trades around the named one and has its masks. Returns the new name."""
    transformers.AttentionInterface.register(f"split_{name}", partial(_attend, ALL_ATTENTION_FUNCTIONS[name]))
    if name in ALL_MASK_ATTENTION_FUNCTIONS:
        transformers.AttentionMaskInterface.register(f"split_{name}", ALL_MASK_ATTENTION_FUNCTIONS[name])
    return f"split_{name}"


def _attend(
    attention: Callable[..., Any],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *arguments: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    split: SequenceSplit = module.sequence_split
    if split.key_copies > 1:
        key, value = (each.repeat_interleave(split.key_copies, _HEADS) for each in (key, value))
    by_heads = [split.trade(each, _HEADS, _TOKENS) for each in (query, key, value)]
    result = attention(module, *by_heads, *arguments, **options)[0]
    return split.trade(result, cut=1, join=2), None


def split_sequences(blocks: Sequence[nn.Module], group: Any, key_heads: int) -> SequenceSplit:
    """`key_heads` are those of one tensor-parallel rank. The model must be built with `split_attention`."""
    split = SequenceSplit(
        group, group.size(), group.rank(), group.size() // math.gcd(group.size(), key_heads)
    )
    for block in blocks:
        block.self_attn.sequence_split = split
        block.self_attn.num_key_value_groups //= split.key_copies
        block.register_forward_pre_hook(partial(_own_inputs, split, block is blocks[0]), with_kwargs=True)
    return split


def _own_inputs(
    split: SequenceSplit, is_first: bool, block: nn.Module, arguments: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model embeds whole sequences, so that transformers makes their masks and rotations as usual."""
    hidden, *others = arguments
    rotations = tuple(map(split.own, options["position_embeddings"]))
    return (split.own(hidden) if is_first else hidden, *others), options | {"position_embeddings": rotations}
