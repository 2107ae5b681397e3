"""Time each rank on its own. In training the ranks wait for each other, so all look equally slow."""

import os
import time
from collections import defaultdict
from statistics import median, median_low
from typing import Any, NamedTuple

import torch

from jobs.contract.events import emit
from jobs.contract.placement import ATTEMPT, Placement
from jobs.contract.train import REPLACE_MARKER, TrainJob
from jobs.train.world import World

_SECONDS = 1.0
_WINDOW_STEPS = 10
_LASTING_WINDOWS = 3
_SLOW_ON_GPUS, _SLOW_ON_CPUS = 1.2, 3.0
"""Against the median node. CPUs are noisy."""


class BlockClock:
    """Times a block's last forward pass in each step: its weights have come, and no other node is awaited.

    At a step's start the GPU's queue is empty, so an early pass would time the CPU that fills it.
    """

    def __init__(self, block: torch.nn.Module, gpus: bool) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if gpus else []
        self._times, self._is_timed = [0.0, 0.0], False
        # Inside FSDP's hooks, which wait for the weights.
        block.register_forward_pre_hook(lambda *_: self._mark(0))
        block.register_forward_hook(lambda *_: self._mark(1), prepend=True)

    def arm(self) -> None:
        self._is_timed = False

    def seconds(self) -> float:
        """Call once the step has waited for the device. 0 if the block's hooks weren't called."""
        if not self._is_timed:
            return 0.0
        return (
            self._events[0].elapsed_time(self._events[1]) / 1000
            if self._events
            else self._times[1] - self._times[0]
        )

    def _mark(self, end: int) -> None:
        self._times[end], self._is_timed = time.perf_counter(), bool(end)
        if self._events:
            self._events[end].record()


class Straggler(NamedTuple):
    node: str
    rank: int
    ratio: float
    pays: bool


class Standings:
    """Follows the ranks' times window by window. Needs no device."""

    def __init__(self, nodes: list[str], slow: float) -> None:
        """`nodes` has each rank's."""
        self._nodes, self._slow = nodes, slow
        self._losses: dict[str, list[float]] = {}
        """The seconds that each slow node has cost in each window in a row."""

    def add(
        self, seconds: list[float], window: float, windows_left: float, restart: float
    ) -> Straggler | None:
        """The worst lasting straggler. It is worth a `restart` once it has cost as much, and will again."""
        ranks: defaultdict[str, list[int]] = defaultdict(list)
        for rank, node in enumerate(self._nodes):
            ranks[node] += [rank] if seconds[rank] else []
        slowest = {node: max(own, key=seconds.__getitem__) for node, own in ranks.items() if own}
        usual = median_low([seconds[rank] for rank in slowest.values()] or [1.0])
        ratios = {node: seconds[rank] / usual for node, rank in slowest.items()}
        self._losses = {
            node: [*self._losses.get(node, []), window * (1 - 1 / ratio)]
            for node, ratio in ratios.items()
            if ratio > self._slow
        }
        lasting = [node for node, losses in self._losses.items() if len(losses) >= _LASTING_WINDOWS]
        if not (node := max(lasting, key=ratios.__getitem__, default="")):
            return None
        pays = min(sum(self._losses[node]), self._losses[node][-1] * windows_left) > restart
        return Straggler(node, slowest[node], round(ratios[node], 2), pays)


class StragglerWatch:
    """Every rank makes the same calls."""

    def __init__(self, job: TrainJob, world: World, block: Any, began: float) -> None:
        self._job, self._world, self._began = job, world, began
        nodes = world.gather(Placement().node)
        self._active = len(set(nodes)) > 1
        self._clock = BlockClock(block, job.gpus) if self._active and block is not None else None
        self._standings = Standings(nodes, _SLOW_ON_GPUS if job.gpus else _SLOW_ON_CPUS)
        self._own: list[float] = []
        self._window = self._start_up = 0.0
        self._current: Straggler | None = None
        self.last_named: Straggler | None = None
        self.may_leave = False

    def before_step(self) -> None:
        if self._clock:
            self._clock.arm()

    def share(self) -> list[float]:
        """Once a window is full, return a list with this rank's time in its place.

        The step sums these lists.
        """
        if len(self._own) < _WINDOW_STEPS:
            return []
        times = [0.0] * self._world.size
        times[self._world.rank] = median(self._own)
        return times

    def after_step(self, step: int, seconds: float, times: list[float]) -> None:
        """`times` are the sums of what the ranks shared."""
        if times:
            self._compare(times, (self._job.recipe.max_steps - step) / _WINDOW_STEPS)
        # The first step includes compiling, as a restart would.
        if not self._start_up:
            self._start_up = time.monotonic() - self._began
        elif self._active:
            self._own.append(self._clock.seconds() if self._clock else 0.0)
            self._window += seconds

    def _compare(self, times: list[float], windows_left: float) -> None:
        found = self._standings.add(times, self._window, windows_left, self._start_up)
        before, self._current, self.last_named = self._current, found, found or self.last_named
        self._own, self._window = [], 0.0
        if not self._world.leads:
            return
        if (found and (found.node, found.pays)) != (before and (before.node, before.pays)):
            emit("straggler", **(found or Straggler("", 0, 1, False))._asdict())
        if found and found.pays and ATTEMPT in os.environ:
            # A listing makes NFS forget that a file was missing.
            self.may_leave = REPLACE_MARKER in os.listdir(os.environ[ATTEMPT])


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
