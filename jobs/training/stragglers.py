"""Time each rank on its own. In training the ranks wait for each other, so all look equally slow."""

import time

import torch

from jobs.contract.placement import Placement
from jobs.contract.train import TrainJob
from jobs.training.world import World

_SECONDS = 1.0


def time_ranks(job: TrainJob, world: World) -> dict[str, float]:
    """Each rank's seconds for the model's widest matrix product, with all ranks at work at once."""
    shape = job.recipe.model
    dtype = torch.bfloat16 if job.settings.precision == "bf16" else torch.float32
    rows = torch.randn(job.recipe.micro_batch_size * shape.context, shape.hidden, device=world.device).to(
        dtype
    )
    weight = torch.randn(shape.hidden, shape.ffn, device=world.device).to(dtype)
    world.gather((rows @ weight)[0, 0].item())
    began, products = time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < _SECONDS:
        for _ in range(10):
            product = rows @ weight
        # Reading a value waits for the device.
        product[0, 0].item()
        products += 10
    return dict(world.gather((f"rank {world.rank} on {Placement().node}", elapsed / products)))
