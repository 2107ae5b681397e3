"""Change how a transformer block computes: tensor parallelism, FP8, fusion, compiling and recomputation."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo import config as dynamo
from torch._functorch import config as partitioner
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from jobs.contract.train import TrainJob
from jobs.train.model.build import extend
from jobs.train.model.tensor_parallel import split_tensors

_COSTLY = ("aten.mm.", "aten.addmm.", "aten._scaled_", "flex_attention")
"""How the names of the operations start whose results selective recomputing keeps."""
_RECOMPUTING_LIMITS = (
    "ban_recompute_used_far_apart",
    "ban_recompute_long_fusible_chains",
    "ban_recompute_materialized_backward",
)
"""By these rules the compiler keeps a cheap result because computing it again would take another kernel."""
_MOST_GRAPHS = 512
_FP8_MULTIPLE = 16
_FUSED_GROUPS = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}
"""In the order in which the built-in architectures call them."""


def transform_block(block: nn.Module, job: TrainJob, tensor_mesh: DeviceMesh) -> None:
    """Blocks share their compiled code only if they are given the very same mesh object."""
    shape, settings = job.recipe.model, job.settings
    is_selective = settings.activation_checkpointing == "selective"
    if settings.precision == "fp8":
        _use_fp8(block, emulate=not job.gpus)
    replaces_layers = settings.precision == "fp8" or settings.lora.rank
    if tensor_mesh.size() > 1:
        split_tensors(block, shape.architecture, tensor_mesh)
    elif settings.compile and not (shape.config or shape.architecture == "gpt" or replaces_layers):
        _fuse_projections(block, ("self_attn",) if shape.experts else tuple(_FUSED_GROUPS))
    if settings.compile:
        _let_compiler_recompute(is_selective)
        # In some families every block differs, and past this limit the rest would run uncompiled.
        dynamo.recompile_limit = dynamo.accumulated_recompile_limit = _MOST_GRAPHS
        block.forward = torch.compile(block.forward, dynamic=False)
    elif is_selective:
        contexts = partial(create_selective_checkpoint_contexts, _keeps_costly)
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
    if settings.activation_checkpointing is True:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _let_compiler_recompute(is_selective: bool) -> None:
    """Selective checkpointing for compiled blocks. Products, attention and collectives are always kept.

    A `checkpoint` inside the compiled code would do the same, but the compiler gives up on one whose code
    has a side effect, and transformers' blocks have several.
    """
    for rule in _RECOMPUTING_LIMITS:
        setattr(partitioner, rule, not is_selective)


def _keeps_costly(context: Any, operation: Any, *arguments: Any, **options: Any) -> CheckpointPolicy:
    return (
        CheckpointPolicy.MUST_SAVE
        if str(operation).startswith(_COSTLY)
        else CheckpointPolicy.PREFER_RECOMPUTE
    )


def _use_fp8(block: nn.Module, emulate: bool) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def suits(layer: nn.Module, name: str) -> bool:
        return type(layer) is nn.Linear and not any(size % _FP8_MULTIPLE for size in layer.weight.shape)

    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
    convert_to_float8_training(block, module_filter_fn=suits, config=config)
    for layer in block.modules():
        if type(layer).__name__ == "Float8Linear":
            extend(layer, _OnlyInTraining)


class _OnlyInTraining(nn.Module):
    """Validation measures the model as it will be converted."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return (
            super().forward(hidden) if self.training else nn.functional.linear(hidden, self.weight, self.bias)
        )


def _joined_product(hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(hidden, torch.cat(weights))


class _FusedProduct(torch.autograd.Function):
    """Autograd would keep the joined weights for the backward pass: an unsharded copy in every layer."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden, *weights)
        return _joined_product(hidden, *weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        hidden, *weights = ctx.saved_tensors
        rows, sizes = gradient.flatten(0, -2), [len(weight) for weight in weights]
        # Weight by weight. The compiler would merge a second `cat` with the first, and keep that after all.
        first, *parts = rows.split(sizes, -1)
        to_hidden = first @ weights[0]
        for part, weight in zip(parts, weights[1:], strict=False):
            to_hidden = to_hidden.addmm(part, weight)
        return to_hidden.view_as(hidden), *(rows.T @ hidden.flatten(0, -2)).split(sizes)


class _FirstFusedLinear(nn.Linear):
    others: tuple[nn.Linear, ...]
    waiting: list[torch.Tensor]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weights = [self.weight, *(other.weight for other in self.others)]
        # Without gradients, the compiler of torch 2.8 to 2.11 calls such a function with no `ctx`.
        product = _FusedProduct.apply if torch.is_grad_enabled() else _joined_product
        mine, *theirs = product(hidden, *weights).split([len(weight) for weight in weights], -1)
        self.waiting.clear()
        self.waiting.extend(theirs)
        return mine


class _LaterFusedLinear(nn.Linear):
    waiting: list[torch.Tensor]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.waiting.pop(0)


def _fuse_projections(block: nn.Module, owners: tuple[str, ...]) -> None:
    """Join the projections of a built-in block that has no biases and no tensor parallelism."""
    for owner in owners:
        first, *others = (block.get_submodule(f"{owner}.{name}") for name in _FUSED_GROUPS[owner])
        first.__class__, first.others, first.waiting = _FirstFusedLinear, tuple(others), []
        for other in others:
            other.__class__, other.waiting = _LaterFusedLinear, first.waiting
