"""How a block computes, apart from what it holds: tensor parallelism, FP8, compiling, recomputing."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from jobs.contract.train import TrainJob
from jobs.training.fusion import fuse_projections
from jobs.training.world import World

_GPT_PLAN = ("attn.c_attn", "mlp.c_fc"), ("attn.c_proj", "mlp.c_proj")
_LLAMA_PLAN = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"),
    ("self_attn.o_proj", "mlp.down_proj"),
)
_COSTLY = ("aten.mm.", "aten.addmm.", "aten._scaled_", "flex_attention")
"""How the names of the operations start whose results selective recomputing keeps."""
_FP8_MULTIPLE = 16


def tune(block: nn.Module, job: TrainJob, world: World) -> None:
    shape, settings = job.recipe.model, job.settings
    is_selective = settings.activation_checkpointing == "selective"
    if settings.precision == "fp8":
        _use_fp8(block, emulate=not job.gpus)
    replaces_layers = settings.precision == "fp8" or settings.lora.rank
    if world.tensor_size > 1:
        _split_tensors(block, shape.architecture, world)
    elif settings.compile and not (
        shape.config or shape.architecture == "gpt" or replaces_layers or is_selective
    ):
        fuse_projections(block)
    if is_selective:
        # Inside the compiler, which then chooses by the same policy.
        contexts = partial(create_selective_checkpoint_contexts, _keeps_costly)
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
    if settings.compile:
        block.forward = torch.compile(block.forward, dynamic=False)
    if settings.activation_checkpointing is True:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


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
            layer.forward = partial(_only_in_training, layer)


def _only_in_training(layer: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    """Validation measures the model as it will be converted."""
    return (type(layer) if layer.training else nn.Linear).forward(layer, hidden)


def _split_tensors(block: nn.Module, architecture: str, world: World) -> None:
    columns, rows = _GPT_PLAN if architecture == "gpt" else _LLAMA_PLAN
    plan = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
    parallelize_module(block, world.mesh["tensor"], plan)
    attention = block.attn if architecture == "gpt" else block.self_attn
    for count in ("num_heads", "num_key_value_heads"):
        if hasattr(attention, count):
            setattr(attention, count, getattr(attention, count) // world.tensor_size)


def join_head_norms(parameters: dict[str, nn.Parameter], world: World) -> None:
    """Qwen 3's heads share a norm, so each rank that splits them has only a part of its gradient."""
    for name, parameter in parameters.items() if world.tensor_size > 1 else ():
        if name.endswith((".q_norm.weight", ".k_norm.weight")):
            dist.all_reduce(parameter.grad.to_local(), group=world.mesh["tensor"].get_group())
