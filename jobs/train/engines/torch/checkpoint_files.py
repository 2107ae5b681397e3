"""The torch engine's files: a torch.distributed.checkpoint, and the model's config."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.train import LORA_FILE, ROWS_FILE
from jobs.contract.train_settings import LoraSettings
from jobs.train.checkpoints.reader import CheckpointReader, read_index
from jobs.train.checkpoints.saving import Written
from jobs.train.checkpoints.staging import HostCopy, local_part, names_to_write
from jobs.train.world import World


class Stateful(Protocol):
    config: Any

    def state(self) -> dict[str, torch.Tensor]:
        """What a checkpoint holds, sharing memory with the model."""


class DistributedFiles:
    """Every rank makes the same calls."""

    def __init__(
        self, learner: Stateful, world: World, lora: LoraSettings, trained_rows: Sequence[int] = ()
    ) -> None:
        self._learner, self._world, self._lora, self._rows = learner, world, lora, trained_rows
        self._names = names_to_write(learner.state(), world.mesh, world.mesh.get_coordinate())
        self._copy: HostCopy | None = None
        self._writer = ThreadPoolExecutor(1)

    def write(self, folder: Path, written: Written) -> None:
        """Returns once this rank's share is in the host's memory. The save before must have ended."""
        if self._world.leads:
            write_atomically(folder / "config.json", self._learner.config.to_json_string().encode())
            if self._lora.rank:
                write_atomically(folder / LORA_FILE, self._lora.model_dump_json().encode())
            if self._rows:
                write_atomically(folder / ROWS_FILE, json.dumps(list(self._rows)).encode())
        state = self._learner.state()
        share = {name: state[name] for name in self._names}
        parts = [local_part(tensor) for tensor in share.values()]
        self._copy = self._copy or HostCopy(parts)
        self._copy.fill(parts)
        planner = _StagedPlanner(dict(zip(share, self._copy.tensors, strict=True)))
        written(self._writer.submit(self._save, share, planner, folder))

    def _save(self, share: dict[str, torch.Tensor], planner: dcp.SavePlanner, folder: Path) -> object:
        # Copying ahead would have each rank's writer thread open a CUDA context on GPU 0.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        return dcp.save(share, storage_writer=writer, planner=planner, process_group=self._world.side_group)

    def flush(self) -> None:
        """`write` leaves no call for later."""

    def load(self, folder: str) -> None:
        state, world = self._learner.state(), self._world
        metadata = world.from_leader(read_index(folder) if world.leads else None)
        assert metadata
        stored = {name: each.size for name, each in metadata.state_dict_metadata.items()}
        if stored != {name: tensor.shape for name, tensor in state.items()}:
            raise Mistake(f"{folder} holds a model of another shape or vocabulary than train.model.")
        dcp.load(state, storage_reader=CheckpointReader(folder, metadata), process_group=world.side_group)


class _StagedPlanner(dcp.DefaultSavePlanner):
    """Takes each tensor's layout from the live state, and its values from the copy."""

    def __init__(self, staged: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self._staged = staged

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._staged[write_item.index.fqn]
