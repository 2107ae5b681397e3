"""Settle a run's recipe and layout, and refuse sizes that can't work, before anything is submitted."""

from dataclasses import dataclass

from jobs.contract.recipe import Recipe
from jobs.contract.train import TrainSettings


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    """No `auto` is left in them, and `processes_per_node` isn't 0."""
    recipe: Recipe
    nodes: int
    """Those of this attempt, which may be fewer than `settings.nodes`."""
    gpus_per_node: int
    """0 on CPUs."""

    @property
    def world_size(self) -> int:
        return self.nodes * self.settings.processes_per_node

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // (self.recipe.tensor_parallel * self.recipe.pipeline_parallel)
