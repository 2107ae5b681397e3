"""Lay a plain model out over the job's processes."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from jobs.contract.train import TrainJob
from jobs.training.fusion import fuse_projections
from jobs.training.loss import IGNORED, OutputLoss
from jobs.training.models import blocks_of, build_on_meta, initialize, scale_residual_outputs
from jobs.training.world import World

_GPT_PLAN = ("attn.c_attn", "mlp.c_fc"), ("attn.c_proj", "mlp.c_proj")
_LLAMA_PLAN = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"),
    ("self_attn.o_proj", "mlp.down_proj"),
)


class WithLoss(nn.Module):
    """The model and its loss as one module, so that the output layer is gathered while the loss needs it."""

    def __init__(self, model: Any, output_loss: OutputLoss | None) -> None:
        super().__init__()
        self.model, self._output_loss = model, output_loss

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        """The summed loss, or with no labels the logits."""
        if labels is not None and self._output_loss:
            hidden = self.model.base_model(input_ids, use_cache=False).last_hidden_state
            return self._output_loss(hidden, self.model.lm_head.weight, labels)
        # An unknown model may scale or cap its logits, so it has to make them itself.
        output = self.model(input_ids, use_cache=False)
        logits = output.logits.float()
        if labels is None:
            return logits.clone()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        if self.training and (balance := output.get("aux_loss")) is not None:
            weight = getattr(self.model.config, "router_aux_loss_coef", 0)
            loss = loss + weight * balance * (labels != IGNORED).sum()
        return loss


def build_parallel(job: TrainJob, world: World) -> WithLoss:
    """The model with its first weights. No more than one block is ever whole on a device."""
    shape, settings = job.recipe.model, job.settings
    model = build_on_meta(shape, job.vocab_size, min(job.corpus.eod_id, job.vocab_size - 1))
    blocks = blocks_of(model)
    inside = {module for block in blocks.values() for module in block.modules()}
    initialize(model, "", [m for m in model.modules() if m not in inside], world.device, settings.seed)
    # Replication is sharding into one part, which gives every layout the same fp32 master weights.
    shard = partial(
        fully_shard,
        mesh=world.mesh["replicate", "shard"] if world.mesh["replicate"].size() > 1 else world.mesh["shard"],
        mp_policy=MixedPrecisionPolicy(
            torch.bfloat16 if settings.precision == "bf16" else None, torch.float32
        ),
    )
    for name, block in blocks.items():
        initialize(model, name, list(block.modules()), world.device, settings.seed)
        if not shape.config:
            scale_residual_outputs(block, shape.layers)
        _tune(block, job, world)
        shard(block, reshard_after_forward=world.mesh["shard"].size() > 1)
    output_loss = None if shape.config else OutputLoss(bool(settings.compile))
    return shard(WithLoss(model, output_loss), reshard_after_forward=False)


def _tune(block: nn.Module, job: TrainJob, world: World) -> None:
    shape, settings = job.recipe.model, job.settings
    if world.tensor_size > 1:
        _split_tensors(block, shape.architecture, world)
    elif settings.compile and not shape.config and shape.architecture != "gpt":
        fuse_projections(block)
    if settings.compile:
        block.forward = torch.compile(block.forward, dynamic=False)
    if settings.activation_checkpointing:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _split_tensors(block: nn.Module, architecture: str, world: World) -> None:
    columns, rows = _GPT_PLAN if architecture == "gpt" else _LLAMA_PLAN
    plan = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
    parallelize_module(block, world.mesh["tensor"], plan)
    attention = block.attn if architecture == "gpt" else block.self_attn
    for count in ("num_heads", "num_key_value_heads"):
        if hasattr(attention, count):
            setattr(attention, count, getattr(attention, count) // world.tensor_size)
