"""The torch engine on one GPU, with no network. Each part takes under 8 minutes and prints one JSON result.

    python -m benchmarks.gpu_check PART [--cpu]

--cpu shrinks everything and compiles nothing. It tries the benchmark itself, and says nothing of a GPU.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.agent import agent
from benchmarks.gpu_check.bench import Bench, Result
from benchmarks.gpu_check.correctness import correctness
from benchmarks.gpu_check.experts import experts
from benchmarks.gpu_check.flex_attention import flex_attention
from benchmarks.gpu_check.memory import memory
from benchmarks.gpu_check.throughput import fp8, mfu, muon, saves, speed

_CHECKS = (correctness, agent, flex_attention, experts)
"""A miss in these is a wrong result and not a slow one, so the program exits 1."""
PARTS: dict[str, Callable[[Bench], Result]] = {
    part.__name__: part for part in (*_CHECKS, memory, speed, mfu, saves, fp8, muon)
}


def _device(part: str, cpu: bool) -> str:
    if part == "fp8" and not find_spec("torchao"):
        sys.exit("torchao is missing. Install the wheels that docs/training.md lists under Benchmark.")
    if cpu:
        return "cpu"
    if part == "speed" and not find_spec("torchtitan"):
        sys.exit("The peer is missing. Install torchtitan 0.2.2: see docs/training.md.")
    # In a process of its own, so that this one holds no memory of the GPU's.
    ask = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    if (found := subprocess.run(ask, capture_output=True, text=True)).returncode:
        sys.exit("torch finds no GPU. --cpu tries the benchmark without one.")
    return found.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that trains")
    options = parser.parse_args()
    if not (python := shutil.which(options.python)):
        sys.exit(f"--python: there is no program {options.python}.")
    device = _device(options.part, options.cpu)
    with tempfile.TemporaryDirectory() as folder:
        result = PARTS[options.part](Bench(Path(folder), not options.cpu, os.path.abspath(python)))
    print(json.dumps({"part": options.part, "device": device, **result}))
    sys.exit(PARTS[options.part] in _CHECKS and not result["met"])


if __name__ == "__main__":
    main()
