"""The same seeded matrix products on each of a node's GPUs: python -m jobs.validate.compute.

It prints an inventory line for each: its TFLOP/s, a hash of its answer, and how many repeats gave another.
GPUs of one model give the same bits under one torch, so the flow compares them.
"""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from jobs.contract.placement import Placement

_GPU_SIZE, _CPU_SIZE = 8192, 256
_SECONDS = 3.0
_PRODUCTS_A_LOOK = 20


def measure(device: torch.device, left: torch.Tensor, right: torch.Tensor, seconds: float) -> str:
    left, right = left.to(device), right.to(device)
    first = left @ right
    answer = hashlib.sha256(first.float().cpu().numpy().tobytes()).hexdigest()[:12]
    began, products, differing = time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - began) < seconds:
        # Reading the sum waits for the device.
        differing += int(sum(((left @ right) != first).any() for _ in range(_PRODUCTS_A_LOOK)))
        products += _PRODUCTS_A_LOOK
    return f"{2 * len(left) ** 3 * products / elapsed / 1e12:.4g}, {answer}, {differing}"


def main() -> None:
    gpus = Placement().gpus
    if gpus:
        torch.cuda.init()
    size, dtype = (_GPU_SIZE, torch.bfloat16) if gpus else (_CPU_SIZE, torch.float32)
    # Whole numbers, since a normal draw may round differently on another kind of CPU.
    drawn = torch.randint(-(2**15), 2**15, (2, size, size), generator=torch.Generator().manual_seed(0))
    left, right = (drawn / 2**15).to(dtype)
    devices = [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]
    # All at once, as in training, so that a lack of power or cooling shows.
    with ThreadPoolExecutor(len(devices)) as threads:
        for index, line in enumerate(threads.map(lambda each: measure(each, left, right, _SECONDS), devices)):
            print(f"inventory compute {index}, {line}")


if __name__ == "__main__":
    main()
