"""Makes a checkpoint of the Hugging Face folder that a script has left, for the later stages."""

import shutil
from pathlib import Path

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.script import SCRIPT_FOLDER
from jobs.contract.train import Checkpoint, TrainJob, checkpoint_folder
from jobs.train.checkpoints import store

_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_BESIDE = ("config.json", "tokenizer*", "special_tokens_map.json", "chat_template*")


def adopt(job: TrainJob, draft: Checkpoint) -> Checkpoint:
    """Make a checkpoint of the script's model. It is a copy, since the script may overwrite its own."""
    store.remove_unfinished(job.checkpoints)
    (folder := store.unfinished_folder(job.checkpoints)).mkdir(parents=True)
    if model := _find_model(Path(job.folder, SCRIPT_FOLDER), job.settings.script.model):
        emit("note", text=f"The model is the one in {model}.")
        for path in _files(model, _WEIGHTS + _BESIDE):
            shutil.copyfile(path, folder / path.name)
    draft.files = {path.name: store.checksum(path) for path in folder.iterdir()}
    if (earlier := Path(checkpoint_folder(job.checkpoints, draft.step))).exists():
        store.set_aside(earlier, "rolled-back")
    return store.commit(folder, draft)


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _find_model(top: Path, named: str) -> Path | None:
    configs = (
        [top / named / "config.json"] if named else [*top.glob("config.json"), *top.glob("*/config.json")]
    )
    weights = [path for config in configs if config.exists() for path in _files(config.parent, _WEIGHTS)]
    if named and not weights:
        raise Mistake(f"train.script.model: the script left no config.json and weights in {top / named}.")
    return max(weights, key=lambda path: path.stat().st_mtime_ns).parent if weights else None
