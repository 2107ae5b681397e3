"""What the programs of NVIDIA's engines are told."""

from typing import Any

from pydantic import BaseModel

from jobs.contract.model import ConvertedModel
from jobs.contract.train import Checkpoint, TrainJob

NEMO1_CONFIG = "nemo1.yaml"
"""The Hydra config, in the job's folder."""
NEMO1_RESULTS = "PF_NEMO_RESULTS"
NEMO1_RESUME = "PF_NEMO_RESUME"
"""These two variables give that config what is known only once the job runs."""
NEMO_FILE = "megatron_gpt.nemo"


class MegatronJob(TrainJob):
    flags: dict[str, Any]
    """Megatron's, without their dashes. `true` is a flag that takes no value."""


class Nemo2Job(TrainJob):
    assignments: dict[str, Any]
    """Values for the NeMo recipe, by their dotted paths in it, in order."""


class Nemo1Job(TrainJob):
    script: str
    start: str = ""
    """A checkpoint that NeMo wrote elsewhere, from which to start while the run has none."""
    vocabulary: str = ""
    """A folder in which to put the tokenizer's vocab.json and merges.txt. Empty: NeMo needs none."""


class NemoFileJob(BaseModel):
    script: str
    checkpoint: Checkpoint
    model: ConvertedModel
    """The record to publish, which says where the file goes."""
    tensor_parallel: int
    pipeline_parallel: int
    processes_per_node: int
