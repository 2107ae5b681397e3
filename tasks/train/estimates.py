"""Rough figures for a plan: memory on a GPU, disk for checkpoints, and time."""

from typing import NamedTuple

from jobs.contract.recipe import ModelShape, Parameters, Recipe
from jobs.contract.train_settings import TrainSettings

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


def value_bytes(settings: TrainSettings) -> int:
    return 4 if settings.precision == "fp32" else 2


def layer_values(shape: ModelShape, settings: TrainSettings, tensor: int) -> float:
    """What a block keeps of each token for the backward pass, with attention that stores no scores."""
    attention = 2 * shape.hidden + 2 * shape.hidden * shape.kv_heads / shape.heads
    is_gpt = shape.architecture == "gpt"
    # A compiler or fused kernels compute the activation function and the norms' inner steps again.
    fused = settings.compile or settings.engine != "torch"
    feed_forward = shape.ffn * (2 if is_gpt else 3 if fused else 4)
    unsplit = shape.hidden * (4 if fused or shape.architecture != "llama" else 8)
    return unsplit / (tensor if settings.sequence_parallel else 1) + (attention + feed_forward) / tensor


def activation_bytes(shape: ModelShape, settings: TrainSettings, tensor: int, tokens: float) -> float:
    """For a micro-batch of this many tokens on one GPU, without its loss."""
    layer = layer_values(shape, settings, tensor)
    kept = shape.layers * shape.hidden + layer if settings.activation_checkpointing else shape.layers * layer
    if settings.activation_checkpointing == "selective":
        # What the matrix products and attention gave.
        is_gpt, queries_and_keys = (
            shape.architecture == "gpt",
            shape.hidden * (1 + shape.kv_heads / shape.heads),
        )
        widths = 2 * queries_and_keys + shape.ffn * (1 if is_gpt else 2)
        # The compiler also keeps them as they are after the rotation.
        widths += queries_and_keys if settings.compile and not is_gpt else 0
        kept += shape.layers * (widths / tensor + shape.hidden)
    return value_bytes(settings) * tokens * kept


def checkpoint_bytes(parameters: Parameters) -> int:
    """The weights and two moments, in fp32."""
    return 12 * parameters.total


def checkpoints_at_once(recipe: Recipe, settings: TrainSettings) -> int:
    """Those kept, the best, one being written, and the milestones."""
    most, every = settings.keep_checkpoints + 2, recipe.checkpoint_every
    milestones = recipe.max_steps // settings.keep_every if settings.keep_every else 0
    return milestones + (min(most, -(-recipe.max_steps // every)) if isinstance(every, int) else most)


def seconds_a_step(flops: int, settings: TrainSettings, gpus: int) -> float:
    return flops / (gpus * (settings.gpu_tflops or ASSUMED_TFLOPS) * 1e12 * ASSUMED_MFU)
