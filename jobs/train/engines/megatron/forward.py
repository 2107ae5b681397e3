"""Forward passes of a Megatron model that is split over ranks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as layout
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch.utils.data import default_collate

from jobs.contract.train import TrainJob
from jobs.train.by_position import band_starts, sum_by_position
from jobs.train.checkpoints.saving import PROBE_ROWS, PROBE_TOKENS, Probe
from jobs.train.data.sequences import Sequences
from jobs.train.engines.megatron.samples import Batch, Samples


def own_share(batch: Batch) -> Batch:
    """Move this context-parallel rank's tokens to the GPU.

    Megatron gives it an early piece and a late one.
    """
    size, rank = layout.get_context_parallel_world_size(), layout.get_context_parallel_rank()
    moved = {name: values.cuda(non_blocking=True) for name, values in batch.items()}
    if size == 1:
        return moved
    pieces = {name: values.chunk(2 * size, dim=1) for name, values in moved.items()}
    return {name: torch.cat([each[rank], each[-1 - rank]], dim=1) for name, each in pieces.items()}


class Forward:
    """Calls a model on a rank's share of a micro-batch."""

    def __init__(self, job: TrainJob) -> None:
        self.eod_id = job.corpus.eod_id if job.recipe.document_masking else None
        self.packs_documents = False
        """Transformer Engine takes the documents' borders, and Megatron's own attention takes a mask."""

    def __call__(self, model: Any, batch: Batch, labelled: bool = True) -> torch.Tensor:
        """Each token's loss, or the logits. The logits are always those of one unbroken document."""
        ids, positions = batch["tokens"], batch["position_ids"]
        # With no mask, attention makes the causal one itself.
        if self.eod_id is None or not labelled:
            return model(ids, positions, None, labels=batch["labels"] if labelled else None)
        if self.packs_documents:
            return model(ids, positions, None, labels=batch["labels"], packed_seq_params=_borders(positions))
        places = torch.arange(ids.shape[1], device=ids.device)
        is_hidden = (places > places[:, None]) | (places < (places - positions)[..., None])
        return model(ids, positions, is_hidden[:, None], labels=batch["labels"])


def _borders(positions: torch.Tensor) -> PackedSeqParams:
    """For a micro-batch of one row."""
    [row] = positions
    starts = torch.cat([(row == 0).nonzero().flatten(), row.new_tensor([len(row)])]).int()
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=starts,
        cu_seqlens_kv=starts,
        max_seqlen_q=len(row),
        max_seqlen_kv=len(row),
    )


class SplitModel:
    """Every rank makes the same calls.

    Each pass has training's own shapes, which FP8, compiled kernels and overlap buffers are set up for.
    """

    losses_are_own = False

    def __init__(self, chunks: Sequence[Any], job: TrainJob, forward: Forward) -> None:
        """`chunks` are this rank's parts of the model, one for each virtual pipeline stage."""
        self._chunks, self._recipe, self._forward = list(chunks), job.recipe, forward
        self.state_bytes, self.copies = 14 * job.recipe.model.parameters(job.vocab_size), 1
        layers = (each for chunk in chunks for each in chunk.modules() if isinstance(each, TransformerLayer))
        self.timed_block = next(layers, None)

    def summed_losses(self, sequences: Sequences, count: int) -> Iterator[torch.Tensor]:
        for first in range(0, count, self._recipe.global_batch_size):
            yield self._summed_loss(Samples(sequences, eod_id=self._forward.eod_id), first, count)

    def _summed_loss(self, samples: Samples, first: int, stop: int) -> torch.Tensor:
        """Sum this rank's loss over one global batch from `first`, leaving out the samples from `stop` on."""
        size, rank = layout.get_data_parallel_world_size(), layout.get_data_parallel_rank()
        numbers = torch.arange(first + rank, first + self._recipe.global_batch_size, size, device="cpu")
        batches = []
        for rows in numbers.split(self._recipe.micro_batch_size):
            batches.append(default_collate([samples[number] for number in rows.tolist()]))
            batches[-1]["loss_mask"] *= (rows < stop)[:, None]
        context = self._recipe.model.context

        def summed(losses: torch.Tensor, batch: Batch) -> torch.Tensor:
            return sum_by_position(losses, batch["loss_mask"] > 0, batch["position_ids"], context)

        nothing = torch.zeros(2, len(band_starts(context)), device="cuda")
        return (
            sum(self._run(batches, summed, labelled=True), nothing)
            / layout.get_tensor_model_parallel_world_size()
        )

    def probe(self, sequences: Sequences) -> Probe | None:
        samples = Samples(sequences)
        ids = torch.stack([samples[number]["tokens"][:PROBE_TOKENS] for number in range(PROBE_ROWS)])
        if (logits := self._logits_on_one_rank(ids)) is None:
            return None
        return {"input_ids": ids[: len(logits), : logits.shape[1]].clone(), "logits": logits}

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        """The same on every rank, for as many of the rows and tokens as one rank computes."""
        box = [self._logits_on_one_rank(ids)]
        source = torch.tensor([0 if box[0] is None else dist.get_rank()], device="cuda")
        dist.all_reduce(source)
        dist.broadcast_object_list(box, src=int(source))
        return box[0]

    def _logits_on_one_rank(self, ids: torch.Tensor) -> torch.Tensor | None:
        rows, context = self._recipe.micro_batch_size, self._recipe.model.context
        # No token sees later ones, so the start of a sequence gives what it would give alone.
        length = min(ids.shape[1], context // (2 * layout.get_context_parallel_world_size()))
        corner, tokens = (slice(min(rows, len(ids))), slice(length)), ids.new_zeros(rows, context)
        tokens[corner] = ids[corner]
        batch = {"tokens": tokens, "position_ids": torch.arange(context).repeat(rows, 1)}
        # An interleaved pipeline takes its micro-batches in groups of one for each stage.
        batches = [batch] * self._recipe.pipeline_parallel
        if not (
            found := self._run(batches, lambda logits, _: logits[corner].float().clone(), labelled=False)
        ):
            return None
        shares = [torch.empty_like(found[0]) for _ in range(self._recipe.tensor_parallel)]
        dist.all_gather(shares, found[0].contiguous(), group=layout.get_tensor_model_parallel_group())
        if layout.get_tensor_model_parallel_rank() or layout.get_data_parallel_rank(
            with_context_parallel=True
        ):
            return None
        return torch.cat(shares, dim=-1).cpu()

    @torch.no_grad()
    def _run(
        self, batches: list[Batch], keep: Callable[[torch.Tensor, Batch], torch.Tensor], labelled: bool
    ) -> list[torch.Tensor]:
        """What `keep` makes of each micro-batch's output. Empty but on the last pipeline stage."""

        def step(remaining: Any, model: Any) -> tuple[torch.Tensor, Callable[..., torch.Tensor]]:
            batch = own_share(next(remaining))
            return self._forward(model, batch, labelled), lambda output, non_loss_data: keep(output, batch)

        self._set_training(False)
        kept = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[iter(batches) for _ in self._chunks],
            model=self._chunks,
            num_microbatches=len(batches),
            seq_length=self._recipe.model.context,
            micro_batch_size=self._recipe.micro_batch_size,
            forward_only=True,
            collect_non_loss_data=True,
        )
        self._set_training(True)
        return list(kept)

    def _set_training(self, training: bool) -> None:
        for chunk in self._chunks:
            chunk.train(training)
