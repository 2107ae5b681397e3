"""Rough figures for a plan: memory on a GPU, disk for checkpoints, and time."""

from typing import NamedTuple

from jobs.contract.recipe import Recipe, padded_vocabulary
from jobs.contract.train import TrainSettings

GIB = 1 << 30
ASSUMED_MFU = 0.4
ASSUMED_TFLOPS = 989
"""An H100's."""
_OVERHEAD = 3 * GIB
"""The CUDA context, NCCL's buffers and kernels' workspaces."""


class Memory(NamedTuple):
    """Bytes on each GPU."""

    state: float
    """Weights, gradients and the optimizer's moments."""
    activations: float

    @property
    def total(self) -> float:
        return self.state + self.activations + _OVERHEAD


def parameters(recipe: Recipe) -> tuple[float, float]:
    """Those of one block on one GPU, and those outside the blocks."""
    shape = recipe.model
    outer = shape.parameters(shape.vocab_size) - shape.layers * shape.parameters_per_layer
    return shape.parameters_per_layer / recipe.tensor_parallel, outer


def value_bytes(settings: TrainSettings) -> int:
    return 4 if settings.precision == "fp32" else 2


def activation_bytes(recipe: Recipe, settings: TrainSettings, data_size: int) -> float:
    shape, tensor = recipe.model, recipe.tensor_parallel
    # The values that a block keeps for each token, with an attention kernel that stores no scores.
    feed_forward = (2 if shape.architecture == "gpt" else 3) * shape.ffn
    unsplit = 5 * shape.hidden / (tensor if settings.sequence_parallel else 1)
    layer = unsplit + (4 * shape.hidden + feed_forward) / tensor
    kept = shape.layers * shape.hidden + layer if settings.activation_checkpointing else shape.layers * layer
    tokens = min(recipe.micro_batch_size, -(-recipe.global_batch_size // data_size)) * shape.context
    return value_bytes(settings) * tokens * (kept + padded_vocabulary(shape.vocab_size))


def checkpoint_bytes(recipe: Recipe) -> int:
    """The weights and two moments, in fp32."""
    return 12 * recipe.model.parameters(recipe.model.vocab_size)


def checkpoints_at_once(recipe: Recipe, settings: TrainSettings) -> int:
    """Those kept, the best, and one being written."""
    most, every = settings.keep_checkpoints + 2, recipe.checkpoint_every
    return min(most, -(-recipe.max_steps // every)) if isinstance(every, int) else most


def seconds_a_step(recipe: Recipe, settings: TrainSettings, gpus: int) -> float:
    flops = recipe.model.flops_per_token(recipe.model.parameters(recipe.model.vocab_size))
    return (
        flops * recipe.tokens_per_step / (gpus * (settings.gpu_tflops or ASSUMED_TFLOPS) * 1e12 * ASSUMED_MFU)
    )
