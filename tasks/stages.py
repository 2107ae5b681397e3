"""The one list of the pipeline's stages, in their order.

It holds names and imports no stage, since the run file's settings are checked against it.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class StageEntry:
    name: str
    module: str
    """The module in which the `@stage` function has this name."""
    takes: tuple[str, ...] = ()
    """The stages whose results are its arguments. It starts beside the rest, once they are done.

    It is empty for the stages that `flows/pipeline.py` calls itself, which more than results tie together.
    """

    def load(self) -> Any:
        return getattr(import_module(self.module), self.name)


ENTRIES = [
    StageEntry("validate", "tasks.validate.stage"),
    StageEntry("download", "tasks.data.stages"),
    StageEntry("extract", "tasks.data.stages"),
    StageEntry("curate", "tasks.data.stages"),
    StageEntry("tokenize", "tasks.data.stages"),
    StageEntry("train", "tasks.train.stage"),
    StageEntry("convert", "tasks.model.convert"),
    StageEntry("evaluate", "tasks.model.evaluate"),
    StageEntry("export", "tasks.model.export"),
]
STAGES = ["provision", *(entry.name for entry in ENTRIES)]
"""All names. Provisioning has no entry, because it comes before there is a cluster to open a run on."""


def register_stage(entry: StageEntry) -> None:
    """Add a stage from outside this file, right after the last of the stages that it takes."""
    if entry.name in STAGES or not entry.takes or not set(entry.takes) <= set(STAGES):
        raise ValueError(f"A stage needs a new name, and must take some of {', '.join(STAGES)}.")
    place = max(map(STAGES.index, entry.takes))
    ENTRIES.insert(place, entry)
    STAGES.insert(place + 1, entry.name)
