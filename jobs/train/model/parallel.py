"""Lay a plain model out over the job's processes."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from jobs.contract.train import StartingWeights, TrainJob
from jobs.train.data.batches import stops_at_borders
from jobs.train.data.chat_rows import IGNORED
from jobs.train.model.adapters import TrainedRows, add_adapters, reset_adapters
from jobs.train.model.balancing import Balancing, Routers, asked_weight
from jobs.train.model.block_transforms import transform_block
from jobs.train.model.build import (
    BLOCK_SPARSE,
    CAUSAL_SDPA,
    blocks_of,
    build_on_meta,
    initialize,
    is_plainly_causal,
    known_borders,
    scale_residual_outputs,
)
from jobs.train.model.context_parallel import SequenceSplit, split_attention, split_sequences
from jobs.train.model.first_weights import load_into
from jobs.train.model.loss import OutputLoss, cross_entropy
from jobs.train.world import World


class Losses(NamedTuple):
    """Each is a sum over tokens, so that micro-batches and ranks add up."""

    language: torch.Tensor
    """Without gradients, this one is each token's."""
    aux: torch.Tensor | None = None
    """A mixture of experts' load-balancing loss, unweighted."""


class WithLoss(nn.Module):
    """The model and its loss as one module, so that the output layer is gathered while the loss needs it."""

    def __init__(
        self, model: Any, output_loss: OutputLoss | None, z_loss: float = 0, aux_loss: float | str = "config"
    ) -> None:
        super().__init__()
        self.model, self._output_loss, self.balancing = model, output_loss, Balancing.of(model, aux_loss)
        self._routers = Routers(model, self.balancing) if self.balancing else None
        self._z_loss = z_loss
        self.rows: TrainedRows | None = None
        self.split: SequenceSplit | None = None

    def own_tokens(self, whole: torch.Tensor) -> torch.Tensor:
        return self.split.own(whole) if self.split else whole

    def forward(
        self,
        input_ids: torch.Tensor,
        labels: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
    ) -> Any:
        """`Losses`, or with no labels the logits. transformers starts a document wherever `positions` do."""
        inputs = {"input_ids": input_ids} | ({} if positions is None else {"position_ids": positions})
        chunked = self._output_loss if labels is not None else None
        with known_borders(positions is not None):
            output = (self.model.base_model if chunked else self.model)(**inputs, use_cache=False)
        if labels is None:
            return output.logits.float().clone()
        labels = self.own_tokens(labels)
        if chunked:
            weight = self.model.lm_head.weight
            weight = self.rows.in_output_layer(weight) if self.rows else weight
            loss = chunked(output.last_hidden_state, weight, labels)
        else:
            # An unknown model may scale or cap its logits, so it has to make them itself.
            loss = cross_entropy(output.logits, labels, self._z_loss)
        return Losses(loss, _balance(self._routers, labels) if self._routers and self.training else None)


def _balance(routers: Routers, labels: torch.Tensor) -> torch.Tensor:
    """Rows with no labels only fill the micro-batch, and mustn't count as load."""
    labelled = labels != IGNORED
    # A micro-batch of such rows alone has no weight, but its loss must still be a number.
    rows = labelled.any(1, keepdim=True) | ~labelled.any()
    return routers.loss(rows.expand_as(labels)) * labelled.sum()


def build_parallel(job: TrainJob, world: World, weights: StartingWeights | None = None) -> WithLoss:
    """The model with random or given weights. No more than one block is ever whole on a device."""
    shape, settings = job.recipe.model, job.settings
    attention = split_attention(_attention(job) or "sdpa") if world.context_group else _attention(job)
    model = build_on_meta(shape, job.vocab_size, min(job.corpus.eod_id, job.vocab_size - 1), attention)
    if settings.lora.rank:
        add_adapters(model, settings.lora)
    blocks = blocks_of(model)
    inside = {module for block in blocks.values() for module in block.modules()}
    initialize(
        model, "", outer := [m for m in model.modules() if m not in inside], world.device, settings.seed
    )
    if weights:
        load_into(model, outer, weights, job.corpus.added_ids)
    # Replication is sharding into one part, which gives every layout the same fp32 master weights.
    shard = partial(
        _shard,
        mesh=world.mesh["replicate", "shard"] if world.mesh["replicate"].size() > 1 else world.mesh["shard"],
        mp_policy=MixedPrecisionPolicy(
            None if settings.precision == "fp32" else torch.bfloat16, torch.float32
        ),
    )
    tensor_mesh = world.mesh["tensor"]
    for name, block in blocks.items():
        initialize(model, name, list(block.modules()), world.device, settings.seed)
        reset_adapters(block)
        if weights:
            load_into(model, block.modules(), weights)
        elif not shape.config:
            scale_residual_outputs(block, shape.layers)
        transform_block(block, job, tensor_mesh)
        shard(block, reshard_after_forward=world.mesh["shard"].size() > 1)
    z_loss = job.recipe.z_loss
    output_loss = OutputLoss(bool(settings.compile), z_loss) if job.recipe.takes_chunked_loss else None
    whole = WithLoss(model, output_loss, z_loss, asked_weight(job))
    if world.context_group:
        key_heads = model.config.num_key_value_heads // world.tensor_size
        whole.split = split_sequences(list(blocks.values()), world.context_group, key_heads)
    if job.trained_rows:
        whole.rows = TrainedRows(model, job.trained_rows, world.device)
    return shard(whole, reshard_after_forward=False)


def _shard(module: Any, **options: Any) -> Any:
    """Its gradients are summed over the ranks, and not averaged, which gives wrong ones without an error.

    NCCL before 2.29.7 drops a tensor's last values when it averages over one rank, and torch 2.8's gloo sums.
    """
    fully_shard(module, **options)
    module.set_gradient_divide_factor(1.0)
    module.set_force_sum_reduction_for_comms(True)
    return module


def _attention(job: TrainJob) -> str:
    """Empty for the usual one. The block-sparse kernel has no backward pass on CPUs."""
    shape = job.recipe.model
    if not (stops_at_borders(job) or shape.sliding_window):
        return CAUSAL_SDPA * is_plainly_causal(shape)
    return BLOCK_SPARSE if job.gpus else "sdpa" * (not shape.config or shape.is_llama_like)
