"""Splits a block's attention and feed-forward layer over the ranks, with four all-reduces in a step."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from jobs.train.model.build import extend

_GPT_PLAN = ("attn.c_attn", "mlp.c_fc"), ("attn.c_proj", "mlp.c_proj")
_LLAMA_PLAN = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"),
    ("self_attn.o_proj", "mlp.down_proj"),
)


def split_tensors(block: nn.Module, architecture: str, mesh: DeviceMesh) -> None:
    columns, rows = _GPT_PLAN if architecture == "gpt" else _LLAMA_PLAN
    plan = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
    parallelize_module(block, mesh, plan)
    attention = block.attn if architecture == "gpt" else block.self_attn
    for count in ("num_heads", "num_key_value_heads"):
        if hasattr(attention, count):
            setattr(attention, count, getattr(attention, count) // mesh.size())
    for module in (attention, block.mlp):
        module.tensor_mesh = mesh
        extend(module, _SharedInput)


class _SharedInput(nn.Module):
    """Makes its input a DTensor once, and not in each projection that reads it.

    The projections' gradients are then added up before their one all-reduce.
    """

    def forward(self, hidden_states: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        shared = DTensor.from_local(hidden_states, self.tensor_mesh, [Replicate()], run_check=False)
        return super().forward(shared, *arguments, **options)


def join_head_norms(parameters: dict[str, nn.Parameter], mesh: DeviceMesh) -> None:
    """Qwen 3's heads share a norm, so each rank that splits them has only a part of its gradient."""
    if names := [name for name in parameters if name.endswith((".q_norm.weight", ".k_norm.weight"))]:
        parts = [parameters[name].grad.to_local() for name in names]
        dist.all_reduce(joined := torch.cat(parts), group=mesh.get_group("tensor"))
        torch._foreach_copy_(parts, joined.split([len(part) for part in parts]))
