"""Lay a plain model out over the job's processes."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from jobs.contract.train import TrainJob
from jobs.training.balancing import Balancing
from jobs.training.fusion import fuse_projections
from jobs.training.loss import IGNORED, OutputLoss
from jobs.training.models import blocks_of, build_on_meta, initialize, scale_residual_outputs
from jobs.training.world import World

_GPT_PLAN = ("attn.c_attn", "mlp.c_fc"), ("attn.c_proj", "mlp.c_proj")
_LLAMA_PLAN = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"),
    ("self_attn.o_proj", "mlp.down_proj"),
)


class Losses(NamedTuple):
    """Each is a sum over tokens, so that micro-batches and ranks add up."""

    language: torch.Tensor
    aux: torch.Tensor | None = None
    """A mixture of experts' load-balancing loss, unweighted."""


class WithLoss(nn.Module):
    """The model and its loss as one module, so that the output layer is gathered while the loss needs it."""

    def __init__(self, model: Any, output_loss: OutputLoss | None) -> None:
        super().__init__()
        self.model, self._output_loss, self.balancing = model, output_loss, Balancing.of(model)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor | None = None) -> Any:
        """`Losses`, or with no labels the logits."""
        if labels is None:
            return self.model(input_ids, use_cache=False).logits.float().clone()
        if self._output_loss:
            hidden = self.model.base_model(input_ids, use_cache=False).last_hidden_state
            return Losses(self._output_loss(hidden, self.model.lm_head.weight, labels))
        if self.balancing and self.training:
            return self._balanced(input_ids, labels, self.balancing)
        # An unknown model may scale or cap its logits, so it has to make them itself.
        return Losses(_cross_entropy(self.model(input_ids, use_cache=False).logits, labels))

    def _balanced(self, input_ids: torch.Tensor, labels: torch.Tensor, balancing: Balancing) -> Losses:
        # The last rows may only fill the micro-batch, and mustn't count as load. The rank must still run one.
        real = int((labels[:, 0] != IGNORED).sum())
        rows = slice(max(1, real))
        output = self.model(input_ids[rows], use_cache=False, output_router_logits=True)
        tokens = real * labels.shape[1]
        return Losses(_cross_entropy(output.logits, labels[rows]), balancing.loss(output) * tokens)


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum")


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
