"""Rough figures for a plan: the size of a model, memory on a GPU, disk for checkpoints, and time."""

from typing import NamedTuple

from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.train_settings import TrainSettings
from tasks.recipes.shapes import Size


def with_experts(shape: ModelShape, experts: int, top_k: int, width: int) -> Size:
    """Size a mixture of experts as Megatron builds it, with a router and `experts` feed-forward layers a
    block.
    """
    dense, one = shape.count(shape.vocab_size), shape.layers * shape.feed_forward_parameters(width)
    rest = dense.in_blocks + shape.layers * (
        experts * shape.hidden - shape.feed_forward_parameters(shape.ffn)
    )
    counts = {"in_blocks": rest + experts * one, "in_experts": experts * one, "idle": (experts - top_k) * one}
    return Size(shape.model_copy(update={"ffn": top_k * width}), dense.model_copy(update=counts))


GIB = 1 << 30
DENSE_MFU = 0.4
EXPERTS_MFU = 0.2
"""Experts multiply small matrices, and their tokens must first be sorted and sent to them."""
NETWORK_BYTES_A_SECOND = 350e9
"""About the bus bandwidth of a collective across H100 nodes with 3,200 Gbit/s each."""
ASSUMED_TFLOPS = 989
"""An H100's, for a cluster file that names no GPU."""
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


def _layer_values(shape: ModelShape, settings: TrainSettings, tensor: int, fused: bool) -> float:
    """What a block keeps of each token for the backward pass, with attention that stores no scores."""
    queries_and_keys, has_qk_norm = (
        shape.query_width + shape.key_width,
        shape.architecture in ("qwen3", "olmo3"),
    )
    attention = queries_and_keys * (2 + (has_qk_norm and (1 if fused else 3)))
    is_gpt = shape.architecture == "gpt"
    feed_forward = shape.ffn * (2 if is_gpt else 3 if fused else 4)
    unsplit = shape.hidden * (4 if fused or shape.architecture in ("gpt", "gpt_improved") else 8)
    return unsplit / (tensor if settings.sequence_parallel else 1) + (attention + feed_forward) / tensor


def activation_bytes(
    shape: ModelShape, settings: TrainSettings, tensor: int, tokens: float, fused: bool = False
) -> float:
    """Estimate the activations of a micro-batch of this many tokens on one GPU, without its loss."""
    # A compiler or fused kernels compute the activation function and the norms' inner steps again.
    layer = _layer_values(shape, settings, tensor, fused or bool(settings.compile))
    kept = shape.layers * shape.hidden + layer if settings.activation_checkpointing else shape.layers * layer
    if settings.activation_checkpointing == "selective":
        # What the matrix products and attention gave.
        is_gpt, queries_and_keys = shape.architecture == "gpt", shape.query_width + shape.key_width
        widths = 2 * queries_and_keys + shape.ffn * (1 if is_gpt else 2)
        # The compiler also keeps them as they are after the rotation.
        widths += queries_and_keys if settings.compile and not is_gpt else 0
        kept += shape.layers * (widths / tensor + shape.hidden)
    return value_bytes(settings) * tokens * kept


def checkpoints_at_once(recipe: Recipe, settings: TrainSettings) -> int:
    """Count the checkpoints on the disk at most: those kept, the best, one being written, and the
    milestones.
    """
    most, every = settings.keep_checkpoints + 2, recipe.checkpoint_every
    milestones = recipe.max_steps // settings.keep_every if settings.keep_every else 0
    return milestones + (min(most, -(-recipe.max_steps // every)) if isinstance(every, int) else most)


def seconds_a_step(flops: int, settings: TrainSettings, gpus: int, mfu: float) -> float:
    return flops / (gpus * (settings.gpu_tflops or ASSUMED_TFLOPS) * 1e12 * mfu)


def format_peak(settings: TrainSettings) -> str:
    if settings.gpu_tflops:
        return f"{settings.gpu_tflops:g} TFLOP/s"
    return f"{ASSUMED_TFLOPS} TFLOP/s (an H100's: the cluster file names no platform)"


def format_size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / (1 << 20):,.0f} MiB"
