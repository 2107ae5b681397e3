"""The torch engine's files: a torch.distributed.checkpoint, and the model's config."""

from pathlib import Path

import torch.distributed.checkpoint as dcp

from jobs.contract.atomic import write_atomically
from jobs.contract.errors import Mistake
from jobs.contract.train import LORA_FILE
from jobs.contract.train_settings import LoraSettings
from jobs.training.checkpoints.saving import Written
from jobs.training.learner import Learner
from jobs.training.world import World


class DistributedFiles:
    """Every rank makes the same calls."""

    def __init__(self, learner: Learner, world: World, lora: LoraSettings) -> None:
        self._learner, self._world, self._lora = learner, world, lora

    def write(self, folder: Path, written: Written) -> None:
        """Returns once the state is copied to the host's memory."""
        if self._world.leads:
            write_atomically(folder / "config.json", self._learner.config.to_json_string().encode())
            if self._lora.rank:
                write_atomically(folder / LORA_FILE, self._lora.model_dump_json().encode())
        # Copying ahead would have each rank's writer thread open a CUDA context on GPU 0.
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        state = self._learner.state()
        written(dcp.async_save(state, storage_writer=writer, process_group=self._world.side_group))

    def flush(self) -> None:
        """`write` leaves no call for later."""

    def load(self, folder: str) -> None:
        state = self._learner.state()
        reader = dcp.FileSystemReader(folder)
        stored = {name: each.size for name, each in reader.read_metadata().state_dict_metadata.items()}
        if stored != {name: tensor.shape for name, tensor in state.items()}:
            raise Mistake(f"{folder} holds a model of another shape or vocabulary than train.model.")
        dcp.load(state, storage_reader=reader, process_group=self._world.side_group)
