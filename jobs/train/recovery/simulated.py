"""What the mock cluster's faulty GPUs do to training. No other cluster sets the variable that asks for it."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from jobs.contract.placement import MOCK_DEFECTS, Placement

_STRAGGLER_SECONDS = 0.3


def simulate_defects(block: torch.nn.Module, step: Callable[[], int]) -> None:
    here = Placement()
    defects = [
        defect
        for defect in json.loads(os.environ.get(MOCK_DEFECTS, "[]"))
        if defect["node"] == here.node or (not defect["node"] and here.node_rank == here.nodes - 1)
    ]

    def disturb(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        factor = 1.0
        for defect in defects:
            if module.training and step() >= defect["at_step"]:
                factor *= _strike(defect["kind"], Path(defect["marker"]))
        return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor

    if defects:
        block.register_forward_hook(disturb, prepend=True)


def _strike(kind: str, marker: Path) -> float:
    """What the block's output is multiplied by."""
    if kind == "gpu_error":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered (simulated)")
    if kind == "straggler":
        time.sleep(_STRAGGLER_SECONDS)
    if kind == "nan" and not marker.exists():
        marker.touch()
        return float("nan")
    return 1.01 if kind == "wrong_answer" else 1.0
