"""Gives each rank of a Megatron model its share of the model of `train.init_from`, a tensor at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.utils import unwrap_model
from safetensors import safe_open

from jobs.contract.errors import Mistake
from jobs.contract.train import StartingWeights, TrainJob
from jobs.train.engines.megatron import layout
from jobs.train.model.first_weights import with_new_rows


@torch.no_grad()
def load_first_weights(chunks: Sequence[Any], job: TrainJob, weights: StartingWeights) -> None:
    """The description by which Megatron saves a model says which piece of which tensor each parameter is."""
    for chunk in unwrap_model(list(chunks)):
        apply_factories(pieces := chunk.sharded_state_dict())
        for piece in nested_values(pieces):
            if isinstance(piece, ShardedTensor):
                piece.data.copy_(_share(piece, job, weights))


def _share(piece: ShardedTensor, job: TrainJob, weights: StartingWeights) -> torch.Tensor:
    """The axes that Megatron puts in front are the layer's and the expert's."""
    stacked, starts = (
        piece.global_offset[: piece.prepend_axis_num],
        piece.global_offset[piece.prepend_axis_num :],
    )
    whole = (
        _in_layer(piece.key, *stacked, job=job, weights=weights) if stacked else _outer(piece, job, weights)
    )
    return whole[
        tuple(slice(start, start + size) for start, size in zip(starts, piece.local_shape, strict=True))
    ]


def _outer(piece: ShardedTensor, job: TrainJob, weights: StartingWeights) -> torch.Tensor:
    module, _, kind = piece.key.rpartition(".")
    names = [f"{theirs}.{kind}" for theirs, ours in layout.OUTSIDE_LAYERS.items() if ours == module]
    [stored] = _read(names, piece.key, weights)
    if job.corpus.added_ids and module in ("embedding.word_embeddings", "output_layer"):
        return with_new_rows(stored, piece.global_shape[0], job.corpus.added_ids)
    return stored


def _in_layer(key: str, layer: int, *expert: int, job: TrainJob, weights: StartingWeights) -> torch.Tensor:
    ours = key.removeprefix(layout.LAYERS)
    ours = layout.NORM_BEFORE_EXPERTS[0] if ours in layout.NORM_BEFORE_EXPERTS else ours
    known = [*layout.EXPERTS, *(start + kind for start in layout.IN_LAYERS for kind in ("weight", "bias"))]
    stack = "transformer.h" if job.recipe.model.architecture == "gpt" else "model.layers"
    names = [f"{stack}.{layer}.{theirs}" for theirs in known if layout.name_in_layer(theirs) == ours]
    return layout.fuse(_read(names, key, weights, expert), job.recipe.model)


def _read(
    names: list[str], key: str, weights: StartingWeights, index: tuple[int, ...] = ()
) -> list[torch.Tensor]:
    """Those of the names that the model has."""
    found = []
    for path, stored in filter(None, map(weights.tensors.get, names)):
        with safe_open(path, "pt") as file:
            found.append(file.get_slice(stored)[index or slice(None)])
    if not found:
        raise Mistake(f"train.init_from: its model has nothing for Megatron's {key}. See train.overrides.")
    return found
