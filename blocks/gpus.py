"""The GPUs that a plan can count on, and how to tell one from what a cluster file says."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    memory_gib: float
    tflops: float
    """Dense bf16, at its peak."""
    names: str
    """A pattern for the ways in which schedulers, node labels and clouds' machine types name it."""


GPUS = {
    "GB200": Gpu(185, 2500, r"gb200|a4x-highgpu"),
    "B200": Gpu(179, 2250, r"b200|a4-highgpu"),
    "H200 NVL": Gpu(140, 835, r"h200.nvl"),
    "H200": Gpu(140, 989, r"h200|p5en?|a3-ultragpu"),
    "H100 NVL": Gpu(93, 835, r"h100.nvl"),
    "H100 PCIe": Gpu(80, 756, r"h100.pcie"),
    "H100": Gpu(80, 989, r"h100|p5|a3-(high|mega)gpu"),
    "A100 40GB": Gpu(40, 312, r"a100.*40gb|tesla-a100|p4d|a2-(high|mega)gpu"),
    "A100": Gpu(80, 312, r"(x8)?a100|p4de|a2-ultragpu"),
    "L40S": Gpu(44, 362, r"l40s|g6e"),
    "A10G": Gpu(22, 70, r"a10g|g5"),
}
"""The first match counts."""


def gpu_named_in(text: str) -> str:
    """Return the GPU of a name such as `NVIDIA-H100-80GB-HBM3` or `ml.p5.48xlarge`, or nothing."""
    for name, gpu in GPUS.items():
        if re.search(rf"(?<![a-z0-9])({gpu.names})(?![a-z0-9])", text.lower()):
            return name
    return ""
